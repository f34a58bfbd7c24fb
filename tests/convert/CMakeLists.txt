rankwise_test(convert SOURCES convert_test.cpp loss_test.cpp low_rank_test.cpp USES convert support)
add_dependencies(convert_test rankwise)
