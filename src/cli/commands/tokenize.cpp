#include <fmt/ranges.h>

#include "cli/model_files.hpp"
#include "cli/options.hpp"
#include "cli/output.hpp"
#include "text/tokenizer.hpp"

namespace rankwise {
namespace {

void run_tokenize(const World& world, const Arguments& arguments) {
  Output output(world, arguments);
  const std::filesystem::path directory = find_model(world, arguments, RequiredFiles::tokenizer);
  world.run_on_root([&] {
    const std::string text = arguments.file ? read_text_file(*arguments.file) : arguments.prompt.value_or("");
    const std::string ids = fmt::to_string(fmt::join(Tokenizer(directory).encode(text), ","));
    output.write(arguments.json ? fmt::format("{{\"tokens\":[{}]}}\n", ids) : ids + "\n");
  });
  output.commit();
}

}  // namespace

void register_tokenize_command(CommandRegistry& registry) {
  CLI::App& command =
      registry.add_command("tokenize", "Print a text's token ids", ExecutionMode::single_process, run_tokenize);
  CLI::App& input = *command.add_option_group("input")->require_option(1);
  input.add_option("-p,--prompt", registry.get_arguments().prompt, "The text");
  input.add_option("--file", registry.get_arguments().file, "A file that holds it")->type_name("FILE");
}

}  // namespace rankwise
