#include "perf/sweep/results.hpp"

#include <algorithm>
#include <ranges>

namespace rankwise::perf {
namespace {

bool has_shared_device(const Json& line) {
  return std::ranges::any_of(line.at("ranks"), [](const Json& rank) { return rank.at("shares_device") == true; });
}

void read_rank_statistics(CaseMeasurement& point) {
  double max_busy_ms = 0;
  double total_busy_ms = 0;
  for (const Json& rank : point.ranks) {
    const RankMemory memory{rank.at("weight_bytes"), rank.at("kv_bytes"), rank.at("peak_memory_bytes")};
    if (memory.peak_bytes >= point.memory.peak_bytes) point.memory = memory;
    const double busy_ms = rank.value("busy_ms", 0.0);
    max_busy_ms = std::max(max_busy_ms, busy_ms);
    total_busy_ms += busy_ms;
  }
  if (total_busy_ms > 0) point.imbalance = max_busy_ms * static_cast<double>(point.ranks.size()) / total_busy_ms;
}

}  // namespace

const CaseMeasurement* SizeResult::find_point(const std::string& case_name) const {
  const auto found = std::ranges::find(points, case_name, &CaseMeasurement::case_name);
  return found != points.end() && found->has_run() ? &*found : nullptr;
}

MeasurementKind SizeResult::get_kind(const std::string& case_name) const {
  const CaseMeasurement* point = find_point(case_name);
  if (point == nullptr) return MeasurementKind::failed;
  if (is_modeled(method)) return method;
  if (point->shares_device) return MeasurementKind::oversubscribed;
  return point->repeats.warning == TimingWarning::none ? MeasurementKind::measured : MeasurementKind::unreliable;
}

bool SweepSeries::has_gpu_rank() const {
  return std::ranges::any_of(
      sizes | std::views::transform(&SizeResult::points) | std::views::join,
      [](const CaseMeasurement& point) { return !point.ranks.empty() && point.ranks.front().contains("gpu"); });
}

const SizeResult* SweepSeries::find_baseline(const std::string& case_name) const {
  for (const bool allows_modeled : {false, true}) {
    for (const SizeResult& size : sizes) {
      if (is_modeled(size.method) == allows_modeled && size.find_point(case_name) != nullptr) return &size;
    }
  }
  return nullptr;
}

void SweepSeries::compute_speedups() {
  for (SizeResult& size : sizes) {
    for (auto&& [bench_case, point] : std::views::zip(cases, size.points)) {
      if (!point.has_run()) continue;
      const SizeResult& baseline = *find_baseline(bench_case.name);
      const CaseMeasurement& baseline_point = *baseline.find_point(bench_case.name);
      point.tokens_per_second = bench_case.get_tokens_per_second(point.ms);
      point.baseline_tp_size = baseline.tp_size;
      point.speedup = baseline_point.ms / point.ms;
      point.efficiency = point.speedup * baseline.tp_size / size.tp_size;
      const auto interval = estimate_ratio(baseline_point.repeats.list_ms(), point.repeats.list_ms());
      if (interval && &size != &baseline) point.speedup_interval = interval->extend_to(point.speedup);
      const CaseMeasurement* prefill = size.find_point(fmt::format("prefill:1:{}", bench_case.lengths.back()));
      if (prefill != nullptr) point.first_token_ms = prefill->ms;
    }
  }
}

void SweepSeries::describe_sharding(const ModelSpec& spec) {
  const HeadLayout& heads = spec.get_heads();
  for (const Index query : heads.get_query_ids({})) {
    ++query_counts_by_kv_head[query / heads.get_global_heads().group_size];
  }
  for (SizeResult& size : sizes) {
    for (Shard shard{0, size.tp_size}; shard.rank < shard.size; ++shard.rank) {
      size.heads.push_back({heads.get_query_range(shard), heads.get_kv_range(shard)});
    }
    size.kv_replication = spec.get_kv_replication(size.tp_size);
  }
}

std::string describe_case(const BenchCase& bench_case) {
  const auto& lengths = bench_case.lengths;
  if (lengths.front() != lengths.back()) return bench_case.name;
  if (bench_case.phase == Phase::decode) {
    return fmt::format("decode at batch {} and context {}", lengths.size(), lengths.back());
  }
  const bool is_single_prompt = bench_case.phase == Phase::prefill && lengths.size() == 1;
  return is_single_prompt ? fmt::format("prefill of {} tokens", lengths.back()) : bench_case.name;
}

CaseMeasurement combine_bench_lines(std::span<const Json> lines, int repeat_count) {
  CaseMeasurement point{.case_name = lines.front().at("case"), .failure = lines.front().value("failure", "")};
  if (!point.has_run()) return point;
  point.shares_device = has_shared_device(lines.front());
  point.repeats = summarize_repeats(lines | std::views::transform(parse_timed_run) | std::ranges::to<std::vector>(),
                                    repeat_count, point.shares_device);
  const std::size_t median_index = point.repeats.find_median_run();
  const TimedRun& median = point.repeats.runs[median_index];
  point.ms = median.ms;
  point.p10_ms = median.p10_ms;
  point.p90_ms = median.p90_ms;
  point.breakdown_ms = median.breakdown_ms.value_or(TimeBreakdown{});
  point.ranks = lines[median_index].at("ranks");
  read_rank_statistics(point);
  return point;
}

}  // namespace rankwise::perf
