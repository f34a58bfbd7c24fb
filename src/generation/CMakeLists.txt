rankwise_library(generation
  SOURCES chat_json.cpp draft_spec.cpp engine_request.cpp generation_request.cpp grammar.cpp json_fields.cpp
          output_format.cpp output_parser.cpp request_json.cpp stop_matcher.cpp structural_tag.cpp text_processor.cpp
  USES chat engine
  PRIVATE xgrammar::xgrammar)
