#pragma once

#include <chrono>
#include <deque>
#include <functional>
#include <memory>
#include <string>

#include "generation/output_parser.hpp"

namespace rankwise {

/// Prints `generate`'s results in the order of their prompts. As text, the first unfinished one streams.
class CompletionPrinter {
 public:
  enum class Format : std::uint8_t { text, token_ids, json };

  struct Completion {
    Json id;
    std::shared_ptr<const GenerationRequest> request;
    Index choice_index = 0;
    std::string error;  ///< If it is not empty, the completion has failed.
    ChoiceOutput output;
  };

  /// With `shows_progress`, it draws a progress bar on standard error.
  CompletionPrinter(std::function<void(std::string_view)> write, Format format, bool shows_progress)
      : write_(std::move(write)), format_(format), shows_progress_(shows_progress) {}

  /// The result is valid until the completion has been printed.
  Completion& add_completion(Completion completion);
  void add_output(Completion& completion, ChoiceOutput next);
  void set_error(Completion& completion, std::string_view message);
  void print_available_output();

 private:
  using Clock = std::chrono::steady_clock;

  void draw_progress();

  std::function<void(std::string_view)> write_;
  Format format_;
  bool shows_progress_;
  std::deque<Completion> completions_;

  Index total_count_ = 0;
  Index finished_count_ = 0;
  Index token_count_ = 0;
  Clock::time_point next_draw_time_;
};

}  // namespace rankwise
