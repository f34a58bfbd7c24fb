#include <ranges>

#include "cli/experiment_flags.hpp"
#include "cli/model_files.hpp"
#include "core/output_directory.hpp"
#include "perf/measure/run_environment.hpp"
#include "perf/report/html_report.hpp"
#include "perf/sweep/projection.hpp"
#include "perf/sweep/sweep.hpp"

namespace rankwise {
namespace {

namespace fs = std::filesystem;
using perf::CommandLine;
using perf::operator+;

constexpr std::size_t kMaxSweepSizeCount = 128;
constexpr std::size_t kMaxGridValueCount = 6;
constexpr Index kSweepContext = 512;

struct ScaleFlags {
  ExperimentFlags experiment;
  std::string sizes;
  std::string batch_sizes = "1,16";
  std::optional<std::string> contexts;
  std::optional<std::string> projected;  ///< Empty for a --project without sizes.
  std::optional<std::string> hardware;
  std::optional<std::string> varied_flag;
  int repeat_count = 3;
};

/// A parser of the runtime flags alone.
struct RuntimeFlagParser {
  RuntimeFlagParser() {
    app.set_help_flag();
    CommandRegistry(app, invocation).add_runtime_flags(app);
  }

  Invocation invocation;
  CLI::App app;
};

/// Returns a label and a flag for each value of --vary NAME=VALUE,VALUE. A flag that takes no value varies over off
/// and on, and the value "default" leaves the flag out.
std::vector<perf::SeriesConfig> parse_varied_flag(const std::string& text, const CommandLine& fixed_flags) {
  std::string name = perf::get_flag_name(text);
  const std::string list = text.substr(std::min(text.size(), name.size() + 1));
  name.erase(0, name.find_first_not_of('-'));
  const RuntimeFlagParser parser;
  const CLI::Option* option = parser.app.get_option_no_throw("--" + name);
  require(option != nullptr,
          "--vary names '{:.40}', which is not a runtime flag; write, for example, --vary exact or "
          "--vary dtype=f32,bf16",
          name);
  require(!perf::has_flag(fixed_flags, "--" + name), "--{} is both given and varied; remove one of the two", name);
  if (option->get_expected_max() == 0) {
    require(list.empty(), "--{0} takes no value; write --vary {0}", name);
    return {{name + "=off"}, {name + "=on", {"--" + name}}};
  }
  std::vector<perf::SeriesConfig> series;
  for (const auto value : std::views::split(list, ',')) {
    const std::string label = fmt::format("{}={}", name, std::string_view(value));
    require(!std::ranges::contains(series, label, &perf::SeriesConfig::label), "--vary repeats {}", label);
    series.push_back({label, std::string_view(value) == "default" ? CommandLine{} : CommandLine{"--" + label}});
  }
  require(series.size() >= 2 && series.size() <= perf::kMaxSeriesCount,
          "--vary needs 2 to {} values, got {}; write --vary {}=VALUE,VALUE", perf::kMaxSeriesCount, series.size(),
          name);
  return series;
}

/// Returns the arguments that a command would have with the runtime flags `runtime_flags`.
Arguments parse_series_arguments(const Arguments& scale_arguments, CommandLine runtime_flags) {
  RuntimeFlagParser parser;
  try {
    std::ranges::reverse(runtime_flags);  // CLI11 consumes a vector from its end.
    parser.app.parse(runtime_flags);
  } catch (const CLI::ParseError& error) {
    fail("--vary has an invalid value: {}", error.what());
  }
  Arguments& arguments = parser.invocation.arguments;
  arguments.model = scale_arguments.model;
  arguments.revision = scale_arguments.revision;
  return arguments;
}

/// What describes one series, besides its measurements.
struct SeriesModel {
  ModelSpec spec;
  RunMode mode;
  std::optional<HardwareProfile> profile;
};

SeriesModel load_series_model(const World& world, const Arguments& arguments, const ScaleFlags& flags,
                              std::span<const int> projected_sizes) {
  SeriesModel model{ModelFiles(world, arguments, RequiredFiles::config).get_spec(),
                    {.exact = arguments.load.rank.exact}};
  if (!flags.hardware) return model;
  HardwareProfile& profile = model.profile.emplace(load_profile(*flags.hardware));
  profile.select_all_reduce(arguments.load.rank.all_reduce, projected_sizes.empty() ? 1 : projected_sizes.back());
  // Throws now, and not after the sweep, if the profile lacks a curve.
  for (const int tp_size : projected_sizes) profile.predict_all_reduce_seconds(kMaxCount, tp_size);
  return model;
}

/// The series are left to the caller.
perf::SweepConfig make_sweep_config(const ModelFiles& files, const ScaleFlags& flags) {
  perf::SweepConfig sweep{.measured_sizes = parse_counts("--tp", flags.sizes, kMaxRanks, kMaxSweepSizeCount),
                          .repeat_count = flags.repeat_count,
                          .vocab_size = files.get_spec().vocab_size};
  if (flags.projected && flags.projected->empty()) {
    sweep.projected_sizes = std::exchange(sweep.measured_sizes, {});
    if (sweep.projected_sizes.front() == 1) sweep.measured_sizes = {1};
    std::erase(sweep.projected_sizes, 1);
  } else if (flags.projected) {
    sweep.projected_sizes = parse_counts("--project", *flags.projected, kMaxRanks, kMaxSweepSizeCount);
  }
  const std::string contexts =
      flags.contexts.value_or(fmt::to_string(std::min(kSweepContext, files.get_context_length())));
  sweep.cases =
      perf::make_case_grid(parse_counts("--batch", flags.batch_sizes, kMaxBatchSize, kMaxGridValueCount),
                           parse_counts("--context", contexts, files.get_context_length(), kMaxGridValueCount));
  return sweep;
}

/// Returns every setting that affects the measurements. A sweep resumes only if they are unchanged.
Json make_journal_settings(const perf::SweepConfig& sweep, const ModelFiles& files,
                           const perf::ClusterLauncher& launcher, const Arguments& arguments, const ScaleFlags& flags) {
  CommandLine runtime_flags = flags.experiment.get_forwarded_flags({"--verbose", "--timeout"});
  if (flags.varied_flag) runtime_flags.push_back("--vary=" + *flags.varied_flag);
  return {{"version of rankwise", RANKWISE_VERSION},
          {"model", fs::canonical(files.get_directory()).string()},
          {"config.json", read_file(files.get_directory() / "config.json")},
          {"use of random weights", arguments.load.random_weights},
          {"flags", runtime_flags},
          {"sizes", sweep.measured_sizes},
          {"projected sizes", sweep.projected_sizes},
          {"cases", sweep.cases | std::views::transform(&BenchCase::name) | std::ranges::to<std::vector>()},
          {"launcher", launcher.get_kind()},
          {"hostfile", launcher.get_hostfile_text()}};
}

std::vector<perf::SweepSeries> measure_series(const perf::SweepConfig& sweep, std::span<const SeriesModel> models,
                                              const Arguments& arguments, const perf::ClusterLauncher& launcher,
                                              perf::Journal& journal) {
  std::vector<std::vector<perf::SizeResult>> sizes_by_series;
  try {
    sizes_by_series = run_sweep(sweep, launcher, journal);
  } catch (const perf::InterruptedError&) {
    fail("interrupted; the same command resumes after the runs that are done");
  }
  std::vector<perf::SweepSeries> all_series;
  for (auto&& [config, model, sizes] : std::views::zip(sweep.series, models, sizes_by_series)) {
    perf::SweepSeries series{.label = config.label,
                             .model = arguments.model,
                             .date = get_current_date(),
                             .command = get_process_command_line(),
                             .launcher = std::string(launcher.get_kind()),
                             .hostfile_text = launcher.get_hostfile_text(),
                             .random_weights = arguments.load.random_weights,
                             .cases = sweep.cases,
                             .sizes = std::move(sizes)};
    series.is_gpu = series.has_gpu_rank();
    series.describe_sharding(model.spec);
    if (model.profile) add_modeled_all_reduces(series, model.spec, *model.profile, model.mode);
    series.compute_speedups();
    all_series.push_back(std::move(series));
  }
  const auto has_run = [&](const perf::SweepSeries& series) {
    return series.find_baseline(sweep.cases.front().name) != nullptr;
  };
  require(std::ranges::any_of(all_series, has_run), "no size ran: {}", all_series.front().sizes.front().failure);
  return all_series;
}

void run_scale(const World& world, const Arguments& arguments, const ScaleFlags& flags) {
  ExperimentFlags::require_no_launcher(world);
  const ModelFiles files(world, arguments, RequiredFiles::config);
  perf::SweepConfig sweep = make_sweep_config(files, flags);
  const CommandLine fixed_flags = flags.experiment.get_forwarded_flags();
  sweep.series =
      flags.varied_flag ? parse_varied_flag(*flags.varied_flag, fixed_flags) : std::vector<perf::SeriesConfig>(1);
  std::vector<SeriesModel> models;
  for (perf::SeriesConfig& series : sweep.series) {
    const CommandLine runtime_flags = fixed_flags + series.arguments;
    models.push_back(
        load_series_model(world, parse_series_arguments(arguments, runtime_flags), flags, sweep.projected_sizes));
    series.arguments = make_model_arguments(arguments) + runtime_flags;
    if (arguments.load.random_weights) series.arguments.emplace_back("--random-weights");
  }
  if (!arguments.load.random_weights) find_model(world, arguments, RequiredFiles::weights);

  const perf::ClusterLauncher launcher = flags.experiment.make_launcher(arguments);
  OutputDirectory output(*arguments.output, arguments.force, files.get_directory());
  perf::Journal journal(fs::path(output.get_staging_path()).replace_extension(".partial"),
                        make_journal_settings(sweep, files, launcher, arguments, flags));
  const std::vector<perf::SweepSeries> all_series = measure_series(sweep, models, arguments, launcher, journal);
  write_report(all_series, output.get_staging_path());
  output.commit();
  journal.discard();
  print_sweep_results(all_series, arguments);
}

}  // namespace

void register_scale_command(CommandRegistry& registry) {
  auto [command, flags] = registry.add_command("scale", "Sweep tensor-parallel sizes, and write a report",
                                               ExecutionMode::single_process, run_scale);
  CommandRegistry::require_output_directory(command);
  command.add_option("--tp", flags.sizes, "The sizes, such as 1,2,4 or 2..16")->type_name("LIST")->required();
  command.add_option("--batch", flags.batch_sizes, "The batch sizes of the decode steps; by default 1,16")
      ->type_name("LIST");
  command.add_option("--context", flags.contexts, "The context and prompt lengths; by default 512")->type_name("LIST");
  command.add_flag("--random-weights", registry.get_arguments().load.random_weights, "Read only config.json");
  add_repeat_flag(command, flags.repeat_count, "The number of interleaved rounds over all sizes");
  command.add_option("--vary", flags.varied_flag, "Also vary a runtime flag, such as exact or all-reduce=nccl,direct")
      ->type_name("FLAG[=VALUES]");
  const auto project = [&to = flags.projected](const std::string& sizes) { to = sizes; };
  CLI::Option* projection =
      command.add_option_function<std::string>("--project", project, "Project these sizes, or else those of --tp")
          ->type_name("[LIST]")
          ->expected(0, 1);
  command
      .add_option("--hardware", flags.hardware, "The preset or profile that has the all-reduce times to project with")
      ->type_name("NAME|FILE")
      ->needs(projection);
  projection->needs("--hardware");
  flags.experiment.add_flags(registry, command);
}

}  // namespace rankwise
