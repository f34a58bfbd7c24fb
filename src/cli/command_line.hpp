#pragma once

#include <functional>
#include <optional>
#include <span>
#include <string>
#include <variant>
#include <vector>

#include "cli/arguments.hpp"

namespace rankwise {

struct Invocation {
  using Handler = std::function<void(const World&, const Arguments&)>;

  Handler run;
  bool runs_on_ranks = false;  ///< True if `--tp` launches ranks for this command.
  Arguments arguments;
};

/// The options of the `launch` command, whose process starts ranks but is not a rank.
struct LaunchRequest {
  std::optional<int> rank_count;
  std::optional<std::filesystem::path> hostfile;
  bool uses_slurm = false;
  std::vector<std::string> command;
};

/// The text of --help or --version, or a usage error.
struct UsageMessage {
  std::string text;
  bool is_error = false;
};

std::variant<Invocation, LaunchRequest, UsageMessage> parse_command_line(std::span<char*> arguments);

}  // namespace rankwise
