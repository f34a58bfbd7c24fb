# These drive `generate`, `chat`, `perplexity` and `serve` on models whose output is known in advance.
foreach(name input output settings batch agent grammar)
  set(python python3)
  if(name MATCHES "agent|grammar")
    set(python tests/server/with_openai.sh)
  endif()
  add_test(NAME generation-${name} COMMAND ${python} tests/generation/${name}_test.py
    WORKING_DIRECTORY ${PROJECT_SOURCE_DIR})
  set_tests_properties(generation-${name} PROPERTIES ENVIRONMENT
    "RANKWISE_BINARY=$<TARGET_FILE:rankwise>;PYTHONPATH=${PROJECT_SOURCE_DIR}/benchmarks;PYTHONDONTWRITEBYTECODE=1")
endforeach()
