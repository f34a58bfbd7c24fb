#pragma once

#include <algorithm>
#include <fstream>

#include "cli/tiny_cli.hpp"
#include "core/json.hpp"

namespace rankwise::testing {

inline Json parse_with_python(const std::filesystem::path& file) {
  return Json::parse(run_and_get_output({"python3", "tests/perf/sweep/parse_output.py", file}));
}

inline std::vector<Json> parse_json_lines(const std::string& text) {
  std::vector<Json> lines;
  std::istringstream stream(text);
  for (std::string line; std::getline(stream, line);) lines.push_back(Json::parse(line));
  return lines;
}

/// A tiny model and a working directory.
class SweepFixture : public TinyCli {
 protected:
  std::string get_work_path(const std::string& name) const { return work_directory_.get_path() / name; }

  /// Returns a command that runs `command` and, once `glob` matches a file in the working directory, sends `signal` to
  /// its process group, as a terminal does.
  CommandLine make_signaling_command(const std::string& signal, const std::string& glob,
                                     const CommandLine& command) const {
    const std::string script = R"(set -m; "${@:4}" & until compgen -G "$2/$3" >/dev/null; do
      kill -0 $! || exit 99; sleep 0.02; done; kill -s "$1" -- -$!; wait $!)";
    return CommandLine{"bash", "-c", script, "bash", signal, work_directory_.get_path(), glob} + command;
  }

 private:
  TemporaryDirectory work_directory_;
};

/// Runs sweeps with mock_launcher.py as mpirun and srun.
class MockSweepFixture : public SweepFixture {
 protected:
  MockSweepFixture() {
    std::filesystem::create_directory(get_work_path("bin"));
    for (const char* name : {"bin/mpirun", "bin/srun"}) {
      std::filesystem::create_symlink(std::filesystem::absolute("tests/perf/sweep/mock_launcher.py"),
                                      get_work_path(name));
    }
    write_file(get_work_path("hosts,1"), "\xEF\xBB\xBFlocalhost slots=8\r\n");
  }

  CommandLine make_mock_environment(const Json& plan = Json::object()) const {
    return {"env", "PATH=" + get_work_path("bin:") + std::getenv("PATH"), "MOCK_LOG=" + get_work_path("log"),
            "MOCK_PLAN=" + plan.dump()};
  }
  /// Runs one round, unless `flags` has --repeat.
  CommandLine make_scale_command(CommandLine flags) const {
    if (!std::ranges::contains(flags, "--repeat")) flags.emplace_back("--repeat=1");
    return make_command("scale", CommandLine{"-o", get_work_path("out")} + flags);
  }
  CommandLine make_hostfile_sweep_command(const CommandLine& flags, const Json& plan = Json::object()) const {
    return make_mock_environment(plan) +
           make_scale_command(flags + CommandLine{"--hostfile", get_work_path("hosts,1")});
  }
  Json read_sizes() const { return read_json(get_work_path("out/results.json")).at("sizes"); }

  /// Returns the launches logged since the last call.
  std::vector<Json> take_launches() const {
    std::vector<Json> lines = parse_json_lines(read_file(get_work_path("log")));
    std::filesystem::remove(get_work_path("log"));
    return lines;
  }
};

}  // namespace rankwise::testing
