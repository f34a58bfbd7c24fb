#include "perf/sweep/bench_run.hpp"

#include <sstream>

namespace rankwise::perf {

std::vector<Json> parse_json_lines(const std::string& output) {
  std::vector<Json> objects;
  std::istringstream stream(output);
  for (std::string line; std::getline(stream, line);) {
    if (Json json = Json::parse(line, nullptr, false); json.is_object()) objects.push_back(std::move(json));
  }
  return objects;
}

BenchRun run_bench(const ClusterLauncher& launcher, int rank_count, const CommandLine& arguments,
                   std::span<const BenchCase> cases) {
  BenchRun run;
  while (run.lines.size() < cases.size()) {
    CommandLine bench_arguments = CommandLine{"bench", "--json"} + arguments;
    for (const BenchCase& bench_case : cases.subspan(run.lines.size())) bench_arguments.push_back(bench_case.name);
    const CommandResult result = launcher.run_ranks(rank_count, bench_arguments);
    if (run.command.empty()) run.command = result.command;
    for (Json& line : parse_json_lines(result.output)) {
      const bool is_next = run.lines.size() < cases.size() && line["case"] == cases[run.lines.size()].name;
      if (is_next) run.lines.push_back(std::move(line));
    }
    if (run.lines.size() == cases.size()) break;
    const std::string failure = result.failure.empty() ? "the ranks printed no result" : result.failure;
    if (run.lines.empty()) return {run.command, failure};
    run.lines.push_back({{"case", cases[run.lines.size()].name}, {"failure", failure}});
  }
  return run;
}

}  // namespace rankwise::perf
