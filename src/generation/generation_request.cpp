#include "generation/generation_request.hpp"

#include <random>

namespace rankwise {

SamplingOverrides merge_sampling(SamplingOverrides overrides, const SamplingOverrides& defaults) {
  const auto apply_default = [&](auto member) {
    if (!(overrides.*member)) overrides.*member = defaults.*member;
  };
  apply_default(&SamplingOverrides::temperature);
  apply_default(&SamplingOverrides::top_k);
  apply_default(&SamplingOverrides::top_p);
  apply_default(&SamplingOverrides::seed);
  apply_default(&SamplingOverrides::min_p);
  apply_default(&SamplingOverrides::repetition_penalty);
  apply_default(&SamplingOverrides::presence_penalty);
  apply_default(&SamplingOverrides::frequency_penalty);
  return overrides;
}

SamplingOverrides merge_sampling_flags(SamplingOverrides overrides, const SamplingOverrides& defaults) {
  const bool implies_sampling = overrides.top_k || overrides.top_p || overrides.min_p || overrides.seed;
  if (implies_sampling && !overrides.temperature && defaults.temperature.value_or(0) == 0) overrides.temperature = 1;
  return merge_sampling(overrides, defaults);
}

SamplingParams resolve_sampling(const SamplingOverrides& settings) {
  thread_local std::mt19937_64 seed_generator = [] {
    std::random_device device;
    std::seed_seq entropy{device(), device(), device(), device()};
    return std::mt19937_64(entropy);
  }();
  const bool is_greedy = settings.temperature.value_or(0) == 0;
  SamplingParams sampling = settings.apply_to({.seed = is_greedy ? 0 : seed_generator() & kMaxGeneratedSeed});
  if (sampling.top_k == -1) sampling.top_k = 0;
  if (sampling.top_p == 0 && sampling.top_k >= 0) {
    sampling.top_p = 1;
    sampling.top_k = 1;
  }
  return sampling;
}

}  // namespace rankwise
