#include "perf/model/dry_run.hpp"

#include <limits>
#include <utility>

#include "engine/sampling/sampler.hpp"
#include "loader/shape_only.hpp"
#include "perf/model/observed_communicator.hpp"

namespace rankwise {
namespace {

constexpr Index kMaxStepCount = 4096;

class CostRecorder final : public Observer {
 public:
  explicit CostRecorder(DType dtype) : dtype_(dtype) {}

  void observe_operation(const Operation& operation, const std::function<void()>& enqueue) override {
    costs_.push_back(compute_cost(operation, dtype_));
    enqueue();
  }
  void observe_collective(Index bytes, const std::function<void()>& enqueue) override {
    costs_.push_back(compute_collective_cost(bytes));
    enqueue();
  }

  std::vector<Cost> take_costs() { return std::move(costs_); }

 private:
  DType dtype_;
  std::vector<Cost> costs_;
};

Index count_rows(const DryRunStep& step) {
  Index row_count = 0;
  for (const SequenceRows& sequence : step.sequences) row_count += sequence.row_count;
  return row_count;
}

Index count_zeroed_pages(const DryRunStep& step, const KvCacheGroups& groups) {
  Index page_count = 0;
  for (const SequenceRows& sequence : step.sequences) {
    page_count += groups.get_zeroed_page_count({sequence.length - sequence.row_count, sequence.length});
  }
  return page_count;
}

/// Splits the case's new tokens into steps of at most `size`, in sequence order.
std::vector<DryRunStep> split_into_steps(const BenchCase& bench_case, StepSize size) {
  std::vector<DryRunStep> steps;
  StepBudget budget(StepSize{});
  for (const Index length : bench_case.lengths) {
    for (Index cached = bench_case.get_cached_length(length); cached < length;) {
      if (budget.is_exhausted()) {
        require(std::ssize(steps) < kMaxStepCount, "{} needs more than {} steps, too many to model; use a smaller case",
                bench_case.name, kMaxStepCount);
        steps.push_back({.max_sequence_length = bench_case.lengths.back()});
        budget = StepBudget(size);
      }
      const auto [rows, outputs] =
          budget.allocate_chunk(length - cached, std::max<Index>(0, length - 1 - bench_case.draft_length - cached));
      cached += rows;
      steps.back().output_count += outputs;
      steps.back().sequences.push_back(
          {.row_count = static_cast<std::int32_t>(rows), .length = static_cast<std::int32_t>(cached)});
    }
  }
  return steps;
}

}  // namespace

RunMode get_run_mode(const Rank& rank) {
  return {rank.backend->is_gpu(), rank.backend->get_dtype(), rank.backend->is_exact()};
}

std::vector<DryRunStep> plan_steps(const BenchCase& bench_case, const RunMode& mode) {
  std::vector<DryRunStep> steps = split_into_steps(bench_case, get_max_step_size(mode.is_gpu));
  for (DryRunStep& step : steps) {
    if (!mode.is_gpu || count_rows(step) > std::min(step.output_count, std::ssize(step.sequences))) continue;
    step.output_count = get_padded_row_count(static_cast<int>(step.output_count));
    step.sequences.resize(step.output_count, {.row_count = 1});
  }
  return steps;
}

DryRun::DryRun(const ModelSpec& spec, Shard shard, const RunMode& mode)
    : rank_(make_shape_only_rank(shard, mode.dtype, mode.is_gpu ? mode.dtype : DType::f32, mode.exact)),
      cache_layout_(spec.get_cache_layout(shard, mode.dtype)) {
  observe_collectives(rank_);
  const ShapeOnlyWeights source(spec.quantization);
  WeightLoader loader(source, rank_);
  transformer_ = std::make_unique<Transformer>(spec, loader);
}

std::vector<Cost> DryRun::compute_step_costs(const DryRunStep& step) const {
  const Index row_count = count_rows(step);
  const auto sequence_count = static_cast<int>(step.sequences.size());
  const Batch batch{step.sequences.data(), nullptr, sequence_count, row_count == sequence_count ? sequence_count : 0};
  const std::vector<KvCacheView> caches(cache_layout_.layers.size(), {.batch = batch});
  const StepInputs inputs{.row_count = row_count, .caches = caches, .output_count = step.output_count};
  auto owned_recorder = std::make_unique<CostRecorder>(rank_.backend->get_dtype());
  CostRecorder& recorder = *owned_recorder;
  rank_.backend->get_observer() = std::move(owned_recorder);
  const Workspace workspace = transformer_->make_workspace(row_count, step.output_count, step.max_sequence_length);
  const std::vector<std::int32_t> zeroed_pages(count_zeroed_pages(step, cache_layout_.groups));
  rank_.backend->run(ZeroPagesOp{.pages = zeroed_pages, .bytes_per_page = cache_layout_.page_bytes});
  const LogitSlice logits = transformer_->forward(inputs, workspace);
  if (step.output_count > 0) Sampler(rank_, step.output_count).sample_tokens(logits, nullptr, {.needs_sampling = true});
  return recorder.take_costs();
}

Index DryRun::compute_workspace_bytes(StepSize step, Index max_sequence_length) const {
  const Index before = rank_.backend->get_free_memory();
  const Workspace workspace = transformer_->make_workspace(step.row_count, step.output_count, max_sequence_length);
  return before - rank_.backend->get_free_memory();
}

Cost compute_min_cost(const BenchCase& bench_case, const ModelSpec& spec, Shard shard, const RunMode& mode) {
  constexpr Index kUnlimited = std::numeric_limits<Index>::max() / 2;
  Cost sum;
  for (const Cost& cost :
       DryRun(spec, shard, mode).compute_step_costs(split_into_steps(bench_case, {kUnlimited, kUnlimited}).front())) {
    if (cost.category == CostCategory::all_reduce) continue;
    sum.bytes += cost.bytes;
    sum.flops += cost.flops;
    sum.int8_flops += cost.int8_flops;
    sum.four_bit_flops += cost.four_bit_flops;
  }
  return sum;
}

double compute_roofline_seconds(const Cost& cost, const HardwareLimits& hardware) {
  const auto get_rate = [&](double rate) { return rate > 0 ? rate : hardware.flops_per_second; };
  const double compute_seconds = (cost.flops - cost.int8_flops - cost.four_bit_flops) / hardware.flops_per_second +
                                 cost.int8_flops / get_rate(hardware.int8_flops_per_second) +
                                 cost.four_bit_flops / get_rate(hardware.four_bit_flops_per_second);
  return std::max(cost.bytes / hardware.bytes_per_second, compute_seconds);
}

std::vector<Index> list_collective_sizes(const BenchCase& bench_case, const ModelSpec& spec, int tp_size,
                                         const RunMode& mode) {
  const DryRun run(spec, {0, tp_size}, mode);
  std::vector<Index> sizes;
  for (const DryRunStep& step : plan_steps(bench_case, mode)) {
    for (const Cost& cost : run.compute_step_costs(step)) {
      if (cost.category == CostCategory::all_reduce) sizes.push_back(static_cast<Index>(cost.bytes));
    }
  }
  return sizes;
}

}  // namespace rankwise
