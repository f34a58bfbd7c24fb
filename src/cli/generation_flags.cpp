#include "cli/generation_flags.hpp"

#include "core/files.hpp"
#include "core/parsing.hpp"

namespace rankwise {
namespace {

std::pair<Token, float> parse_logit_bias(std::string_view text) {
  const std::size_t separator = text.find('=');
  const auto token = parse_number<Token>(text.substr(0, separator));
  const auto bias = parse_number<float>(text.substr(separator + 1));
  if (separator == std::string_view::npos || !token || !bias) {
    throw CLI::ValidationError(fmt::format("expected ID=BIAS, such as 42=-100, got {:.40?}", text));
  }
  return {*token, *bias};
}

/// Returns `value` if it has `inline_marker`, and otherwise the contents of the file that it names.
std::string read_inline_or_file(const std::string& value, std::string_view inline_marker) {
  return value.contains(inline_marker) ? value : read_text_file(value);
}

void add_output_format_flags(CLI::App& command, std::optional<OutputFormat>& format) {
  using enum OutputFormat::Kind;
  CLI::App& group = *command.add_option_group("structured output")->require_option(0, 1);
  group.add_option("--json-schema", "Produce JSON that this schema accepts: a file, or JSON text")
      ->type_name("FILE")
      ->each([&format](const std::string& value) {
        format = {json_schema, read_inline_or_file(value, "{"), "--json-schema"};
      });
  group.add_option("--regex", "Produce text that matches this regular expression")
      ->type_name("PATTERN")
      ->each([&format](const std::string& value) { format = {regex, value, "--regex"}; });
  group.add_option("--choice", "Produce exactly this text, or that of another --choice")
      ->type_name("TEXT")
      ->take_all()
      ->each([&format](const std::string& value) {
        if (!format || format->kind != choice) format = {choice, Json::array(), "--choice"};
        format->definition.push_back(value);
      });
  group.add_option("--grammar", "Produce text of this EBNF grammar: a file, or its text")
      ->type_name("FILE")
      ->each(
          [&format](const std::string& value) { format = {grammar, read_inline_or_file(value, "::="), "--grammar"}; });
}

}  // namespace

void add_repeatable_option(CLI::App& command, const std::string& name, std::vector<std::string>& values,
                           const std::string& help) {
  command.add_option(name, help)->type_name("TEXT")->take_all()->each([&values](const std::string& value) {
    values.push_back(value);
  });
}

void add_chat_template_flag(CommandRegistry& registry, CLI::App& command) {
  command
      .add_option("--chat-template", registry.get_arguments().chat_template,
                  "Replace the model's chat template with this Jinja file or text")
      ->type_name("FILE");
}

void add_generation_flags(CommandRegistry& registry, CLI::App& command, GenerationRequest& request) {
  command.add_option("--min-tokens", request.min_tokens, "Do not stop within this many tokens");
  add_repeatable_option(command, "--stop", request.stop_strings, "End the text before this string; may be repeated");
  command.add_option("--stop-token-ids", request.stop_tokens, "Also stop at these tokens, such as 1,2")
      ->delimiter(',')
      ->allow_extra_args(false);
  command.add_flag("--ignore-eos", request.ignore_eos, "Continue past the model's stop tokens");
  command.add_flag("--include-stop-str-in-output", request.includes_stop_text, "End the text after its stop string");
  command.add_flag("!--no-skip-special-tokens", request.skips_special_tokens, "Print the text of special tokens");
  command.add_option("--logprobs", request.top_logprob_count, "With --json, add logprobs and this many top tokens");
  registry.add_sampling_flags(command);
  command.add_option("--logit-bias", "Add BIAS to a token's logit; may be repeated")
      ->type_name("ID=BIAS")
      ->take_all()
      ->each([&request](const std::string& text) { request.logit_bias.push_back(parse_logit_bias(text)); });
  add_output_format_flags(command, request.output_format);
  add_chat_template_flag(registry, command);
  registry.add_engine_flags(command);
}

}  // namespace rankwise
