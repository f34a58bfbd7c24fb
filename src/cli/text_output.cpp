#include "cli/text_output.hpp"

#include <unistd.h>

#include <ranges>

#include "core/terminal.hpp"

namespace rankwise {
namespace {

bool detect_terminal_output() {
  if (isatty(STDOUT_FILENO) == 0) return false;
  if (!World::is_under_launcher()) return true;
  // mpirun gives every rank a pseudo-terminal, and copies from it to its own standard output.
  std::error_code error;
  const std::string target = std::filesystem::read_symlink(fmt::format("/proc/{}/fd/1", getppid()), error);
  return error || target.starts_with("/dev/pts/") || target.starts_with("/dev/tty") || target == "/dev/console";
}

/// Adds `PREFIXlogprobs` and, if `top_count` is positive, `PREFIXtop_logprobs`, to `record`.
void add_logprobs(Json& record, const std::string& prefix, const std::vector<Logprobs>& logprobs, int top_count) {
  Json values = Json::array();
  Json top_lists = Json::array();
  for (const auto& [logprob, top_logprobs] : logprobs) {
    values.push_back(clamp_logprob(logprob));
    Json& list = top_lists.emplace_back(Json::array());
    for (const auto& top : top_logprobs | std::views::take(top_count)) {
      list.push_back({{"token", top.token}, {"logprob", clamp_logprob(top.logprob)}});
    }
  }
  record[prefix + "logprobs"] = std::move(values);
  if (top_count > 0) record[prefix + "top_logprobs"] = std::move(top_lists);
}

}  // namespace

bool is_stdout_terminal() {
  static const bool is_terminal = detect_terminal_output();
  return is_terminal;
}

Json serialize_choice(const GenerationRequest& request, const ChoiceOutput& output) {
  Json record{{"text", output.text},
              {"tokens", output.tokens},
              {"finish_reason", get_finish_reason(output.finish, !output.tool_calls.empty())},
              {"seed", output.seed},
              {"steps", output.stats.step_count}};
  if (!output.reasoning.empty()) record["reasoning"] = output.reasoning;
  for (const ToolCall& call : output.tool_calls) record["tool_calls"].push_back(serialize_tool_call(call));
  if (const auto count = request.top_logprob_count) add_logprobs(record, "", output.get_logprobs(), *count);
  if (const auto count = request.prompt_top_logprob_count; count && !output.prompt_logprobs.empty()) {
    add_logprobs(record, "prompt_", output.prompt_logprobs, *count);
  }
  return record;
}

void write_generated_text(Output& output, const Arguments& arguments, std::string_view text) {
  if (is_stdout_terminal() && !arguments.output) {
    output.write(escape_control_characters(text));
  } else {
    output.write(text);
  }
}

}  // namespace rankwise
