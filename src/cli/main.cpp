#include <cstdlib>
#include <set>
#include <string>
#include <vector>

#include "cli/command_line.hpp"
#include "cli/launcher.hpp"
#include "cli/output.hpp"
#include "core/child_process.hpp"
#include "core/log.hpp"

namespace rankwise {
namespace {

constexpr int kUsageError = 2;

/// Returns the command and each flag with its value, except those that may differ among ranks: MODEL's path and the
/// per-rank resource flags.
std::set<std::string> get_job_wide_settings(std::span<char*> arguments, std::string_view model) {
  const std::set<std::string_view> per_rank_flags{"--threads", "--gpus", "--kv-memory"};
  std::vector<std::string> settings;
  for (std::size_t i = 0; i < arguments.size(); ++i) {
    const std::string_view argument = arguments[i];
    if (per_rank_flags.contains(argument.substr(0, argument.find('=')))) {
      if (per_rank_flags.contains(argument)) ++i;
    } else if (settings.empty() || argument.starts_with('-')) {
      settings.emplace_back(argument);
    } else if (argument != model) {
      settings.back() += fmt::format(" {}", argument);
    }
  }
  return {settings.begin(), settings.end()};
}

void run_command(const World& world, const Invocation& invocation) {
  const int size = world.get_shard().size;
  const int requested_size = invocation.arguments.tp_size.value_or(size);
  world.run_collectively([&] {
    require(!invocation.runs_on_ranks || requested_size == size,
            "--tp is {}, but the launcher started {} rank(s); use the same count, or omit --tp", requested_size, size);
  });
  if (invocation.arguments.verbose && world.is_root()) enable_startup_log(get_launch_time());
  log_startup_stage(fmt::format("started {} rank(s)", size));
  invocation.run(world, invocation.arguments);
}

/// Ranks may have different command lines, so they are compared before anything runs, including --help.
int run_as_rank(const World& world, std::span<char*> arguments, const Invocation* invocation,
                const UsageMessage* message) {
  int failure_status = kUsageError;
  try {
    world.run_collectively([&] {
      if (message != nullptr && message->is_error) throw Error(message->text);
    });
    world.require_same_on_all_ranks(
        "command lines", get_job_wide_settings(arguments, invocation != nullptr ? invocation->arguments.model : ""),
        "give every rank the same command and flags");
    failure_status = EXIT_FAILURE;
    if (invocation != nullptr) run_command(world, *invocation);
    if (message != nullptr) world.run_on_root([&] { print_and_flush(message->text); });
    return EXIT_SUCCESS;
  } catch (const CollectiveError& error) {
    if (world.is_root()) log_error(error.what());
    return failure_status;
  } catch (const std::exception& error) {
    world.abort(error.what());
  }
}

int run_command_line(std::span<char*> command_line) {
  const auto parsed = parse_command_line(command_line);
  if (const auto* request = std::get_if<LaunchRequest>(&parsed)) return launch_ranks(*request);
  const auto* invocation = std::get_if<Invocation>(&parsed);
  const std::span arguments = command_line.subspan(1);
  if (invocation == nullptr) return run_as_rank(World(), arguments, nullptr, &std::get<UsageMessage>(parsed));
  const int rank_count = invocation->arguments.tp_size.value_or(1);
  if (invocation->runs_on_ranks && rank_count > 1 && !World::is_under_launcher()) {
    LaunchRequest request{.rank_count = rank_count, .command = {get_executable_path()}};
    request.command.append_range(arguments);
    return launch_ranks(request);
  }
  const World world(Seconds(invocation->arguments.timeout.value_or(World::kDefaultTimeout.count())));
  return run_as_rank(world, arguments, invocation, nullptr);
}

}  // namespace
}  // namespace rankwise

int main(int argc, char** argv) {
  try {
    return rankwise::run_command_line({argv, static_cast<std::size_t>(argc)});
  } catch (const std::exception& error) {
    rankwise::log_error(error.what());
    return EXIT_FAILURE;
  }
}
