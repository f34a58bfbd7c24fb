#include <cmath>
#include <ranges>

#include "cli/line_input.hpp"
#include "cli/model_files.hpp"
#include "cli/options.hpp"
#include "cli/output.hpp"
#include "text/tokenizer.hpp"

namespace rankwise {
namespace {

std::vector<std::vector<Token>> encode_documents(const ModelFiles& files, const std::filesystem::path& path) {
  if (!is_jsonl_path(path)) return {files.encode_sample(read_text_file(path), path)};
  const Tokenizer tokenizer(files.get_directory());
  return {std::from_range, read_documents(path) |
                               std::views::transform([&](const std::string& text) { return tokenizer.encode(text); })};
}

void run_perplexity(const World& world, const Arguments& arguments) {
  Output output(world, arguments);
  const ModelFiles files(world, arguments, RequiredFiles::tokenizer);
  double logprob_sum = 0;
  Index scored_count = 0;
  const PromptLogprobsTask task{[&](double logprob) {
    logprob_sum += logprob;
    ++scored_count;
  }};

  std::vector<Request> windows;
  world.run_on_root([&] {
    const std::filesystem::path path = arguments.file.value_or("");
    require(files.get_context_length() >= 2, "perplexity needs a context of two tokens or more");
    for (const std::vector<Token>& tokens : encode_documents(files, path)) {
      const Index token_count = std::ssize(tokens);
      // Windows overlap by one token, so that every token but the first is scored once.
      for (Index first = 0; first + 1 < token_count; first += files.get_context_length() - 1) {
        const auto window = std::span(tokens).subspan(first, std::min(files.get_context_length(), token_count - first));
        windows.push_back({{window.begin(), window.end()}, task, arguments.prefill});
      }
    }
    require(!windows.empty(), "{} has no row whose 'text' has two or more tokens", path.string());
  });
  files.run_requests(std::move(windows), 1);

  world.run_on_root([&] {
    const double perplexity = std::exp(-logprob_sum / static_cast<double>(scored_count));
    require(std::isfinite(perplexity), "perplexity is not finite; use --dtype bf16 if the model overflows f16");
    output.write(arguments.json ? fmt::format("{{\"perplexity\":{},\"tokens\":{}}}\n", perplexity, scored_count)
                                : fmt::format("perplexity {:.4f} over {} tokens\n", perplexity, scored_count));
  });
  output.commit();
}

}  // namespace

void register_perplexity_command(CommandRegistry& registry) {
  CLI::App& command =
      registry.add_command("perplexity", "Measure the perplexity of a text", ExecutionMode::on_ranks, run_perplexity);
  command.add_option("FILE", registry.get_arguments().file, "UTF-8 text, or a .jsonl file whose rows have a \"text\"")
      ->required();
  registry.add_prefill_flag(command);
}

}  // namespace rankwise
