#pragma once

#include <vector>

#include "kernels/cpu/delta_rule.hpp"
#include "kernels/cpu/thread_pool.hpp"

namespace rankwise::cpu {

/// Gated DeltaNet, in three parallel phases: the convolution, the recurrence, and the gated norm with the history.
class DeltaNet {
 public:
  /// `f32` holds the f32 kernels. If `is_exact`, every token updates the state separately, which is batch-invariant.
  DeltaNet(const Simd& f32, ThreadPool& pool, bool is_exact);

  void run(const GatedDeltaNetOp& op);

 private:
  /// Consecutive positions of one sequence, starting with those that it replays.
  struct Segment {
    const SequenceRows* sequence = nullptr;
    Range positions;
    Index first_feature_row = 0;

    Range get_feature_rows() const { return Range{0, positions.size()}.shift_by(first_feature_row); }
  };

  /// Fills `sequences_` and `blocks_`, and returns their total length.
  Index list_segments(const GatedDeltaNetOp& op);
  void compute_features(const GatedDeltaNetOp& op, const DeltaFeatures& features);
  void run_recurrences(const GatedDeltaNetOp& op, const DeltaFeatures& features);
  void write_results(const GatedDeltaNetOp& op, const DeltaFeatures& features);

  Simd f32_;
  ThreadPool& pool_;
  std::vector<DeltaRule> rules_;    ///< One for each thread.
  std::vector<Segment> sequences_;  ///< One for each sequence that is not padding.
  std::vector<Segment> blocks_;     ///< `sequences_`, divided into tasks.
  Scratch channels_, gates_, outputs_, windows_;
};

}  // namespace rankwise::cpu
