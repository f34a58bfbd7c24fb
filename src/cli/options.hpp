#pragma once

#include <CLI/CLI.hpp>
#include <map>
#include <memory>
#include <string>

#include "cli/command_line.hpp"

namespace rankwise {

inline constexpr int kMaxRanks = 4096;
inline constexpr Index kMaxCount = std::numeric_limits<std::int32_t>::max();

/// Adds an option whose value is a key of `choices`, and stores the mapped value in `target`.
template <class T>
CLI::Option& add_enum_option(CLI::App& command, const std::string& flag, T& target,
                             const std::map<std::string, T>& choices, const std::string& help) {
  const auto assign_value = [&target, choices](const std::string& name) { target = choices.at(name); };
  return *command.add_option_function<std::string>(flag, assign_value, help)->check(CLI::IsMember(choices));
}

/// A command that runs `on_ranks` accepts the runtime flags, and `--tp` launches its ranks.
enum class ExecutionMode : std::uint8_t { single_process, on_ranks };

/// Registers commands, and the option groups that several of them use.
class CommandRegistry {
 public:
  CommandRegistry(CLI::App& app, Invocation& invocation) : app_(app), invocation_(invocation) {}

  Arguments& get_arguments() { return invocation_.arguments; }

  /// Adds a command with MODEL and the output flags. Every rank calls `run`; only the root rank prints.
  CLI::App& add_command(const std::string& name, const std::string& help, ExecutionMode mode, Invocation::Handler run);
  /// Adds a command with additional flags, which the caller binds to the members of the returned `Flags`.
  template <class Flags>
  std::pair<CLI::App&, Flags&> add_command(const std::string& name, const std::string& help, ExecutionMode mode,
                                           void (*run)(const World&, const Arguments&, const Flags&)) {
    const auto flags = std::make_shared<Flags>();
    const auto bound_handler = [run, flags](const World& world, const Arguments& arguments) {
      run(world, arguments, *flags);
    };
    return {add_command(name, help, mode, bound_handler), *flags};
  }

  /// Removes MODEL and its options from a command that runs on ranks without a model.
  static void remove_model_options(CLI::App& command);
  /// Makes `-o` a required output directory.
  static void require_output_directory(CLI::App& command);
  CLI::Option& add_tp_size_flag(CLI::App& command);
  /// Adds the flags, other than `--tp`, that determine a rank's weights and KV cache.
  void add_model_flags(CLI::App& command);
  /// Adds the model flags, and the flags that select devices and limit resources.
  void add_runtime_flags(CLI::App& command);
  CLI::Option& add_all_reduce_flag(CLI::App& command);
  CLI::Option& add_quantize_flag(CLI::App& command);
  CLI::Option& add_tensor_split_flag(CLI::App& command);
  void add_kv_memory_flag(CLI::App& command);
  /// Adds the flags that limit the scheduler and the KV cache.
  void add_engine_flags(CLI::App& command);
  void add_sampling_flags(CLI::App& command);
  void add_model_defaults_flag(CLI::App& command);
  void add_prefill_flag(CLI::App& command);

 private:
  CLI::App& app_;
  Invocation& invocation_;
};

// Each is defined in its command's file in commands/.
void register_generate_command(CommandRegistry& registry);
void register_chat_command(CommandRegistry& registry);
void register_serve_command(CommandRegistry& registry);
void register_logits_command(CommandRegistry& registry);
void register_perplexity_command(CommandRegistry& registry);
void register_bench_command(CommandRegistry& registry);
void register_profile_command(CommandRegistry& registry);
void register_check_command(CommandRegistry& registry);
void register_plan_command(CommandRegistry& registry);
void register_scale_command(CommandRegistry& registry);
void register_report_command(CommandRegistry& registry);
void register_convert_command(CommandRegistry& registry);
void register_compare_command(CommandRegistry& registry);
void register_shard_command(CommandRegistry& registry);
void register_tokenize_command(CommandRegistry& registry);
void register_download_command(CommandRegistry& registry);

}  // namespace rankwise
