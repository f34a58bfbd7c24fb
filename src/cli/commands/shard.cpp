#include "cli/directory_output.hpp"
#include "cli/model_files.hpp"
#include "cli/options.hpp"

namespace rankwise {
namespace {

namespace fs = std::filesystem;

void run_shard(const World& world, const Arguments& arguments) {
  const ModelFiles files(world, arguments, RequiredFiles::config);
  const auto write_weights = [&](const fs::path& source, const fs::path& directory, const ProgressCallbacks& progress) {
    ModelSpec spec = files.get_spec();
    const std::unique_ptr<Checkpoint> checkpoint = spec.open_checkpoint(source);
    write_shards(*checkpoint, spec.list_weights(), *arguments.tp_size, directory, progress.update_progress);
  };
  write_model_directory(world, arguments, write_weights, WeightLayout::sharded);
}

void run_merge(const World& world, const Arguments& arguments) {
  write_model_directory(world, arguments,
                        [&](const fs::path& source, const fs::path& directory, const ProgressCallbacks& progress) {
                          write_merged(*open_tensor_store(source), directory, progress.update_progress);
                        });
}

}  // namespace

void register_shard_command(CommandRegistry& registry) {
  CLI::App& shard =
      registry.add_command("shard", "Write a file of weights for each rank", ExecutionMode::single_process, run_shard);
  registry.add_tp_size_flag(shard).required();
  CommandRegistry::require_output_directory(shard);
  CommandRegistry::require_output_directory(registry.add_command("merge", "Merge shards into a Hugging Face directory",
                                                                 ExecutionMode::single_process, run_merge));
}

}  // namespace rankwise
