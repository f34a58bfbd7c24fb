#include "perf/measure/bench.hpp"

#include <ranges>

#include "cli/experiment_flags.hpp"
#include "cli/model_files.hpp"
#include "cli/output.hpp"
#include "perf/measure/cpu_wait_timer.hpp"
#include "perf/measure/run_environment.hpp"
#include "perf/model/dry_run.hpp"
#include "perf/model/observed_communicator.hpp"
#include "perf/report/table.hpp"

namespace rankwise {
namespace {

struct BenchFlags {
  std::vector<std::string> cases;
  std::optional<int> shard_of;
  bool measures_breakdown = false;
  bool measures_roofline = true;
  int repeat_count = 1;
};

Json serialize_bench_rank(const Placement& placement, const MemoryUsage& memory) {
  return {{"host", placement.host},
          {"device", placement.device},
          {"cpu_model", placement.cpu_model},
          placement.gpu.empty() ? Json{"cores", placement.cores} : Json{"gpu", placement.gpu},
          {"threads", placement.threads},
          {"shares_device", placement.shares_device},
          {"weight_bytes", memory.weight_bytes},
          {"kv_bytes", memory.kv_bytes},
          {"peak_memory_bytes", memory.peak_bytes}};
}

/// Timing every operation slows a round, so the breakdown is rescaled to sum to the time of the line.
void add_breakdown(Json& line, const CaseBreakdown& breakdown) {
  const double scale = line["ms"].get<double>() / breakdown.mean.get_total();
  line["breakdown_ms"] = serialize_breakdown(breakdown.mean, scale);
  line["instrumented_ms"] = 1e3 * breakdown.mean.get_total();
  for (std::size_t rank = 0; const double seconds : breakdown.busy_seconds) {
    line["ranks"][rank++]["busy_ms"] = scale * seconds;
  }
}

/// Times cases on a loaded model, and formats their results.
class BenchRunner {
 public:
  /// Collective.
  BenchRunner(const LoadedModel& model, const Arguments& arguments, const BenchFlags& flags)
      : model_(model),
        world_(model.get_world()),
        rank_(model.get_rank()),
        arguments_(arguments),
        flags_(flags),
        environment_(gather_run_environment(world_, rank_)) {
    if (!flags.measures_roofline) return;
    world_.run_collectively([&] { hardware_ = rank_.backend->measure_limits(rank_.ranks_per_device); });
  }

  std::string format_heading() const {
    std::string text = fmt::format(
        "{}, {}, {}\n", rank_.backend->get_description(), get_dtype_name(rank_.backend->get_dtype()),
        is_simulated_shard()
            ? fmt::format("rank {} of {} alone: communication is left out", rank_.shard.rank, rank_.shard.size)
            : fmt::format("{} rank(s)", rank_.shard.size));
    if (hardware_) {
      text += fmt::format("A rank reads {:.1f} GB/s and multiplies at {:.2f} TFLOP/s.\n",
                          hardware_->bytes_per_second / 1e9, hardware_->flops_per_second / 1e12);
    }
    return text + "\n" + perf::Table{list_columns()}.format_text_lines().front();
  }

  /// Runs `cases` in interleaved rounds, and returns their formatted results on the root. With --repeat, a case that
  /// has a warning gets further rounds. Collective.
  std::string run_interleaved(std::span<const BenchCase> cases) const {
    const int repeat_count = flags_.repeat_count;
    std::vector<std::vector<Json>> lines_by_case(cases.size());
    for (int round_index = 0; round_index < get_max_run_count(repeat_count); ++round_index) {
      for (auto&& [bench_case, lines] : std::views::zip(cases, lines_by_case)) {
        const bool is_pending =
            round_index < repeat_count || (world_.is_root() && summarize_lines(lines).warning != TimingWarning::none);
        if (world_.all_reduce_max(is_pending ? 1 : 0) > 0) lines.push_back(run_once(bench_case));
      }
    }
    if (!world_.is_root()) return {};
    std::string text;
    for (const auto& [bench_case, lines] : std::views::zip(cases, lines_by_case)) {
      text += arguments_.json ? serialize_result(lines) : format_row(bench_case, summarize_lines(lines));
    }
    return text;
  }

 private:
  bool is_simulated_shard() const { return rank_.shard.size > world_.get_shard().size; }

  Repeats summarize_lines(std::span<const Json> lines) const {
    return perf::combine_bench_lines(lines, flags_.repeat_count).repeats;
  }

  /// Returns the JSON line of one run on the root. Collective.
  Json run_once(const BenchCase& bench_case) const {
    const EngineConfig config{.kv_memory = arguments_.kv_memory, .use_cuda_graphs = arguments_.use_cuda_graphs};
    const SamplingParams sampling = arguments_.get_sampling_params();
    const CpuWaitTimer wait_timer;
    const BenchTimes times = time_case(model_, bench_case, sampling, config);
    std::optional<CaseBreakdown> breakdown;
    if (flags_.measures_breakdown) breakdown = measure_breakdown(model_, bench_case, sampling, config);
    const std::vector<double> wait_fractions = world_.gather_values(wait_timer.get_wait_fraction().value_or(-1));
    const std::optional<double> roofline_ms = compute_roofline_ms(bench_case);
    if (!world_.is_root()) return {};

    Json line = serialize_times(bench_case, times);
    // A GPU rank's host thread runs ahead of the device, so its waits do not show in the times.
    const double wait_fraction = std::ranges::max(wait_fractions);
    if (wait_fraction >= 0 && !rank_.backend->is_gpu()) line["cpu_wait_fraction"] = wait_fraction;
    if (hardware_ && roofline_ms) {
      line.update({{"limit_ms", *roofline_ms},
                   {"share_of_limit", *roofline_ms / times.median_ms},
                   {"bytes_per_second", hardware_->bytes_per_second},
                   {"flops_per_second", hardware_->flops_per_second}});
      if (hardware_->int8_flops_per_second > 0) {
        line.update({{"int8_flops_per_second", hardware_->int8_flops_per_second},
                     {"four_bit_flops_per_second", hardware_->four_bit_flops_per_second}});
      }
    }
    if (breakdown) add_breakdown(line, *breakdown);
    return line;
  }

  /// Returns the maximum roofline time over the ranks. Collective.
  std::optional<double> compute_roofline_ms(const BenchCase& bench_case) const {
    if (!hardware_) return std::nullopt;
    const Cost cost = compute_min_cost(bench_case, model_.get_spec(), rank_.shard, get_run_mode(rank_));
    return 1e3 * world_.all_reduce_max_duration(Seconds(compute_roofline_seconds(cost, *hardware_))).count();
  }

  Json serialize_times(const BenchCase& bench_case, const BenchTimes& times) const {
    const auto to_nullable = [](const std::string& text) { return text.empty() ? Json() : Json(text); };
    Json line{{"case", bench_case.name},
              {"ms", times.median_ms},
              {"fastest_ms", times.min_ms},
              {"slowest_ms", times.max_ms},
              {"p10_ms", times.p10_ms},
              {"p90_ms", times.p90_ms},
              {"rounds", times.samples_ms.size()},
              {"tokens_per_second", bench_case.get_tokens_per_second(times.median_ms)},
              {"device", rank_.backend->get_description()},
              {"dtype", get_dtype_name(rank_.backend->get_dtype())},
              {"tp_size", rank_.shard.size},
              {"communication_left_out", is_simulated_shard()},
              {"transport", environment_.transport},
              {"versions",
               {{"rankwise", environment_.rankwise_version},
                {"mpi", environment_.mpi_version},
                {"nccl", to_nullable(environment_.nccl_version)},
                {"cuda", to_nullable(environment_.cuda_version)}}},
              {"date", get_current_date()},
              {"samples_ms", times.samples_ms}};
    for (const auto& [placement, memory] : std::views::zip(environment_.ranks, times.memory_by_rank)) {
      line["ranks"].push_back(serialize_bench_rank(placement, memory));
    }
    return line;
  }

  /// Returns the line of the median run, with the statistics of all runs.
  std::string serialize_result(std::span<const Json> lines) const {
    const Repeats repeats = summarize_lines(lines);
    Json line = lines[repeats.find_median_run()];
    if (repeats.warning != TimingWarning::none) line["warning"] = to_string(repeats.warning);
    if (flags_.repeat_count > 1) {
      line["ms_interval"] = serialize_interval(repeats.estimate_ms());
      for (const TimedRun& run : repeats.runs) line["repeats"].push_back(serialize_timed_run(run));
    }
    return serialize_json(line) + "\n";
  }

  std::vector<perf::Table::Column> list_columns() const {
    using perf::make_number_column;
    std::vector columns{perf::make_text_column("case", 22), make_number_column("ms", 10),
                        make_number_column("tokens/s", 10)};
    if (flags_.repeat_count > 1) columns.push_back(make_number_column("95% interval, ms", 16));
    if (hardware_) {
      columns.append_range(std::array{make_number_column("limit ms", 10), make_number_column("of limit", 8)});
    }
    if (flags_.measures_breakdown) columns.append_range(perf::list_breakdown_columns());
    return columns;
  }

  std::string format_row(const BenchCase& bench_case, const Repeats& repeats) const {
    const TimedRun& run = repeats.runs[repeats.find_median_run()];
    perf::Table::Row row{{bench_case.name, fmt::format("{:.3f}", run.ms),
                          fmt::format("{:.1f}", bench_case.get_tokens_per_second(run.ms))}};
    if (flags_.repeat_count > 1) row.cells.push_back(perf::format_interval(repeats.estimate_ms()));
    if (run.roofline_ms) {
      row.cells.push_back(fmt::format("{:.3f}", *run.roofline_ms));
      row.cells.push_back(fmt::format("{:.0f}%", 100 * *run.roofline_ms / run.ms));
    }
    if (run.breakdown_ms) row.cells.append_range(perf::format_breakdown_cells(*run.breakdown_ms));
    if (repeats.warning != TimingWarning::none) {
      row.note = fmt::format("unreliable: {}", describe_warning(repeats.warning));
    }
    return perf::Table{list_columns(), {row}}.format_text_lines().back();
  }

  const LoadedModel& model_;
  const World& world_;
  const Rank& rank_;
  const Arguments& arguments_;
  const BenchFlags& flags_;
  RunEnvironment environment_;
  std::optional<HardwareLimits> hardware_;
};

void run_bench(const World& world, const Arguments& arguments, const BenchFlags& flags) {
  Output output(world, arguments);
  const ModelFiles files(world, arguments, RequiredFiles::config);
  std::vector<BenchCase> cases;
  world.run_collectively([&] {
    require(!flags.shard_of || world.get_shard().size == 1, "--shard-of runs one rank alone; start only one");
    cases = files.parse_bench_cases(flags.cases);
  });

  LoadOptions options = arguments.load;
  if (flags.shard_of) options.rank.simulated_shard = files.get_spec().find_largest_shard(*flags.shard_of);
  // With --trace, the callback is set already, and it observes the collectives too.
  if (flags.measures_breakdown && !options.rank.on_created) options.rank.on_created = observe_collectives;
  const LoadedModel model = files.load_model(options);
  const BenchRunner runner(model, arguments, flags);
  world.run_on_root([&] { output.write(arguments.json ? "" : runner.format_heading()); });
  // Without repeats, each result is printed as soon as it is known, so that a later failure does not lose it.
  for (const auto group : cases | std::views::chunk(flags.repeat_count == 1 ? 1 : cases.size())) {
    const std::string results = runner.run_interleaved(group);
    world.run_on_root([&] { output.write(results); });
  }
  output.commit();
}

}  // namespace

void register_bench_command(CommandRegistry& registry) {
  auto [command, flags] = registry.add_command("bench", "Time engine steps against the hardware's limit",
                                               ExecutionMode::on_ranks, run_bench);
  command.add_option("CASE", flags.cases, "decode:BATCH:CONTEXT, verify:BATCH:CONTEXT:TOKENS or prefill:BATCH:TOKENS")
      ->required();
  command.add_flag("--random-weights", registry.get_arguments().load.random_weights, "Read only config.json");
  command.add_option("--shard-of", flags.shard_of, "Run the largest rank of this many alone, without communication")
      ->check(CLI::Range(1, kMaxRanks))
      ->excludes("--tensor-split");
  command.add_flag("--breakdown", flags.measures_breakdown, "Also measure the time by category, in separate rounds");
  add_repeat_flag(command, flags.repeat_count, "The number of interleaved runs of each case");
  command.add_flag("!--no-limit", flags.measures_roofline, "Do not measure the hardware's limit, which takes a second");
  registry.add_sampling_flags(command);
}

}  // namespace rankwise
