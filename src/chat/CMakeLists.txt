add_subdirectory(jinja)
rankwise_library(chat COLD
  SOURCES chat_template.cpp reasoning.cpp tool_arguments.cpp tool_call_parser.cpp tool_format.cpp
  USES jinja)
