#include "cli/command_line.hpp"

#include <algorithm>
#include <sstream>

#include "cli/options.hpp"
#include "generation/generation_request.hpp"

namespace rankwise {
namespace {

CLI::App& register_launch_command(CLI::App& app, LaunchRequest& request) {
  CLI::App& command = *app.add_subcommand("launch", "Run a program as MPI ranks");
  command.usage("rankwise launch [OPTIONS] -- PROGRAM [ARGUMENT ...]");
  command.add_option("--ranks", request.rank_count, "The number of ranks; by default one for each slot or Slurm task")
      ->check(CLI::Range(1, kMaxRanks));
  CLI::Option* const hostfile =
      command.add_option("--hostfile", request.hostfile, "Start the ranks on its hosts, through mpirun");
  hostfile->type_name("FILE");
  command.add_flag("--slurm", request.uses_slurm, "Start the ranks in this Slurm allocation")->excludes(hostfile);
  command.require_option();
  command.callback([&request] {
    if (request.command.empty()) throw CLI::RequiredError("-- PROGRAM");
  });
  return command;
}

}  // namespace

SamplingParams Arguments::get_sampling_params(const SamplingOverrides& model_defaults) const {
  return resolve_sampling(merge_sampling_flags(sampling_overrides, model_defaults));
}

std::variant<Invocation, LaunchRequest, UsageMessage> parse_command_line(std::span<char*> arguments) {
  CLI::App app("Tensor-parallel LLM inference at any tensor-parallel size", "rankwise");
  app.set_version_flag("--version", "rankwise " RANKWISE_VERSION);
  app.require_subcommand(1);
  Invocation invocation;
  CommandRegistry registry(app, invocation);
  for (const auto register_command :
       {register_generate_command, register_chat_command, register_serve_command, register_logits_command,
        register_perplexity_command, register_bench_command, register_profile_command, register_check_command,
        register_plan_command, register_scale_command, register_report_command, register_convert_command,
        register_compare_command, register_shard_command, register_tokenize_command, register_download_command}) {
    register_command(registry);
  }
  LaunchRequest launch_request;
  const CLI::App& launch_command = register_launch_command(app, launch_request);
  // The launched program's arguments bypass CLI11, which would interpret some of them.
  if (arguments.size() > 1 && arguments[1] == launch_command.get_name()) {
    const auto separator = std::ranges::find(arguments, std::string_view("--"));
    if (separator != arguments.end()) launch_request.command.assign(separator + 1, arguments.end());
    arguments = {arguments.begin(), separator};
  }
  try {
    app.parse(static_cast<int>(arguments.size()), arguments.data());
    if (launch_command.parsed()) return launch_request;
    return invocation;
  } catch (const CLI::Success& request) {
    std::ostringstream text;
    app.exit(request, text);
    return UsageMessage{text.str()};
  } catch (const CLI::ParseError& error) {
    return UsageMessage{fmt::format("{}; see --help", error.what()), true};
  }
}

}  // namespace rankwise
