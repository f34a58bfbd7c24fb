# CLI11 is compiled once, and not in every command's file.
file(CONFIGURE OUTPUT cli11.cpp CONTENT [[
#include <CLI/CLI.hpp>
#include <CLI/impl/App_inl.hpp>
#include <CLI/impl/Argv_inl.hpp>
#include <CLI/impl/Config_inl.hpp>
#include <CLI/impl/Encoding_inl.hpp>
#include <CLI/impl/ExtraValidators_inl.hpp>
#include <CLI/impl/Formatter_inl.hpp>
#include <CLI/impl/Option_inl.hpp>
#include <CLI/impl/Split_inl.hpp>
#include <CLI/impl/StringTools_inl.hpp>
#include <CLI/impl/TypeTools_inl.hpp>
#include <CLI/impl/Validators_inl.hpp>
]])

rankwise_library(cli COLD
  SOURCES address_file.cpp command_line.cpp completion_printer.cpp directory_output.cpp experiment_flags.cpp
          generation_flags.cpp launcher.cpp line_input.cpp model_files.cpp options.cpp output.cpp prompt_file.cpp
          resume_file.cpp text_output.cpp tracing.cpp
          commands/bench.cpp commands/chat.cpp commands/check.cpp commands/compare.cpp commands/convert.cpp
          commands/download.cpp commands/generate.cpp commands/logits.cpp commands/perplexity.cpp commands/plan.cpp
          commands/plan_deployment.cpp commands/plan_json.cpp commands/plan_ranks.cpp commands/plan_text.cpp
          commands/profile.cpp commands/report.cpp commands/scale.cpp commands/serve.cpp commands/shard.cpp
          commands/tokenize.cpp
          ${CMAKE_CURRENT_BINARY_DIR}/cli11.cpp
  USES chat convert diagnostics hub perf_report server text
  PRIVATE CLI11::CLI11)
target_compile_definitions(rankwise_cli PRIVATE CLI11_COMPILE RANKWISE_VERSION="${PROJECT_VERSION}")

add_executable(rankwise main.cpp)
target_link_libraries(rankwise PRIVATE rankwise_cli)
set_target_properties(rankwise PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})
