#include "perf/measure/bench.hpp"

#include <algorithm>
#include <chrono>
#include <utility>

#include "perf/measure/operation_timer.hpp"
#include "perf/measure/run_environment.hpp"

namespace rankwise {
namespace {

using Milliseconds = std::chrono::duration<double, std::milli>;

// A case is repeated for `kTargetDuration`, within these round counts.
constexpr Milliseconds kTargetDuration{1000};
constexpr Index kMinRoundCount = 3;
constexpr Index kMaxRoundCount = 100;

/// Returns the requests of one round. All rounds do the same work.
std::vector<Request> make_round_requests(const BenchCase& bench_case, const SamplingParams& sampling,
                                         Index vocabulary_size) {
  std::vector<Request> requests;
  for (const Index length : bench_case.lengths) {
    const Index draft_length = bench_case.draft_length;
    const auto drafter = [=](auto /*tokens*/, auto /*budget*/) { return std::vector<Token>(draft_length); };
    Request& request = requests.emplace_back(
        Request{.task = GenerateTask{.max_tokens = 1 + draft_length, .sampling = sampling, .drafter = drafter},
                .assumed_cached_length = bench_case.get_cached_length(length)});
    for (Index i = 0; i < length - draft_length; ++i) {
      request.prompt.push_back(static_cast<Token>(generate_random_bits(requests.size(), i) % vocabulary_size));
    }
  }
  return requests;
}

EngineConfig make_case_config(const BenchCase& bench_case, EngineConfig config) {
  config.context_length = config.max_sequence_length = bench_case.lengths.back();
  config.max_running_sequences = std::ssize(bench_case.lengths);
  config.speculation = bench_case.draft_length > 0 ? Speculation::lookup : Speculation::off;
  return config;
}

/// Fills device memory with random values of the backend's dtype, since kernels run faster on zeros than on real data.
void fill_with_noise(Backend& backend, std::span<std::byte> memory) {
  constexpr Index kMaxPatternBytes = Index{1} << 20;
  if (memory.empty()) return;
  const DType type = backend.get_dtype();
  std::vector<std::byte> pattern(std::min(std::ssize(memory), kMaxPatternBytes));
  const Index count = std::ssize(pattern) / get_element_size(type);
  RandomWeights(type).read("cache", {{0, 1}, {0, count}}, {pattern.data(), type, 1, count, count});
  for (std::byte& byte : pattern) byte &= std::byte{0xFE};  // An FP8 cache then has no NaN.
  backend.copy(memory.data(), pattern.data(), std::ssize(pattern));
  for (Index filled = std::ssize(pattern); filled < std::ssize(memory); filled *= 2) {
    backend.copy(memory.data() + filled, memory.data(), std::min(filled, std::ssize(memory) - filled));
  }
}

/// Runs one case repeatedly on an engine. All methods are collective.
class RoundRunner {
 public:
  RoundRunner(const LoadedModel& model, const BenchCase& bench_case, const SamplingParams& sampling,
              const EngineConfig& config)
      : engine_(model, make_case_config(bench_case, config)),
        is_pipelined_(model.get_rank().backend->is_asynchronous() && bench_case.draft_length == 0),
        uses_graphs_(model.get_rank().backend->is_gpu()),
        draft_token_count_(std::ssize(bench_case.lengths) * bench_case.draft_length),
        requests_(make_round_requests(bench_case, sampling, model.get_spec().vocab_size)) {
    if (bench_case.phase == Phase::prefill) return;
    model.get_world().run_collectively([&] {
      Index pages = 0;
      for (const Index length : bench_case.lengths) {
        pages += get_limits().get_peak_page_count(length, bench_case.get_cached_length(length));
      }
      require(std::ssize(requests_) <= get_limits().max_running_sequences, "{}: this device runs batches of up to {}",
              bench_case.name, get_limits().max_running_sequences);
      require(pages <= get_limits().page_count, "{} does not fit: the KV cache capacity is {} tokens", bench_case.name,
              get_limits().get_token_capacity());
      fill_with_noise(*model.get_rank().backend, engine_.get_cache_memory());
    });
  }

  const EngineLimits& get_limits() const { return engine_.get_limits(); }
  /// Warm-up rounds load kernels, fault in memory and capture CUDA graphs.
  Index get_warmup_round_count() const { return uses_graphs_ ? 4 : 1; }

  /// Runs `warmup_count` rounds, then up to `max_timed_count` more within `kTargetDuration`. Returns each round's end
  /// time on the root.
  std::vector<TimePoint> run_rounds(Index warmup_count, Index max_timed_count) {
    std::vector<TimePoint> end_times;
    Index token_count = 0;
    const auto on_token = [&] {
      if (++token_count % std::ssize(requests_) == 0) end_times.push_back(TimePoint::clock::now());
    };
    const Index drafted_before = engine_.get_stats().drafted_token_count;
    engine_.run([&] {
      const TimePoint start = TimePoint::clock::now();
      for (Index submitted_count = 0; submitted_count < warmup_count + max_timed_count; ++submitted_count) {
        const bool has_min_rounds = std::ssize(end_times) >= warmup_count + kMinRoundCount;
        if (has_min_rounds &&
            end_times.back() - (warmup_count > 0 ? end_times[warmup_count - 1] : start) > kTargetDuration) {
          break;
        }
        for (const Request& request : requests_) submit_for_one_step(request, on_token);
        while (std::ssize(end_times) + (is_pipelined_ ? 1 : 0) <= submitted_count) engine_.run_step();
        require(engine_.get_stats().drafted_token_count - drafted_before == (submitted_count + 1) * draft_token_count_,
                "one step cannot verify that many tokens: it has at most {} rows of logits, and a sequence's rows must "
                "share a RoPE table; use a smaller BATCH or TOKENS",
                get_limits().max_output_count);
      }
    });
    return end_times;
  }

 private:
  /// Cancels `request` at its first token, so that rejected drafts cause no further step.
  void submit_for_one_step(Request request, std::function<void()> on_token) {
    const std::stop_source cancellation;
    request.cancellation = cancellation.get_token();
    std::get<GenerateTask>(request.task).on_token = [cancellation, on_token = std::move(on_token)](auto...) {
      cancellation.request_stop();
      on_token();
    };
    engine_.submit_request(std::move(request));
  }

  Engine engine_;
  bool is_pipelined_;
  bool uses_graphs_;
  Index draft_token_count_;  ///< In one round.
  std::vector<Request> requests_;
};

/// The accumulated span times of one rank.
struct SpanTotals {
  TimeBreakdown seconds;  ///< Excludes collectives.
  double busy_seconds = 0;
  std::vector<double> collective_seconds;
  std::optional<TimePoint> last_end;

  void add_span(const TimedSpan& span) {
    const double duration = Seconds(span.end - span.start).count();
    seconds.other += Seconds(span.start - last_end.value_or(span.start)).count();
    last_end = span.end;
    if (span.cost.category == CostCategory::all_reduce) return collective_seconds.push_back(duration);
    seconds[span.cost.category] += duration;
    busy_seconds += duration;
  }
};

/// Splits collective time into transfer and waiting, without a shared clock: the last rank to arrive does not wait, so
/// the minimum duration over ranks is the transfer time. `durations` is [rank_count, collective_count].
TimeBreakdown split_collective_time(const std::vector<std::vector<double>>& durations) {
  TimeBreakdown sum;
  for (std::size_t i = 0; i < durations.front().size(); ++i) {
    double min_duration = durations.front()[i];
    for (const std::vector<double>& rank_durations : durations) {
      min_duration = std::min(min_duration, rank_durations[i]);
    }
    for (const std::vector<double>& rank_durations : durations) {
      sum.all_reduce += min_duration;
      sum.waiting += rank_durations[i] - min_duration;
    }
  }
  return sum;
}

}  // namespace

BenchTimes summarize_rounds(std::vector<double> round_ms) {
  std::vector<double> sorted = round_ms;
  std::ranges::sort(sorted);
  const auto get_decile = [&](std::size_t tenths) { return sorted[sorted.size() * tenths / 10]; };
  return {get_decile(5), sorted.front(), sorted.back(), get_decile(1), get_decile(9), std::move(round_ms)};
}

BenchTimes time_case(const LoadedModel& model, const BenchCase& bench_case, const SamplingParams& sampling,
                     EngineConfig config) {
  RoundRunner runner(model, bench_case, sampling, config);
  const std::vector<TimePoint> end_times = runner.run_rounds(runner.get_warmup_round_count(), kMaxRoundCount);
  const Rank& rank = model.get_rank();
  const MemoryUsage local_memory{
      model.get_spec().get_weight_bytes(rank.shard, rank.backend->get_dtype()),
      model.get_spec().get_page_bytes(rank.shard, rank.backend->get_kv_cache_type()) * runner.get_limits().page_count,
      get_memory_in_use(rank)};
  std::vector<MemoryUsage> memory = model.get_world().gather_values(local_memory);

  std::vector<double> times;
  for (Index i = runner.get_warmup_round_count(); i < std::ssize(end_times); ++i) {
    times.push_back(Milliseconds(end_times[i] - end_times[i - 1]).count());
  }
  if (times.empty()) return {};
  BenchTimes summary = summarize_rounds(std::move(times));
  summary.memory_by_rank = std::move(memory);
  return summary;
}

CaseBreakdown measure_breakdown(const LoadedModel& model, const BenchCase& bench_case, const SamplingParams& sampling,
                                EngineConfig config) {
  config.use_cuda_graphs = false;
  RoundRunner runner(model, bench_case, sampling, config);
  runner.run_rounds(runner.get_warmup_round_count(), 0);

  const auto totals = std::make_shared<SpanTotals>();
  Backend& backend = *model.get_rank().backend;
  std::unique_ptr<Observer> previous_observer = std::exchange(
      backend.get_observer(),
      std::make_unique<OperationTimer>(backend, [totals](const TimedSpan& span) { totals->add_span(span); }));
  const auto round_count = static_cast<double>(runner.run_rounds(0, kMaxRoundCount).size());
  backend.get_observer() = std::move(previous_observer);

  const World& world = model.get_world();
  const Index rank_count = world.get_shard().size;
  CaseBreakdown result{.busy_seconds = world.gather_values(totals->busy_seconds)};
  std::vector<TimeBreakdown> parts = world.gather_values(totals->seconds);
  const std::vector<std::vector<double>> collectives = world.gather_arrays(totals->collective_seconds);
  if (!world.is_root()) return {};
  parts.push_back(split_collective_time(collectives));
  for (const TimeBreakdown& part : parts) {
    result.mean.add_scaled(part, 1 / (round_count * static_cast<double>(rank_count)));
  }
  for (double& busy : result.busy_seconds) busy /= round_count;
  return result;
}

}  // namespace rankwise
