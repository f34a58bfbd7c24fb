rankwise_test(cli
  SOURCES bad_input_test.cpp check_test.cpp commands_test.cpp model_files_test.cpp public_models_test.cpp
          quantized_test.cpp shard_test.cpp speculation_test.cpp tensor_split_test.cpp
          fp8_cache_test.cpp
  USES support
  SEPARATE_TAGS gpt2 hosts smollm2)
add_library(corrupt_all_reduce MODULE corrupt_all_reduce.cpp)
target_link_libraries(corrupt_all_reduce PRIVATE MPI::MPI_CXX)
set_target_properties(corrupt_all_reduce PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests)
add_dependencies(cli_test rankwise corrupt_all_reduce)
# These two download their models; `ctest -LE hub` leaves them out.
set_tests_properties(cli-gpt2 cli-smollm2 PROPERTIES LABELS hub)
