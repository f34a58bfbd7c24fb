rankwise_test(parallel
  SOURCES cpu_quota_test.cpp device_selection_test.cpp partition_test.cpp watchdog_test.cpp world_test.cpp
  USES parallel support
  PRIVATE MPI::MPI_CXX)
target_link_options(parallel_test PRIVATE LINKER:--wrap=_ZN8rankwise16get_visible_gpusEv)
if(RANKWISE_CUDA)
  target_sources(parallel_test PRIVATE nccl_library_test.cpp)
  target_include_directories(parallel_test SYSTEM PRIVATE ${NCCL_INCLUDE_DIR} ${CUDAToolkit_INCLUDE_DIRS})
endif()

rankwise_test(driver_error SOURCES driver_error_test.cpp USES cuda_emulated emulator parallel support)
target_link_options(driver_error_test PRIVATE LINKER:--wrap=cudaGetDeviceCount)

rankwise_test(multi_gpu SOURCES multi_gpu_test.cpp USES parallel cpu cuda support)
add_dependencies(multi_gpu_test rankwise rankwise_emulated)

# Compiles forgotten_all_reduce.cpp with VARIANT defined. With ERROR_PATTERN, the compiler must print that error.
function(add_compile_test name variant error_pattern)
  add_test(NAME ${name}
    COMMAND ${CMAKE_CXX_COMPILER} -std=c++${CMAKE_CXX_STANDARD} -fsyntax-only -D${variant}
            "-I$<JOIN:$<TARGET_PROPERTY:rankwise_parallel,INCLUDE_DIRECTORIES>,;-I>"
            ${CMAKE_CURRENT_SOURCE_DIR}/forgotten_all_reduce.cpp
    COMMAND_EXPAND_LISTS)
  set_tests_properties(${name} PROPERTIES ENVIRONMENT LC_ALL=C)
  if(error_pattern)
    set_tests_properties(${name} PROPERTIES PASS_REGULAR_EXPRESSION "error: ${error_pattern}")
  endif()
endfunction()
add_compile_test(compile-all-reduce CALL_ALL_REDUCE "")
add_compile_test(compile-fail-pass-partial PASS_PARTIAL "[^\n]*Reduced[^\n]*Partial")
add_compile_test(compile-fail-construct-reduced CONSTRUCT_REDUCED "[^\n]*Reduced[^\n]* private")
add_compile_test(compile-fail-read-partial READ_PARTIAL "[^\n]*values_[^\n]* private")

add_test(NAME launch COMMAND python3 tests/parallel/launch_test.py)
foreach(stack openmpi5 pmix5)
  add_test(NAME launch-${stack}
    COMMAND tests/parallel/with_open_mpi.sh ${stack} python3 tests/parallel/launch_test.py MpiTest)
  set_tests_properties(launch-${stack} PROPERTIES SKIP_RETURN_CODE 4 RESOURCE_LOCK openmpi5)
endforeach()
set_tests_properties(launch launch-openmpi5 launch-pmix5 PROPERTIES
  WORKING_DIRECTORY ${PROJECT_SOURCE_DIR}
  ENVIRONMENT
    "RANKWISE_BINARY=$<TARGET_FILE:rankwise>;PYTHONPATH=${PROJECT_SOURCE_DIR}/benchmarks;PYTHONDONTWRITEBYTECODE=1")

if(RANKWISE_CUDA)
  rankwise_test(all_reduce CUDA_ONLY SOURCES direct_all_reduce_test.cpp USES parallel cpu cuda support)
  # Its streams wait for one another, so they must not share a hardware queue.
  set_tests_properties(all_reduce-cuda PROPERTIES ENVIRONMENT CUDA_DEVICE_MAX_CONNECTIONS=32)
endif()
