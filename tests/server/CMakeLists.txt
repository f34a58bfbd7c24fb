rankwise_test(server SOURCES http_test.cpp USES server)

# These drive the binary from Python, as its clients do.
function(rankwise_server_test name)
  add_test(NAME ${name} COMMAND ${ARGN} WORKING_DIRECTORY ${PROJECT_SOURCE_DIR})
  set_tests_properties(${name} PROPERTIES ENVIRONMENT
    "RANKWISE_BINARY=$<TARGET_FILE:rankwise>;PYTHONPATH=${PROJECT_SOURCE_DIR}/benchmarks;PYTHONDONTWRITEBYTECODE=1")
endfunction()

rankwise_server_test(server-openai tests/server/with_openai.sh tests/server/openai_test.py)
rankwise_server_test(server-access python3 tests/server/access_test.py)
rankwise_server_test(server-operation python3 tests/server/operation_test.py)
rankwise_server_test(server-rollout python3 tests/server/rollout_test.py)
rankwise_server_test(server-load python3 benchmarks/serve_load.py $<TARGET_FILE:rankwise> --requests 300 --tp 1
  --skip-memory-check)
