#include "cli/model_files.hpp"
#include "cli/options.hpp"
#include "cli/output.hpp"

namespace rankwise {
namespace {

void run_download(const World& world, const Arguments& arguments) {
  Output output(world, arguments);
  const std::string directory = find_model(world, arguments, RequiredFiles::all);
  world.run_on_root([&] { output.write(format_directory_result(directory, arguments)); });
  output.commit();
}

}  // namespace

void register_download_command(CommandRegistry& registry) {
  registry.add_command("download", "Fill the hub cache, for compute nodes that are offline",
                       ExecutionMode::single_process, run_download);
}

}  // namespace rankwise
