# These need Clang, so only fuzz/run.sh builds them. They are declared in every build for clang-tidy's sake.
foreach(reader config manifest quantization reply request safetensors template tiktoken tokenizer)
  add_executable(fuzz_${reader} EXCLUDE_FROM_ALL ${reader}.cpp harness.cpp)
  target_include_directories(fuzz_${reader} PRIVATE ${PROJECT_SOURCE_DIR} ${PROJECT_SOURCE_DIR}/tests)
  target_compile_definitions(fuzz_${reader} PRIVATE RANKWISE_READER=fuzz_${reader})
  target_link_libraries(fuzz_${reader} PRIVATE rankwise_chat rankwise_models)
  target_link_options(fuzz_${reader} PRIVATE -fsanitize=fuzzer)
  if(reader MATCHES "config|manifest|quantization|request|tokenizer")
    target_sources(fuzz_${reader} PRIVATE json_mutator.cpp)
  endif()
endforeach()

# The server and the command line are slow to build with sanitizers, so only their parsers are.
target_sources(fuzz_request PRIVATE ../src/cli/line_input.cpp ../src/cli/prompt_file.cpp
                                    ../src/server/responses_request.cpp)
target_link_libraries(fuzz_request PRIVATE rankwise_generation)
