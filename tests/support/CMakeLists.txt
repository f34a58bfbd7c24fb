rankwise_library(support COLD SOURCES process.cpp quantized_tensors.cpp tiny_model.cpp USES core PRIVATE Catch2::Catch2)
target_include_directories(rankwise_support PRIVATE ${PROJECT_SOURCE_DIR}/tests)

add_library(rankwise_test_main STATIC main.cpp)
target_link_libraries(rankwise_test_main PUBLIC Catch2::Catch2)

rankwise_test(harness SOURCES harness_test.cpp ../kernels/reference.cpp USES kernels)
foreach(tag allowed forbidden)
  rankwise_add_cases(harness-${tag}-skip harness_test "[${tag}]")
  set_tests_properties(harness-${tag}-skip PROPERTIES ENVIRONMENT CI=true)
endforeach()
set_tests_properties(harness-forbidden-skip PROPERTIES WILL_FAIL ON)
