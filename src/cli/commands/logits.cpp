#include "cli/model_files.hpp"
#include "cli/options.hpp"
#include "cli/output.hpp"

namespace rankwise {
namespace {

/// Returns the header of a NumPy 1.0 file of float32 values, padded so that the data is aligned.
std::string make_npy_header(Index row_count, Index column_count) {
  constexpr std::string_view kMagic("\x93NUMPY\x01\x00", 8);
  constexpr char kLength = 128 - kMagic.size() - 2;
  const std::string fields =
      fmt::format("{{'descr': '<f4', 'fortran_order': False, 'shape': ({}, {}), }}", row_count, column_count);
  return fmt::format("{}{}{}{:{}}\n", kMagic, kLength, '\0', fields, kLength - 1);
}

void run_logits(const World& world, const Arguments& arguments) {
  Output output(world, arguments);
  const ModelFiles files(world, arguments, RequiredFiles::config);
  const auto write_row = [&](std::span<const float> row) {
    output.write({reinterpret_cast<const char*>(row.data()), row.size_bytes()});
  };
  Request request{.task = LogitsTask{write_row}, .max_prefill_length = arguments.prefill};
  world.run_on_root([&] {
    request.prompt = parse_tokens(arguments.tokens.value_or(""));
    output.write(make_npy_header(std::ssize(request.prompt), files.get_spec().vocab_size));
  });
  files.run_requests({request}, 1);
  output.commit();
}

}  // namespace

void register_logits_command(CommandRegistry& registry) {
  CLI::App& command = registry.add_command("logits", "Write every position's logits as a NumPy file",
                                           ExecutionMode::on_ranks, run_logits);
  command.add_option("--tokens", registry.get_arguments().tokens, "Ids, such as 1,2,3")->required();
  command.get_option("--output")->required();
  command.add_flag("--random-weights", registry.get_arguments().load.random_weights, "Read only config.json");
  registry.add_prefill_flag(command);
}

}  // namespace rankwise
