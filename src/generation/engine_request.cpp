#include "generation/engine_request.hpp"

#include <ranges>
#include <utility>

namespace rankwise {
namespace {

/// Connects the engine's callbacks for one choice to its parser.
class ChoiceState {
 public:
  ChoiceState(const TextProcessor& processor, std::shared_ptr<const GenerationRequest> request, const Prompt& prompt,
              const GenerateTask& task, ChoiceCallbacks callbacks, std::stop_source cancellation)
      : request_(std::move(request)),
        parser_(processor, *request_, prompt),
        callbacks_(std::move(callbacks)),
        cancellation_(std::move(cancellation)),
        stop_tokens_(task.stop_tokens),
        seed_(task.sampling.seed),
        pending_prompt_logprob_count_(task.logprobs && task.logprobs->includes_prompt ? std::ssize(prompt.tokens) - 1
                                                                                      : 0) {}

  const std::shared_ptr<RequestStats>& get_stats() const { return stats_; }

  void receive_logprobs(const Logprobs& logprobs) {
    run_guarded([&] {
      if (pending_prompt_logprob_count_ > 0) {
        --pending_prompt_logprob_count_;
        prompt_logprobs_.push_back(logprobs);
      } else if (const std::optional<int> count = request_->top_logprob_count) {
        next_logprobs_ = {logprobs.logprob, {std::from_range, logprobs.top_logprobs | std::views::take(*count)}};
      }
    });
  }

  void receive_token(Token token, FinishReason finish) {
    run_guarded([&] {
      // The engine samples at least one token, which max_tokens=0 discards.
      ChoiceOutput output = request_->max_tokens == 0
                                ? ChoiceOutput{.finish = FinishReason::length}
                                : parser_.parse_token(token, finish, std::exchange(next_logprobs_, {}));
      output.seed = seed_;
      output.stats = *stats_;
      output.prompt_logprobs = std::exchange(prompt_logprobs_, {});
      if (output.is_finished()) cancellation_.request_stop();
      callbacks_.on_output(std::move(output));
    });
  }

  void fill_masks(std::span<const Token> completion, std::span<const Token> draft, std::span<std::uint32_t> masks) {
    run_guarded([&] {
      if (!matcher_) matcher_ = make_mask_function(*request_->grammar, stop_tokens_);
      matcher_(completion, draft, masks);
    });
  }

 private:
  /// With `on_error`, a failed allocation or grammar ends this choice instead of the engine.
  template <class Work>
  void run_guarded(const Work& work) {
    if (cancellation_.stop_requested()) return;
    try {
      work();
    } catch (const std::exception& error) {
      cancellation_.request_stop();
      if (!callbacks_.on_error) throw;
      callbacks_.on_error(error.what());
    }
  }

  std::shared_ptr<const GenerationRequest> request_;
  OutputParser parser_;
  ChoiceCallbacks callbacks_;
  std::stop_source cancellation_;
  std::vector<Token> stop_tokens_;
  MaskFunction matcher_;  ///< Created on first use, since a batch job may have many waiting choices.
  std::uint64_t seed_;
  std::shared_ptr<RequestStats> stats_ = std::make_shared<RequestStats>();
  Index pending_prompt_logprob_count_;
  std::vector<Logprobs> prompt_logprobs_;
  std::optional<Logprobs> next_logprobs_;
};

}  // namespace

Request make_engine_request(const TextProcessor& processor, std::shared_ptr<const GenerationRequest> request,
                            Index choice_index, ChoiceCallbacks callbacks, const std::stop_source& cancellation) {
  GenerateTask task = processor.make_task(*request, choice_index % request->sample_count);
  const Prompt& prompt = request->get_prompt(choice_index);
  Request result{.prompt = prompt.tokens,
                 .cancellation = cancellation.get_token(),
                 .on_error = callbacks.on_error,
                 .cache_namespace = request->cache_namespace,
                 .shares_prefill = request->shares_prefill()};
  const bool has_grammar = request->grammar != nullptr;
  const auto state =
      std::make_shared<ChoiceState>(processor, std::move(request), prompt, task, std::move(callbacks), cancellation);
  result.stats = state->get_stats();
  task.on_token = std::bind_front(&ChoiceState::receive_token, state);
  if (task.logprobs) task.logprobs->on_logprobs = std::bind_front(&ChoiceState::receive_logprobs, state);
  if (has_grammar) task.fill_masks = std::bind_front(&ChoiceState::fill_masks, state);
  result.task = std::move(task);
  return result;
}

}  // namespace rankwise
