#include "perf/model/hardware_profile.hpp"

#include <algorithm>
#include <cmath>

#include "core/error.hpp"

namespace rankwise {
namespace {

/// The direct all-reduce connects at most this many GPUs.
constexpr int kMaxDirectRankCount = 8;

/// Returns the curve whose rank count is nearest to `tp_size`, among the single-host or multi-host `curves` as
/// `host_count` requires. Returns null if there is none.
const AllReduceCurve* find_nearest_curve(const std::vector<AllReduceCurve>& curves, int tp_size, int host_count) {
  const auto get_distance = [&](const AllReduceCurve& curve) {
    return std::abs(std::log(1.0 * curve.rank_count / tp_size));
  };
  const AllReduceCurve* nearest = nullptr;
  for (const AllReduceCurve& curve : curves) {
    if ((curve.host_count > 1) != (host_count > 1)) continue;
    if (nearest == nullptr || get_distance(curve) < get_distance(*nearest)) nearest = &curve;
  }
  return nearest;
}

/// Returns the curve's time for `bytes`, with its latency and its transfer time each multiplied by a factor.
double rescale_curve(const AllReduceCurve& curve, Index bytes, double latency_factor, double traffic_factor) {
  const double seconds = curve.interpolate_seconds(bytes);
  const double latency = std::min(curve.points.front().seconds, seconds);
  return latency_factor * latency + traffic_factor * (seconds - latency);
}

int get_max_ranks_per_host(const HardwareProfile& profile, int tp_size) {
  return std::min(tp_size, profile.ranks_per_host.value_or(tp_size));
}

const OperationRates& get_gemm_rates(const HardwareProfile& profile, WeightEncoding encoding) {
  const auto entry =
      profile.quantized_gemm.find(encoding == WeightEncoding::fp4_e2m1 ? WeightEncoding::int4 : encoding);
  return entry == profile.quantized_gemm.end() ? profile.gemm : entry->second;
}

}  // namespace

double AllReduceCurve::interpolate_seconds(Index bytes) const {
  if (bytes <= points.front().bytes) return points.front().seconds;
  const auto upper = std::ranges::lower_bound(points.begin(), points.end() - 1, bytes, {}, &Point::bytes);
  const Point& lower = upper[-1];
  const double fraction = static_cast<double>(bytes - lower.bytes) / static_cast<double>(upper->bytes - lower.bytes);
  return std::max(std::lerp(lower.seconds, upper->seconds, fraction), std::min(lower.seconds, upper->seconds));
}

int HardwareProfile::get_host_count(int tp_size) const {
  return ceil_div(tp_size, get_max_ranks_per_host(*this, tp_size));
}

double HardwareProfile::get_rate_fraction(int tp_size) const {
  if (is_gpu) return 1;
  const int core_count = std::max(1, devices_per_host / get_max_ranks_per_host(*this, tp_size));
  return 1.0 * core_count / devices_per_host;
}

Index HardwareProfile::get_memory_per_rank(int tp_size) const {
  return is_gpu ? memory_bytes : memory_bytes / get_max_ranks_per_host(*this, tp_size);
}

double HardwareProfile::predict_seconds(const Cost& cost, int tp_size) const {
  if (cost.category == CostCategory::all_reduce) {
    return predict_all_reduce_seconds(static_cast<Index>(cost.bytes), tp_size);
  }
  const double rate_fraction = get_rate_fraction(tp_size);
  const double activation_seconds = cost.activation_bytes / other.bytes_per_second;
  if (cost.category == CostCategory::other) return other.overhead_seconds + activation_seconds / rate_fraction;
  // A smooth roofline: memory and compute time overlap, least completely when they are equal.
  const OperationRates& rates = cost.category == CostCategory::gemm ? get_gemm_rates(*this, cost.encoding) : attention;
  const double roofline_seconds = std::hypot(cost.bytes / rates.bytes_per_second, cost.flops / rates.flops_per_second);
  return rates.overhead_seconds + (roofline_seconds + activation_seconds) / rate_fraction;
}

double HardwareProfile::predict_all_reduce_seconds(Index bytes, int tp_size) const {
  if (tp_size == 1) return 0;
  if (has_direct_all_reduce(tp_size)) {
    // Each rank sends its message to every peer in one hop, and the limit is on the total that it sends.
    const AllReduceCurve& direct = *find_nearest_curve(direct_all_reduce, tp_size, 1);
    if (bytes * tp_size <= direct.points.back().bytes * direct.rank_count) {
      return rescale_curve(direct, bytes, 1, (tp_size - 1.0) / (direct.rank_count - 1));
    }
  }
  const AllReduceCurve* curve = find_nearest_curve(all_reduce, tp_size, get_host_count(tp_size));
  require(curve != nullptr, "the profile '{}' has no all-reduce times {}; run `rankwise profile` on {}", name,
          get_host_count(tp_size) > 1 ? "between hosts" : "within a host",
          get_host_count(tp_size) > 1 ? "ranks of two hosts or more" : "two ranks or more of one host, as with --tp 2");
  // The latency term scales with the depth of a tree over the ranks, and the bandwidth term with a ring's traffic per
  // rank.
  return rescale_curve(*curve, bytes, std::log2(tp_size) / std::log2(curve->rank_count),
                       (1 - 1.0 / tp_size) / (1 - 1.0 / curve->rank_count));
}

bool HardwareProfile::has_all_reduce(int tp_size) const {
  return tp_size == 1 || find_nearest_curve(all_reduce, tp_size, get_host_count(tp_size)) != nullptr;
}

bool HardwareProfile::has_direct_all_reduce(int tp_size) const {
  return tp_size <= kMaxDirectRankCount && get_host_count(tp_size) == 1 &&
         find_nearest_curve(direct_all_reduce, tp_size, 1) != nullptr;
}

void HardwareProfile::select_all_reduce(AllReduceKind kind, int max_tp_size) {
  if (kind == AllReduceKind::nccl) direct_all_reduce.clear();
  if (kind != AllReduceKind::direct) return;
  require(!direct_all_reduce.empty(),
          "the profile '{}' has no times for the direct all-reduce; use --all-reduce auto, or run `rankwise profile` "
          "on two or more GPUs",
          name);
  require(
      has_direct_all_reduce(max_tp_size),
      "--all-reduce direct needs at most {} ranks on one host, but tp_size={} is on {} host(s); use --all-reduce auto",
      kMaxDirectRankCount, max_tp_size, get_host_count(max_tp_size));
}

}  // namespace rankwise
