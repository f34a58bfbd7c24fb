#pragma once

#include "engine/step.hpp"
#include "parallel/rank.hpp"

namespace rankwise {

/// Samples tokens and computes logprobs from vocabulary-parallel logits, on the device and without gathering them.
class Sampler {
 public:
  Sampler(const Rank& rank, Index max_output_count);

  /// Enqueues the sampling of each row. Every rank gets the same `get_samples()`.
  void sample_tokens(const LogitSlice& logits, SamplingState* states, const StepFlags& flags) const;
  /// Enqueues a `LogprobsOp`. It must follow `sample_tokens` with the same `logits` and `flags`.
  void compute_logprobs(const LogitSlice& logits, const Token* targets, const std::int32_t* top_counts,
                        const StepFlags& flags) const;

  /// These two return device memory.
  const PackedArgmax* get_samples() const { return get_data<PackedArgmax>(samples_); }
  const PartialLogprobs* get_logprobs() const { return get_data<PartialLogprobs>(logprobs_); }

 private:
  void run_and_reduce(const SampleOp& op) const;
  void apply_filter(SamplingFilter filter, const LogitSlice& logits, SamplingState* states) const;

  Backend& backend_;
  Communicator& communicator_;
  Buffer argmax_;  ///< Written only by steps with noise. In other steps, `samples_` is the argmax.
  Buffer histograms_;
  Buffer samples_;
  Buffer logprobs_;
};

}  // namespace rankwise
