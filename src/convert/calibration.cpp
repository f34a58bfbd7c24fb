#include "convert/calibration.hpp"

#include <algorithm>
#include <cmath>

#include "engine/engine.hpp"

namespace rankwise {
namespace {

/// The text is split into sequences of this many tokens, so that the run time is linear in its length.
constexpr Index kCalibrationWindowLength = 2048;

/// Accumulates each layer's second moments during CPU forward passes. The last `LinearOp` before a layer's
/// `PagedAttentionOp` is its QKV projection.
class QkvObserver final : public Observer {
 public:
  explicit QkvObserver(std::span<DenseMatrix> second_moments) : second_moments_(second_moments) {}

  void observe_collective(Index /*bytes*/, const std::function<void()>& enqueue) override { enqueue(); }

  void observe_operation(const Operation& operation, const std::function<void()>& enqueue) override {
    enqueue();
    if (const auto* linear = std::get_if<LinearOp>(&operation)) input_ = linear->input;
    if (!std::holds_alternative<PagedAttentionOp>(operation)) return;
    DenseMatrix activations(input_.row_count, input_.column_count);
    for (Index row = 0; row < activations.row_count; ++row) {
      std::copy_n(input_.get_row<float>(row), activations.column_count, activations.get_row(row).begin());
    }
    add_matmul(transpose(activations), activations, second_moments_[attention_count_++ % second_moments_.size()]);
  }

 private:
  std::span<DenseMatrix> second_moments_;
  Matrix input_;
  std::size_t attention_count_ = 0;
};

/// Runs every token of `text` through `model`. Returns the perplexity of all but the first token of each window.
double compute_windowed_perplexity(const LoadedModel& model, std::span<const Token> text, std::string_view activity,
                                   const ProgressCallbacks& progress) {
  const Index token_count = std::ssize(text);
  const Index window_length = std::min({kCalibrationWindowLength, model.get_spec().max_context_length, token_count});
  double logprob_sum = 0;
  Index scored_count = 0;
  Engine engine(model, {.context_length = model.get_spec().max_context_length,
                        .max_sequence_length = window_length,
                        .needs_all_logits = true});
  engine.run([&] {
    for (Index window_start = 0; window_start < token_count; window_start += window_length) {
      const auto tokens = text.subspan(window_start, std::min(window_length, token_count - window_start));
      progress.log_message(fmt::format("{} on tokens {} to {} of {}", activity, window_start + 1,
                                       window_start + tokens.size(), token_count));
      // A scoring request would skip the last token, so this generates one token and drops that token's logprob.
      std::vector<double> logprobs;
      const LogprobsOptions logprobs_options{
          .includes_prompt = true, .on_logprobs = [&](const Logprobs& row) { logprobs.push_back(row.logprob); }};
      engine.submit_request({{tokens.begin(), tokens.end()},
                             GenerateTask{.on_token = [](Token, FinishReason) {}, .logprobs = logprobs_options}});
      while (engine.run_step()) progress.check_interruption();
      logprobs.pop_back();
      logprob_sum = std::ranges::fold_left(logprobs, logprob_sum, std::plus{});
      scored_count += std::ssize(logprobs);
    }
  });
  return std::exp(-logprob_sum / static_cast<double>(scored_count));
}

}  // namespace

Calibration calibrate_model(const World& world, const std::filesystem::path& directory, const ModelSpec& spec,
                            std::span<const Token> text, const ProgressCallbacks& progress) {
  Calibration calibration{std::vector(spec.layers.size(), DenseMatrix(spec.hidden_size, spec.hidden_size))};
  const LoadedModel model(world, directory, spec, {.rank = {.device = Device::cpu}});
  model.get_rank().backend->get_observer() = std::make_unique<QkvObserver>(calibration.second_moments);
  calibration.perplexity = compute_windowed_perplexity(model, text, "calibrating", progress);
  return calibration;
}

double measure_perplexity(const World& world, const std::filesystem::path& directory, const ModelSpec& spec,
                          std::span<const Token> text, const ProgressCallbacks& progress) {
  const LoadedModel model(world, directory, spec, {.rank = {.device = Device::cpu}});
  return compute_windowed_perplexity(model, text, "measuring perplexity", progress);
}

}  // namespace rankwise
