#pragma once

#include <algorithm>
#include <array>
#include <cmath>
#include <cstddef>

namespace rankwise {

/// Moving averages of how often the target model accepts a draft model's token: overall, and by the probability that
/// the draft model gave it.
class AcceptanceModel {
 public:
  double get_mean_rate() const { return mean_rate_; }
  double get_rate(double draft_probability) const { return rates_.at(get_bucket_index(draft_probability)); }

  void record_token(double draft_probability, bool is_accepted) {
    for (double* const rate : {&mean_rate_, &rates_.at(get_bucket_index(draft_probability))}) {
      *rate = std::lerp(*rate, is_accepted ? 1.0 : 0.0, kObservationWeight);
    }
  }

  /// Call it for each step without a prediction, so that a rate that has disabled drafting is measured again.
  void decay_mean_rate() { mean_rate_ = std::lerp(mean_rate_, kInitialMeanRate, kDecayWeight); }

 private:
  static constexpr std::size_t kBucketCount = 8;
  static constexpr double kInitialMeanRate = 0.7;
  static constexpr double kObservationWeight = 0.05;
  static constexpr double kDecayWeight = 0.001;

  static std::size_t get_bucket_index(double probability) {
    return std::min(static_cast<std::size_t>(probability * kBucketCount), kBucketCount - 1);
  }

  double mean_rate_ = kInitialMeanRate;
  std::array<double, kBucketCount> rates_{0.25, 0.35, 0.45, 0.55, 0.65, 0.75, 0.85, 0.95};
};

}  // namespace rankwise
