rankwise_library(perf_measure COLD
  SOURCES bench.cpp cpu_wait_timer.cpp operation_timer.cpp probes.cpp profiler.cpp repeats.cpp run_environment.cpp
          statistics.cpp trace.cpp
  USES perf_model
  PRIVATE rankwise_cuda MPI::MPI_CXX)
target_compile_definitions(rankwise_perf_measure PRIVATE
  RANKWISE_VERSION="${PROJECT_VERSION}" RANKWISE_CUDA_VERSION="${CUDAToolkit_VERSION}")
if(RANKWISE_CUDA)
  target_sources(rankwise_perf_measure PRIVATE cuda_event_timer.cpp)
  target_link_libraries(rankwise_perf_measure PRIVATE CUDA::cudart_static)
else()
  target_sources(rankwise_perf_measure PRIVATE cuda_absent.cpp)
endif()
