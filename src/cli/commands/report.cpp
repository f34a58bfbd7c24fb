#include "cli/experiment_flags.hpp"
#include "core/output_directory.hpp"
#include "perf/report/html_report.hpp"
#include "perf/report/results_file.hpp"

namespace rankwise {
namespace {

struct ReportFlags {
  std::vector<std::filesystem::path> directories;
  std::vector<std::string> labels;
};

/// With several directories, each series is labeled by its directory, and by its own label if it has one.
std::vector<perf::SweepSeries> load_labeled_series(const ReportFlags& flags) {
  require(flags.labels.empty() || flags.labels.size() == flags.directories.size(),
          "--label is given {} time(s) for {} directories; give it once for each, or not at all", flags.labels.size(),
          flags.directories.size());
  std::vector<perf::SweepSeries> all_series;
  for (std::size_t index = 0; index < flags.directories.size(); ++index) {
    const std::filesystem::path& directory = flags.directories[index];
    const std::string label = flags.labels.empty() ? directory.string() : flags.labels[index];
    for (perf::SweepSeries& series : perf::load_results(directory / "results.json")) {
      if (flags.directories.size() > 1 || !flags.labels.empty()) {
        series.label = series.label.empty() ? label : fmt::format("{}, {}", label, series.label);
      }
      all_series.push_back(std::move(series));
    }
  }
  require(all_series.size() <= perf::kMaxSeriesCount, "the directories hold {} series, and a report shows at most {}",
          all_series.size(), perf::kMaxSeriesCount);
  return all_series;
}

void run_report(const World& world, const Arguments& arguments, const ReportFlags& flags) {
  world.run_on_root([&] {
    const std::vector<perf::SweepSeries> all_series = load_labeled_series(flags);
    for (const std::filesystem::path& directory : flags.directories) {
      require(!is_same_path(directory, *arguments.output), "-o names the input {}; choose another output directory",
              directory.string());
    }
    OutputDirectory output(*arguments.output, arguments.force, flags.directories.front());
    perf::write_report(all_series, output.get_staging_path());
    output.commit();
    print_sweep_results(all_series, arguments);
  });
}

}  // namespace

void register_report_command(CommandRegistry& registry) {
  auto [command, flags] = registry.add_command("report", "Overlay the results of scale and plan in one report",
                                               ExecutionMode::single_process, run_report);
  for (const char* model_option : {"MODEL", "--revision"}) command.remove_option(command.get_option(model_option));
  CommandRegistry::require_output_directory(command);
  command.add_option("DIR", flags.directories, "Directories that scale or plan --report wrote")->required();
  command.add_option("--label", flags.labels, "The name of each directory's series, in order; may be repeated")
      ->allow_extra_args(false);
}

}  // namespace rankwise
