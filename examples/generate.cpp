// Generates completions for a batch of prompts, on any number of ranks:
//   mpirun -np 2 build/examples/generate HuggingFaceTB/SmolLM2-135M-Instruct "Once upon a time" "def fib(n):"

#include <iostream>
#include <rankwise/language_model.hpp>

int main(int argc, char** argv) try {
  if (argc < 3) throw std::runtime_error("usage: generate MODEL PROMPT...");
  const rankwise::Job job;
  rankwise::LanguageModel model(job, argv[1]);  // On GPUs, if every rank sees one.

  std::vector<rankwise::TokenIds> prompts;
  for (int i = 2; i < argc; ++i) prompts.push_back(model.encode(argv[i]));
  for (const rankwise::Generation& generation : model.generate(prompts, {.max_tokens = 32})) {
    if (job.is_root()) std::cout << generation.text << '\n';
  }
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
