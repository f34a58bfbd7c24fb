#include "cli/experiment_flags.hpp"

#include <fmt/ranges.h>

#include <sstream>

#include "cli/output.hpp"
#include "core/log.hpp"
#include "core/parsing.hpp"
#include "core/signals.hpp"
#include "perf/report/result_tables.hpp"
#include "perf/report/results_file.hpp"

namespace rankwise {
namespace {

/// Returns the option as one command-line argument, or nullopt if it was not given or was disabled (--exact=false).
std::optional<std::string> format_option_argument(const CLI::Option& option) {
  if (option.empty()) return std::nullopt;
  const std::string& name = option.get_lnames().front();
  if (option.get_expected_max() > 0) return fmt::format("--{}={}", name, fmt::join(option.results(), ","));
  const bool default_flag_value = option.get_flag_value(name, "") == "true";
  return option.as<bool>() == default_flag_value ? std::optional("--" + name) : std::nullopt;
}

}  // namespace

void ExperimentFlags::add_flags(CommandRegistry& registry, CLI::App& command) {
  command.add_option("--hostfile", hostfile_, "Start the ranks on its hosts, through mpirun")->type_name("FILE");
  const auto existing_option_count = std::ssize(command.get_options());
  registry.add_runtime_flags(command);
  const std::vector<CLI::Option*> options = command.get_options();
  command.parse_complete_callback(
      [this, runtime = std::vector(options.begin() + existing_option_count, options.end())] {
        for (const CLI::Option* option : runtime) {
          if (const std::optional<std::string> argument = format_option_argument(*option)) {
            runtime_flags_.push_back(*argument);
          }
        }
      });
}

void ExperimentFlags::require_no_launcher(const World& world) {
  world.run_collectively([] {
    require(
        !World::is_under_launcher(),
        "this command starts its own ranks; run it without mpirun or srun, and give it --tp and perhaps --hostfile");
  });
}

perf::ClusterLauncher ExperimentFlags::make_launcher(const Arguments& arguments) const {
  defer_termination_signals();
  return {hostfile_, arguments.verbose};
}

perf::CommandLine ExperimentFlags::get_forwarded_flags(const std::set<std::string>& excluded) const {
  return perf::remove_flags(runtime_flags_, excluded);
}

void add_repeat_flag(CLI::App& command, int& repeat_count, const std::string& help) {
  constexpr int kMaxRepeatCount = 100;
  command.add_option("--repeat", repeat_count, fmt::format("{}; by default {}", help, repeat_count))
      ->check(CLI::Range(1, kMaxRepeatCount));
}

std::string get_process_command_line() {
  perf::CommandLine command_line;
  std::istringstream stream(read_file("/proc/self/cmdline"));
  for (std::string argument; std::getline(stream, argument, '\0');) command_line.push_back(argument);
  return perf::quote_shell_command(command_line);
}

void print_sweep_results(std::span<const perf::SweepSeries> all_series, const Arguments& arguments) {
  print_and_flush(arguments.json ? perf::serialize_results(all_series) : perf::format_results(all_series));
  log_info(fmt::format("The report is {}", (arguments.output.value() / "report.html").string()));
}

perf::CommandLine make_model_arguments(const Arguments& arguments) {
  if (std::filesystem::is_directory(arguments.model)) return {std::filesystem::canonical(arguments.model)};
  if (arguments.revision) return {arguments.model, "--revision=" + *arguments.revision};
  return {arguments.model};
}

std::vector<int> parse_counts(std::string_view flag, std::string_view list, Index max_value, std::size_t max_count) {
  const auto parse_count = [&](std::string_view argument) {
    const int value = parse_number<int>(argument).value_or(0);
    require(value >= 1 && value <= max_value,
            "{} has '{:.40}', which is not a number from 1 to {}; write a list such as 1,2,4 or a range such as 2..16",
            flag, argument, max_value);
    return value;
  };
  std::set<int> counts;
  for (std::size_t start = 0; start <= list.size();) {
    const std::string_view item = list.substr(start, list.find(',', start) - start);
    start += item.size() + 1;
    const std::size_t dots = item.find("..");
    const int first = parse_count(item.substr(0, dots));
    const int last = dots == std::string_view::npos ? first : parse_count(item.substr(dots + 2));
    require(first <= last, "{} has the range {}; put the smaller end first", flag, item);
    for (Index count = first; count <= last; ++count) {
      counts.insert(static_cast<int>(count));
      require(counts.size() <= max_count, "{} has over {} values; split the sweep", flag, max_count);
    }
  }
  return {counts.begin(), counts.end()};
}

}  // namespace rankwise
