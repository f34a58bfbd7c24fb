#include "cli/completion_printer.hpp"

#include <fmt/ranges.h>

#include <utility>

#include "cli/text_output.hpp"

namespace rankwise {
namespace {

std::string serialize_completion(const CompletionPrinter::Completion& completion) {
  Json record = Json::object();
  if (!completion.id.is_null()) record["id"] = completion.id;
  if (!completion.error.empty()) {
    record["error"] = {{"message", completion.error}};
    return serialize_json(record);
  }
  const GenerationRequest& request = *completion.request;
  record.update(serialize_choice(request, completion.output));
  if (request.returns_prompt()) record["prompt_token_ids"] = request.get_prompt(completion.choice_index).tokens;
  return serialize_json(record);
}

}  // namespace

CompletionPrinter::Completion& CompletionPrinter::add_completion(Completion completion) {
  total_count_ += Index{completion.error.empty()};
  return completions_.emplace_back(std::move(completion));
}

void CompletionPrinter::add_output(Completion& completion, ChoiceOutput next) {
  if (format_ == Format::token_ids) {
    next.text = fmt::format("{}{}", completion.output.tokens.empty() ? "" : ",", fmt::join(next.tokens, ","));
  }
  token_count_ += std::ssize(next.tokens);
  finished_count_ += Index{next.is_finished()};
  completion.output.append(std::move(next));
  print_available_output();
  draw_progress();
}

void CompletionPrinter::set_error(Completion& completion, std::string_view message) {
  completion.error = message;
  ++finished_count_;
  print_available_output();
  draw_progress();
}

void CompletionPrinter::print_available_output() {
  for (; !completions_.empty(); completions_.pop_front()) {
    Completion& completion = completions_.front();
    if (format_ != Format::json) write_(std::exchange(completion.output.text, {}));
    if (!completion.output.is_finished() && completion.error.empty()) return;
    write_((format_ == Format::json ? serialize_completion(completion) : "") + "\n");
  }
}

void CompletionPrinter::draw_progress() {
  constexpr Index kBarWidth = 30;
  constexpr std::chrono::milliseconds kDrawInterval{100};
  const bool is_complete = finished_count_ == total_count_;
  if (!shows_progress_ || (!is_complete && Clock::now() < next_draw_time_)) return;
  next_draw_time_ = Clock::now() + kDrawInterval;
  fmt::print(stderr, "\r[{:{}}] {}/{} completions, {} tokens{}",
             std::string(kBarWidth * finished_count_ / total_count_, '='), kBarWidth, finished_count_, total_count_,
             token_count_, is_complete ? "\n" : "");
}

}  // namespace rankwise
