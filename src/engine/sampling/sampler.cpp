#include "engine/sampling/sampler.hpp"

namespace rankwise {

Sampler::Sampler(const Rank& rank, Index max_output_count)
    : backend_(*rank.backend),
      communicator_(*rank.communicator),
      argmax_(backend_.allocate_array<PackedArgmax>(max_output_count)),
      histograms_(backend_.allocate_array<std::uint64_t>(max_output_count * kBinCount)),
      samples_(backend_.allocate_array<PackedArgmax>(max_output_count)),
      logprobs_(backend_.allocate_array<PartialLogprobs>(max_output_count)) {}

void Sampler::sample_tokens(const LogitSlice& logits, SamplingState* states, const StepFlags& flags) const {
  if (flags.needs_noise) run_and_reduce({.logits = logits, .samples = get_data<PackedArgmax>(argmax_)});
  if (flags.needs_top_k) apply_filter(SamplingFilter::top_k, logits, states);
  if (flags.needs_top_p) apply_filter(SamplingFilter::top_p, logits, states);
  run_and_reduce({logits, flags.needs_noise ? states : nullptr, get_data<PackedArgmax>(argmax_),
                  get_data<PackedArgmax>(samples_)});
}

void Sampler::compute_logprobs(const LogitSlice& logits, const Token* targets, const std::int32_t* top_counts,
                               const StepFlags& flags) const {
  const PackedArgmax* const argmax = get_data<PackedArgmax>(flags.needs_noise ? argmax_ : samples_);
  backend_.run(LogprobsOp{logits, targets, top_counts, argmax, get_samples(), get_data<PartialLogprobs>(logprobs_)});
}

void Sampler::run_and_reduce(const SampleOp& op) const {
  backend_.run(op);
  communicator_.all_reduce(op.samples, op.logits.values.row_count, Reduction::max);
}

void Sampler::apply_filter(SamplingFilter filter, const LogitSlice& logits, SamplingState* states) const {
  const Index row_count = logits.values.row_count;
  auto* const histograms = get_data<std::uint64_t>(histograms_);
  for (const HistogramLevel level : {HistogramLevel::coarse, HistogramLevel::fine}) {
    backend_.run(HistogramOp{logits, states, get_data<PackedArgmax>(argmax_), filter, level, histograms});
    communicator_.all_reduce(histograms, row_count * kBinCount, Reduction::sum);
    backend_.run(SelectThresholdOp{row_count, states, filter, level, histograms});
  }
}

}  // namespace rankwise
