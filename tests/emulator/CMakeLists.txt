# See docs/internals/emulator.md. These are object libraries, so that their definitions override rankwise_cuda's.
set(Boost_USE_STATIC_LIBS ON)
find_package(Boost CONFIG REQUIRED COMPONENTS context)

add_library(rankwise_emulator OBJECT
  async_copies.cpp block.cpp cublas.cpp device.cpp faults.cpp guarded_memory.cpp runtime.cpp runtime_memory.cpp
  tensor_cores.cpp warp.cpp)
target_include_directories(rankwise_emulator PUBLIC ${PROJECT_SOURCE_DIR}/tests)
target_include_directories(rankwise_emulator SYSTEM PUBLIC vendor)
target_link_libraries(rankwise_emulator PUBLIC rankwise_kernels Boost::context)
# Optimized in every build type, because unoptimized emulation would take hours.
target_compile_options(rankwise_emulator
  PUBLIC -fno-strict-aliasing $<$<STREQUAL:${CMAKE_SYSTEM_PROCESSOR},x86_64>:-march=x86-64-v3>
  PRIVATE -O2 -ffp-contract=fast)

# Compiles the CUDA sources of TARGET as C++ for the emulator. Each has its own section for __shared__ variables.
# Their warnings are left to nvcc, since GCC warns about CUDA idioms such as `#pragma unroll`.
function(rankwise_emulate_sources target)
  target_include_directories(${target} BEFORE PRIVATE overrides)
  target_link_libraries(${target} PRIVATE rankwise_emulator)
  target_compile_options(${target} PRIVATE -O1 -ffp-contract=off)
  set_target_properties(${target} PROPERTIES EXPORT_COMPILE_COMMANDS OFF)
  get_target_property(sources ${target} SOURCES)
  list(FILTER sources INCLUDE REGEX "\\.cu$")
  foreach(source IN LISTS sources)
    cmake_path(GET source STEM name)
    set_source_files_properties(${source} PROPERTIES
      LANGUAGE CXX
      SKIP_UNITY_BUILD_INCLUSION ON
      COMPILE_DEFINITIONS RANKWISE_SHARED_SECTION=shared_${name}
      COMPILE_OPTIONS "-include;cuda_runtime.h;-w")
  endforeach()
endfunction()

file(GLOB_RECURSE cuda_sources CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/src/kernels/cuda/*.cu
     ${PROJECT_SOURCE_DIR}/src/kernels/cuda/*.cpp)
list(FILTER cuda_sources EXCLUDE REGEX "cuda_stub\\.cpp$")
add_library(rankwise_cuda_emulated OBJECT ${cuda_sources})
rankwise_emulate_sources(rankwise_cuda_emulated)

# The GPU communicators, on emulated NCCL and IPC, and the whole program with them.
add_library(rankwise_communicators_emulated OBJECT
  nccl.cpp ${PROJECT_SOURCE_DIR}/src/parallel/direct_communicator.cpp ${PROJECT_SOURCE_DIR}/src/parallel/nccl_communicator.cpp)
rankwise_emulate_sources(rankwise_communicators_emulated)
target_link_libraries(rankwise_communicators_emulated PUBLIC rankwise_parallel MPI::MPI_CXX)

add_executable(rankwise_emulated $<TARGET_OBJECTS:rankwise>)
target_link_libraries(rankwise_emulated PRIVATE
  rankwise_communicators_emulated rankwise_cuda_emulated rankwise_emulator rankwise_cli)
set_target_properties(rankwise_emulated PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests)

add_library(rankwise_emulator_test_kernels OBJECT test_kernels.cu)
rankwise_emulate_sources(rankwise_emulator_test_kernels)
rankwise_test(emulator SOURCES emulator_test.cpp USES emulator_test_kernels cuda_emulated emulator)
if(CMAKE_CXX_FLAGS MATCHES -fsanitize)
  set_tests_properties(emulator PROPERTIES DISABLED ON)
endif()
