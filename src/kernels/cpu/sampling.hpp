#pragma once

#include "kernels/cpu/simd.hpp"
#include "kernels/cpu/thread_pool.hpp"

namespace rankwise::cpu {

void apply_penalties(const PenalizeOp& op, ThreadPool& pool);
void mask_logits(const MaskLogitsOp& op, ThreadPool& pool);
void sample_tokens(const SampleOp& op, const Simd& simd, ThreadPool& pool);
void build_histograms(const HistogramOp& op, const Simd& simd, ThreadPool& pool);
void select_thresholds(const SelectThresholdOp& op, ThreadPool& pool);
void compute_logprobs(const LogprobsOp& op, const Simd& simd, ThreadPool& pool);

}  // namespace rankwise::cpu
