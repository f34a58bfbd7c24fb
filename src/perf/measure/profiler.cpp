#include "perf/measure/profiler.hpp"

#include <algorithm>
#include <functional>
#include <limits>
#include <numeric>
#include <ranges>

#include "core/log.hpp"
#include "engine/limits.hpp"
#include "kernels/cuda/cuda_backend.hpp"
#include "perf/measure/event_timer.hpp"
#include "perf/measure/probes.hpp"
#include "perf/measure/run_environment.hpp"

namespace rankwise {
namespace {

constexpr Index kMebibyte = 1 << 20;

/// Probe shapes, typical of the models that each device type runs.
struct ProbeShapes {
  Index small_hidden_size = 0;  ///< For the probes that measure overhead.
  Index large_hidden_size = 0;
  Heads heads;
  int short_context = 0;
  int long_context = 0;
  Index max_message_bytes = 0;
};
constexpr ProbeShapes kCpuShapes{128, 768, {12, 3, 4, 0, 64, 64}, 64, 2048, 16 * kMebibyte};
constexpr ProbeShapes kGpuShapes{1024, 4096, {32, 8, 4, 0, 128, 128}, 512, 4096, 256 * kMebibyte};

/// Times work that all ranks run concurrently.
class CollectiveTimer {
 public:
  CollectiveTimer(const World& world, Backend& backend, bool use_cuda_graphs)
      : world_(world), backend_(backend), use_cuda_graphs_(use_cuda_graphs) {}

  /// Repeats `work` for about `duration`, and returns the maximum over ranks of the median time.
  double measure_seconds(const std::function<void()>& work, Seconds duration) const {
    constexpr double kMinRepeatCount = 3;
    constexpr double kMaxRepeatCount = 1000;
    std::vector<double> times;
    world_.abort_on_error([&] {
      measure_once(work);
      const std::function<void()> captured_work = use_cuda_graphs_ ? backend_.capture_graph(work) : work;
      const double repeat_count =
          std::clamp(duration.count() / measure_once(captured_work), kMinRepeatCount, kMaxRepeatCount);
      times.resize(world_.all_reduce_min(static_cast<Index>(repeat_count)));
      for (double& time : times) time = measure_once(captured_work);
    });
    std::ranges::sort(times);
    return world_.all_reduce_max_duration(Seconds(times[times.size() / 2])).count();
  }

 private:
  double measure_once(const std::function<void()>& work) const {
    const TimePoint start = TimePoint::clock::now();
    work();
    backend_.synchronize();
    return Seconds(TimePoint::clock::now() - start).count();
  }

  const World& world_;
  Backend& backend_;
  bool use_cuda_graphs_;
};

/// An operation's measured time, and the profile parameter to which it is most sensitive.
struct Observation {
  Cost cost;
  double seconds = 0;
  double* parameter = nullptr;
};

/// Fits the profile by coordinate descent: bisects each parameter in turn until the profile predicts its observation.
/// The parameters are weakly coupled, so few passes are needed.
void fit_parameters(const HardwareProfile& profile, std::span<const Observation> observations, int tp_size) {
  constexpr int kPassCount = 20;
  constexpr int kBisectionStepCount = 30;
  constexpr double kMaxChangeFactor = 10;
  for (int pass = 0; pass < kPassCount; ++pass) {
    for (const auto& [cost, seconds, parameter] : observations) {
      const bool is_overhead = *parameter < 1;
      double slow = is_overhead ? seconds : *parameter / kMaxChangeFactor;
      double fast = is_overhead ? 0 : std::min(*parameter * kMaxChangeFactor, 1e18);
      for (int i = 0; i < kBisectionStepCount; ++i) {
        *parameter = std::midpoint(slow, fast);
        double& bound = profile.predict_seconds(cost, tp_size) > seconds ? slow : fast;
        bound = *parameter;
      }
    }
  }
}

void measure_rates(const World& world, const Rank& rank, const CollectiveTimer& timer, HardwareProfile& profile) {
  constexpr Seconds kDuration{0.3};
  constexpr Index kLargeOperationCount = 256;
  constexpr Index kSmallOperationCount = 4;
  constexpr int kBatchSize = 8;
  constexpr OperationRates kInitialRates{0, 1e12, 1e12};
  const ProbeShapes& shapes = profile.is_gpu ? kGpuShapes : kCpuShapes;
  const auto row_count = static_cast<int>(get_max_step_size(profile.is_gpu).row_count);
  const Index requested_bytes = profile.is_gpu ? 4096 * kMebibyte : std::max(384, 32 * rank.thread_count) * kMebibyte;
  const Index working_set_bytes =
      world.all_reduce_min(std::min(requested_bytes, rank.backend->get_free_memory() / 2 / rank.ranks_per_device));

  std::vector<Observation> observations;
  const auto observe = [&](double& parameter, auto make, const auto&... arguments) {
    ProbeFactory factory(rank, working_set_bytes);
    Probe probe;
    world.run_collectively([&] { probe = std::invoke(make, factory, arguments...); });
    const auto run_all = [&] {
      for (const Operation& operation : probe.operations) rank.backend->run(operation);
    };
    const double seconds = timer.measure_seconds(run_all, kDuration) / static_cast<double>(probe.operations.size());
    observations.push_back({probe.cost, seconds, &parameter});
  };
  using Factory = ProbeFactory;
  const Heads& heads = shapes.heads;
  observe(profile.other.bytes_per_second, &Factory::make_norm_probe, row_count, shapes.large_hidden_size,
          kSmallOperationCount);
  observe(profile.other.overhead_seconds, &Factory::make_norm_probe, 1, shapes.small_hidden_size, kLargeOperationCount);
  const auto observe_gemm = [&](OperationRates& rates, WeightEncoding encoding) {
    constexpr auto kMake = &Factory::make_gemm_probe;
    rates = kInitialRates;
    observe(rates.bytes_per_second, kMake, encoding, 1, shapes.large_hidden_size, kLargeOperationCount);
    observe(rates.flops_per_second, kMake, encoding, row_count, shapes.large_hidden_size, kSmallOperationCount);
    observe(rates.overhead_seconds, kMake, encoding, 1, shapes.small_hidden_size, 16 * kLargeOperationCount);
  };
  observe_gemm(profile.gemm, WeightEncoding::dense);
  for (const WeightEncoding encoding : kProfiledEncodings) observe_gemm(profile.quantized_gemm[encoding], encoding);
  observe(profile.attention.bytes_per_second, &Factory::make_attention_probe, heads, kBatchSize, 1, shapes.long_context,
          kLargeOperationCount);
  observe(profile.attention.flops_per_second, &Factory::make_attention_probe, heads, 1, row_count, shapes.long_context,
          kSmallOperationCount);
  observe(profile.attention.overhead_seconds, &Factory::make_attention_probe, heads, 1, 1, shapes.short_context,
          16 * kLargeOperationCount);

  profile.attention = kInitialRates;
  profile.other = {0, 1e12};
  fit_parameters(profile, observations, world.get_shard().size);
}

AllReduceCurve measure_all_reduce(const World& world, const Rank& rank, const CollectiveTimer& timer,
                                  Communicator& communicator, Index max_message_bytes) {
  constexpr Seconds kDuration{0.05};
  constexpr Index kMinMessageBytes = 256;
  constexpr Index kMaxCallsPerSample = 32;
  const Index element_bytes = get_element_size(rank.backend->get_activation_type());
  OwnedMatrix zeros;
  world.run_collectively([&] {
    zeros = rank.backend->make_matrix(max_message_bytes / kMinMessageBytes, kMinMessageBytes / element_bytes);
  });
  const auto measure_message = [&](Index bytes) {
    const Index call_count = std::clamp<Index>(kMebibyte / bytes, 2, kMaxCallsPerSample);
    const Partial message(zeros.view.slice_first_rows(bytes / kMinMessageBytes));
    const auto reduce = [&] {
      for (Index i = 0; i < call_count; ++i) communicator.all_reduce(message);
    };
    return timer.measure_seconds(reduce, kDuration) / static_cast<double>(call_count);
  };
  std::vector<Index> sizes;
  for (Index bytes = kMinMessageBytes; bytes < max_message_bytes; bytes *= 4) sizes.push_back(bytes);
  sizes.push_back(max_message_bytes / kMinMessageBytes * kMinMessageBytes);
  return {.rank_count = world.get_shard().size, .points = measure_curve_points(sizes, measure_message)};
}

}  // namespace

std::vector<AllReduceCurve::Point> measure_curve_points(std::span<const Index> sizes,
                                                        const std::function<double(Index)>& measure_seconds) {
  constexpr int kMaxRetryCount = 3;
  constexpr double kTolerance = 1.2;
  std::vector<AllReduceCurve::Point> points(sizes.size());
  for (auto&& [point, bytes] : std::views::zip(points, sizes)) point = {bytes, measure_seconds(bytes)};
  // Interference only adds time, so of two points in the wrong order, the smaller message is the disturbed one.
  double min_larger_seconds = std::numeric_limits<double>::infinity();
  for (AllReduceCurve::Point& point : std::views::reverse(points)) {
    const auto is_inverted = [&] { return point.seconds > kTolerance * min_larger_seconds; };
    for (int retry = 0; retry < kMaxRetryCount && is_inverted(); ++retry) {
      point.seconds = std::min(point.seconds, measure_seconds(point.bytes));
    }
    point.is_noisy = is_inverted();
    min_larger_seconds = std::min(min_larger_seconds, point.seconds);
  }
  return points;
}

HardwareProfile measure_profile(const World& world, const Rank& rank, bool use_cuda_graphs) {
  const RunEnvironment environment = gather_run_environment(world, rank);
  const bool is_gpu = rank.backend->is_gpu();
  const bool is_oversubscribed = std::ranges::any_of(environment.ranks, &Placement::shares_device);
  if (is_oversubscribed && world.is_root()) {
    log_warning("ranks share cores or GPUs, so this profile understates the hardware");
  }
  const auto ranks_per_host = static_cast<int>(world.all_reduce_max(world.get_host_shard().size));
  const Index device_count = is_gpu ? std::max<Index>(ranks_per_host, std::ssize(get_visible_gpus()))
                                    : Index{ranks_per_host} * world.all_reduce_min(rank.thread_count);
  HardwareProfile profile{
      .name = environment.ranks.front().host,
      .source = fmt::format("measured by rankwise {} on {} rank(s){}, each {}", environment.rankwise_version,
                            environment.ranks.size(), is_oversubscribed ? " that shared devices" : "",
                            environment.ranks.front().device),
      .is_gpu = is_gpu,
      .dtype = rank.backend->get_dtype(),
      .memory_bytes = world.all_reduce_min(rank.backend->get_free_memory()),
      .devices_per_host = static_cast<int>(world.all_reduce_min(device_count))};
  if (environment.host_count > 1) profile.ranks_per_host = ranks_per_host;

  const CollectiveTimer timer(world, *rank.backend, use_cuda_graphs);
  measure_rates(world, rank, timer, profile);
  if (world.get_shard().size > 1) {
    Communicator* const fallback = rank.communicator->get_fallback();
    profile.all_reduce = {measure_all_reduce(world, rank, timer, fallback != nullptr ? *fallback : *rank.communicator,
                                             (is_gpu ? kGpuShapes : kCpuShapes).max_message_bytes)};
    if (fallback != nullptr) {
      profile.direct_all_reduce = {
          measure_all_reduce(world, rank, timer, *rank.communicator, rank.communicator->get_max_message_bytes())};
    }
    profile.all_reduce.front().host_count = environment.host_count;
  }
  return profile;
}

}  // namespace rankwise
