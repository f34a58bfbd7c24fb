rankwise_library(jinja COLD
  SOURCES builtins.cpp evaluator.cpp expression_parser.cpp filters.cpp lexer.cpp methods.cpp operators.cpp parser.cpp
          predicates.cpp printing.cpp text.cpp value.cpp
  USES text)
