rankwise_test(api SOURCES library_test.cpp USES api support SEPARATE_TAGS install)
add_dependencies(api_test rankwise)
target_compile_definitions(api_test PRIVATE
  RANKWISE_CMAKE="${CMAKE_COMMAND}" RANKWISE_BUILD="${PROJECT_BINARY_DIR}" RANKWISE_GENERATOR="${CMAKE_GENERATOR}"
  RANKWISE_COMPILER="${CMAKE_CXX_COMPILER}" RANKWISE_COMPILER_FLAGS="${CMAKE_CXX_FLAGS}")
set(wheel_libraries "")
if(CMAKE_CUDA_COMPILER MATCHES "/\\.deps/" AND RANKWISE_CUDA)
  set(wheel_libraries [["libcublas.so.13","libcublasLt.so.13"]])
endif()
target_compile_definitions(api_test PRIVATE RANKWISE_WHEEL_LIBRARIES=${wheel_libraries})
