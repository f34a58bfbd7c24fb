#include "perf/sweep/sweep.hpp"

#include <algorithm>
#include <ranges>
#include <tuple>

#include "core/log.hpp"
#include "perf/sweep/bench_run.hpp"
#include "perf/sweep/logit_check.hpp"

namespace rankwise::perf {
namespace {

namespace fs = std::filesystem;

/// One size of one series, and what its runs have produced so far.
struct SweepJob {
  std::size_t series_index = 0;
  SizeResult size;
  std::map<std::string, std::vector<Json>> lines_by_case;
};

/// Returns the minimum thread count among the CPU ranks of a `bench` line. A GPU rank's threads only load weights.
std::optional<int> get_min_cpu_thread_count(const Json& line) {
  std::optional<int> min_count;
  for (const Json& rank : line.at("ranks")) {
    const int thread_count = rank.at("threads");
    if (!rank.contains("gpu")) min_count = std::min(thread_count, min_count.value_or(thread_count));
  }
  return min_count;
}

class SweepRunner {
 public:
  SweepRunner(const SweepConfig& config, const ClusterLauncher& launcher, Journal& journal)
      : config_(config), launcher_(launcher), journal_(journal) {}

  /// Runs the cases of `job` that round `round_index` needs, or takes their results from the journal.
  void run_round(SweepJob& job, int round_index, std::string_view progress) {
    const std::vector<BenchCase> cases = list_pending_cases(job, round_index);
    if (cases.empty()) return;
    const std::string key = get_title(job) + (round_index == 0 ? "" : fmt::format(", round {}", round_index + 1));
    std::optional<Json> entry = journal_.find_entry(key);
    const bool is_retry = round_index >= config_.repeat_count;
    log_info(fmt::format("{} {}{}", is_retry ? "[retry]" : progress, key, entry ? ": done before" : ""));
    if (!entry) {
      const BenchRun bench = run_timing(job, cases);
      if (!bench.failure.empty()) {
        log_warning(fmt::format("{} failed: {}", key, bench.failure));
        if (round_index == 0) std::tie(job.size.command, job.size.failure) = std::tie(bench.command, bench.failure);
        return;
      }
      const std::string logits_failure = round_index == 0 && !is_modeled(job.size.method) ? write_logits(job) : "";
      entry = Json{{"command", bench.command}, {"lines", bench.lines}, {"logits_failure", logits_failure}};
      journal_.add_entry(key, *entry);
    }
    read_journal_entry(job, *entry, key);
  }

  /// Compares the logits of each measured size with those of the first that has any. `jobs` is one series.
  void compare_logits(std::span<SweepJob> jobs) const {
    std::optional<fs::path> baseline_path;
    for (SweepJob& job : jobs) {
      SizeResult& size = job.size;
      if (is_modeled(size.method) || !size.failure.empty()) continue;
      try {
        require(size.logits_failure.empty(), "{}", size.logits_failure);
        const fs::path path = get_logits_path(job);
        size.max_logit_difference = compute_max_logit_difference(baseline_path.value_or(path), path);
        baseline_path = baseline_path.value_or(path);
      } catch (const Error& error) {
        size.logits_failure = error.what();
        log_warning(
            fmt::format("the logits of {} were not compared: {}", get_title(job), make_printable(error.what())));
      }
    }
  }

 private:
  std::string get_title(const SweepJob& job) const {
    const std::string& label = config_.series[job.series_index].label;
    return fmt::format("{}size {}{}", is_modeled(job.size.method) ? "projected " : "", job.size.tp_size,
                       label.empty() ? "" : " with " + make_printable(label));
  }

  fs::path get_logits_path(const SweepJob& job) const {
    const std::string series = job.series_index == 0 ? "" : fmt::format("-series-{}", job.series_index);
    return journal_.get_directory() / fmt::format("logits-{}{}.npy", job.size.tp_size, series);
  }

  std::vector<BenchCase> list_pending_cases(const SweepJob& job, int round_index) const {
    if (round_index == 0) return config_.cases;
    std::vector<BenchCase> cases;
    for (const auto& [bench_case, point] : std::views::zip(config_.cases, job.size.points)) {
      const bool is_pending = round_index < config_.repeat_count || point.repeats.warning != TimingWarning::none;
      if (point.has_run() && is_pending) cases.push_back(bench_case);
    }
    return cases;
  }

  /// A rank is the unit of hardware, so every run gets the threads per rank of the first, unless --threads is given.
  CommandLine get_arguments(const SweepJob& job) const {
    CommandLine arguments = config_.series[job.series_index].arguments;
    const std::optional<Json> thread_count = journal_.find_entry("threads");
    if (thread_count && !has_flag(arguments, "--threads")) arguments.push_back("--threads=" + thread_count->dump());
    return arguments;
  }

  BenchRun run_timing(const SweepJob& job, std::span<const BenchCase> cases) {
    const bool is_projected = is_modeled(job.size.method);
    CommandLine arguments = CommandLine{"--breakdown"} + get_arguments(job);
    if (is_projected) {
      // The hardware profile supplies the all-reduce times, so the direct all-reduce must not also run in loopback.
      arguments = remove_flags(std::move(arguments), {"--all-reduce"}) +
                  CommandLine{fmt::format("--shard-of={}", job.size.tp_size), "--all-reduce=nccl"};
    }
    BenchRun bench = run_bench(launcher_, is_projected ? 1 : job.size.tp_size, arguments, cases);
    if (bench.failure.empty() && !has_flag(arguments, "--threads")) {
      if (const auto count = get_min_cpu_thread_count(bench.lines.front())) journal_.add_entry("threads", *count);
    }
    return bench;
  }

  /// Returns the failure, if there is one.
  std::string write_logits(const SweepJob& job) const {
    const CommandLine arguments = CommandLine{"logits", "--force", "-o", get_logits_path(job)} + get_arguments(job) +
                                  make_logit_probe_arguments(config_.vocab_size, config_.cases.back().lengths.back());
    return launcher_.run_ranks(job.size.tp_size, arguments).failure;
  }

  void read_journal_entry(SweepJob& job, const Json& entry, std::string_view title) const {
    SizeResult& size = job.size;
    const Json& lines = entry.at("lines");
    const bool is_first_round = size.points.empty();
    if (is_first_round) {
      size.command = entry.at("command");
      size.logits_failure = entry.at("logits_failure");
      for (const char* key : kEnvironmentKeys) size.environment[key] = lines.front().at(key);
    }
    for (std::size_t index = 0; Json line : lines) {
      // In a journal from an earlier release, which has only the first round, failures lack a name.
      if (is_first_round) line["case"] = config_.cases.at(index++).name;
      const std::string case_name = line.at("case");
      const std::string failure = line.value("failure", "");
      if (!failure.empty()) log_warning(fmt::format("{} failed {}: {}", title, case_name, failure));
      if (failure.empty() || is_first_round) job.lines_by_case[case_name].push_back(std::move(line));
    }
    size.points.clear();
    for (const BenchCase& bench_case : config_.cases) {
      size.points.push_back(combine_bench_lines(job.lines_by_case.at(bench_case.name), config_.repeat_count));
    }
  }

  const SweepConfig& config_;
  const ClusterLauncher& launcher_;
  Journal& journal_;
};

/// Returns the jobs in the order in which a round runs them. The largest size is first, because it has the fewest
/// cores per rank, and so determines the thread count.
std::vector<SweepJob> list_jobs(const SweepConfig& config) {
  std::vector<SweepJob> jobs;
  const auto add_jobs = [&](int tp_size, MeasurementKind method) {
    for (std::size_t index = 0; index < config.series.size(); ++index) jobs.push_back({index, {tp_size, method}});
  };
  for (const int tp_size : std::views::reverse(config.measured_sizes)) add_jobs(tp_size, MeasurementKind::measured);
  for (const int tp_size : config.projected_sizes) add_jobs(tp_size, MeasurementKind::projected);
  return jobs;
}

}  // namespace

std::vector<BenchCase> make_case_grid(const std::vector<int>& batch_sizes, const std::vector<int>& context_lengths) {
  std::vector<BenchCase> cases;
  for (const int context_length : context_lengths) {
    for (const int batch_size : batch_sizes) {
      cases.emplace_back(fmt::format("decode:{}:{}", batch_size, context_length));
    }
    cases.emplace_back(fmt::format("prefill:1:{}", context_length));
  }
  return cases;
}

std::vector<std::vector<SizeResult>> run_sweep(const SweepConfig& config, const ClusterLauncher& launcher,
                                               Journal& journal) {
  SweepRunner runner(config, launcher, journal);
  std::vector<SweepJob> jobs = list_jobs(config);
  for (int round_index = 0, run_count = 0; round_index < get_max_run_count(config.repeat_count); ++round_index) {
    for (SweepJob& job : jobs) {
      runner.run_round(job, round_index, fmt::format("[{}/{}]", ++run_count, config.repeat_count * std::ssize(jobs)));
    }
  }
  std::ranges::sort(
      jobs, {}, [](const SweepJob& job) { return std::tuple(job.series_index, job.size.tp_size, job.size.method); });
  std::vector<std::vector<SizeResult>> sizes_by_series;
  for (const auto series_jobs : jobs | std::views::chunk(jobs.size() / config.series.size())) {
    runner.compare_logits(series_jobs);
    sizes_by_series.emplace_back(std::from_range, series_jobs | std::views::transform(&SweepJob::size));
  }
  return sizes_by_series;
}

}  // namespace rankwise::perf
