#include "parallel/partial.hpp"

#include "core/error.hpp"
#include "parallel/rank.hpp"
#include "parallel/weight_plan.hpp"

namespace rankwise {

PartialBuffer::PartialBuffer(const Rank& rank, Index max_row_count, Index column_count)
    : values_(rank.backend->make_matrix(max_row_count, column_count)) {
  if (!rank.backend->is_exact()) return;
  const FixedPointSums sums{nullptr, max_row_count, column_count};
  fixed_point_sums_ = rank.backend->allocate_array<std::int64_t>(sums.get_word_count());
}

ReductionPlan::ReductionPlan(const Rank& rank, const WeightSpec& weight) : backend_(rank.backend.get()) {
  for (const TensorSegment& segment : weight.segments) {
    mean_input_size_ += static_cast<double>(segment.get_local_size({})) / rank.shard.size;
  }
  if (!rank.backend->is_exact()) return;
  // The reduction blocks are the sharding units, so no block spans two ranks.
  const auto get_sharding = [](const TensorSegment& segment) { return segment.sharding.value_or(ShardingSpec{}); };
  Index block_count = 0;
  for (const TensorSegment& segment : weight.segments) {
    block_count += ceil_div(get_sharding(segment).extent, get_sharding(segment).unit_size);
  }
  require(block_count <= kMaxReductionBlocks, "--exact sums at most {} heads and MLP blocks, but tensor '{}' has {}",
          kMaxReductionBlocks, weight.segments.back().tensor, block_count);
  const TensorSegment& first = weight.segments.front();
  blocks_ = {get_sharding(first).unit_size, first.get_local_size(rank.shard),
             get_sharding(weight.segments.back()).unit_size};
}

Partial::Partial(const ReductionPlan& plan, const Matrix& input, const Weight& weight, const float* bias,
                 const PartialBuffer& output)
    : values_(output.get_rows(input.row_count)),
      bias_(bias),
      backend_(plan.backend_),
      gemm_({.input = input, .weight = &weight, .epilogue = StoreEpilogue{values_}}),
      mean_input_size_(plan.mean_input_size_) {
  if (!plan.blocks_) return;
  sums_ = {get_data<std::int64_t>(output.fixed_point_sums_), values_.row_count, values_.column_count};
  gemm_->epilogue = FixedPointEpilogue{*plan.blocks_, sums_};
}

Partial::Partial(Backend& backend, ExpertsOp experts, const PartialBuffer& output)
    : values_(output.get_rows(experts.input.row_count)), backend_(&backend) {
  if (backend.is_exact()) {
    sums_ = {get_data<std::int64_t>(output.fixed_point_sums_), values_.row_count, values_.column_count};
  }
  experts.output = values_;
  experts.sums = sums_;
  backend.run(experts);
}

Partial Partial::slice_rows(Range rows) const {
  Partial part = *this;
  part.values_ = values_.slice_rows(rows);
  if (sums_.get_word_count() > 0) part.sums_ = sums_.slice_rows(rows);
  part.gemm_ = gemm_->slice_rows(rows);
  return part;
}

OverlapCandidate Partial::get_overlap_candidate() const {
  const Index sum_bytes = sums_.get_word_count() * Index{sizeof(std::int64_t)};
  return {values_.row_count, static_cast<double>(sum_bytes > 0 ? sum_bytes : values_.get_byte_count()),
          2 * mean_input_size_ * static_cast<double>(values_.row_count * values_.column_count)};
}

void Partial::round_sums() const {
  if (sums_.get_word_count() > 0) backend_->run(RoundSumsOp{sums_, values_});
}

}  // namespace rankwise
