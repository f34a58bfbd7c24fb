rankwise_test(chat SOURCES command_test.cpp template_test.cpp tool_call_test.cpp USES chat support)
add_dependencies(chat_test rankwise)
