#include "cli/directory_output.hpp"

#include <csignal>

#include "cli/launcher.hpp"
#include "cli/model_files.hpp"
#include "cli/output.hpp"
#include "core/log.hpp"
#include "core/output_directory.hpp"
#include "core/signals.hpp"
#include "hub/progress.hpp"

namespace rankwise {

void write_model_directory(const World& world, const Arguments& arguments, const WriteWeights& write_weights,
                           WeightLayout layout) {
  const std::filesystem::path source = find_model(world, arguments, RequiredFiles::all);
  world.run_on_root([&] {
    const std::string name = *arguments.output;
    defer_termination_signals();
    std::signal(SIGXFSZ, SIG_IGN);  // Its default action would leave the staging directory behind.
    OutputDirectory output(name, arguments.force, source);
    std::optional<TransferProgress> progress_bar;
    const auto check_interruption = [&] {
      require(!is_termination_requested(), "interrupted; {} was not written", name);
    };
    const auto log_message = [&](std::string_view message) {
      check_interruption();
      log_info(message);
    };
    const auto update_progress = [&](Index written_bytes, Index total_bytes) {
      check_interruption();
      if (!progress_bar) progress_bar.emplace("Writing " + name, 0, total_bytes, is_stderr_terminal());
      progress_bar->set_position(written_bytes);
    };
    copy_auxiliary_files(source, output.get_staging_path());
    output.require_replaceable();
    require_no_stale_model_files(name, output.get_staging_path(), layout);
    write_weights(source, output.get_staging_path(), {check_interruption, log_message, update_progress});
    output.commit([&](const std::filesystem::path& file) { return is_replaced_weight_file(file, layout); },
                  "config.json");
    print_and_flush(format_directory_result(name, arguments));
  });
}

}  // namespace rankwise
