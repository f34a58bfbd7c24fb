#include "cli/tiny_cli.hpp"

namespace rankwise::testing {
namespace {

class BadInput : public TinyCli {
 protected:
  CommandLine make_generate_command(const CommandLine& arguments = {"--tokens", "1,2"}) const {
    return make_command("generate", arguments);
  }

  /// Checks a single process, mpirun and --tp. Only mpirun prints additional lines.
  void check_rejected(const CommandLine& command_line, const std::string& message) const {
    const std::string single_rank_errors = check_fails(command_line, message);
    CHECK(std::ranges::count(single_rank_errors, '\n') == 1);
    check_fails(make_mpirun_command(2) + command_line, message);
    CHECK(std::ranges::count(check_fails(command_line + CommandLine{"--tp", "3"}, message), '\n') == 1);
  }
};

TEST_CASE_METHOD(BadInput, "a config that does not match the weights or the runtime gives one error message") {
  const std::string config = read_file(get_path("config.json"));
  for (const auto& [changes, message] : std::initializer_list<std::pair<const char*, const char*>>{
           {R"({"num_hidden_layers": 3})", "tensor model.layers.2.input_layernorm.weight is missing"},
           {R"({"intermediate_size": 128})", "has shape [136, 48], but"},
           {R"({"num_hidden_layers": 1})", "unexpected tensor 'layers.1."},
           {R"({"tie_word_embeddings": true})", "set \"tie_word_embeddings\" to false"},
           {R"({"model_type": "mamba"})", "\"mamba\", which is an unknown architecture"},
           {R"({"quantization_config": {"quant_method": "bitsandbytes"}})", "use the unquantized"},
           {R"({"num_key_value_heads": 4})", "6 query heads cannot be grouped over 4"},
       }) {
    create_file("config.json", config);
    patch_config(changes);
    check_rejected(make_generate_command(), message);
  }
  create_file("config.json", config.substr(0, 40));
  check_rejected(make_generate_command(), "config.json is not valid JSON");
}

TEST_CASE_METHOD(BadInput, "a truncated file gives one error message") {
  std::filesystem::resize_file(get_path("model.safetensors"), 100'000);
  check_rejected(make_generate_command(), "model.safetensors is truncated");
}

TEST_CASE_METHOD(BadInput, "an invalid prompt gives one error message") {
  check_rejected(make_generate_command({"--tokens", "1,150"}), "token 150 is out of range");
  check_rejected(make_generate_command({"-p", std::string(1025, 'a')}), "maximum context length is 1024 tokens");
  check_fails(make_generate_command({"--tokens", "1,2,3", "--max-context", "2"}), "is 2 tokens, but the prompt has 3");
  check_fails(make_generate_command({"--tokens", "1,-1"}), "token -1 is out of range");
  check_fails(make_generate_command({"--tokens", "1,x"}), "'x' is not a token id");
  check_fails(make_generate_command({"-p", ""}), "no tokens");
  check_fails(make_generate_command({"--prompts", create_file("prompts", "\n\nabc\n"), "--max-context", "2"}),
              "prompts, line 3");
  check_fails(make_generate_command({"--prompts", create_file("prompts", " \r\n")}), "has no prompts");
  check_fails(make_command("perplexity", {create_file("text", "a")}), "needs two or more");
  check_fails(make_command("perplexity", {get_path("absent")}), "cannot open");
}

TEST_CASE_METHOD(BadInput, "insufficient memory gives one error message") {
  check_rejected(make_generate_command({"--tokens", "1", "--kv-memory", "1KiB"}),
                 "too little memory: a sequence of 256 tokens");
  patch_config(R"({"vocab_size": 2000000000, "hidden_size": 1000000})");
  check_rejected(make_command("bench", {"decode:1:1", "--random-weights"}), "too little memory: a rank's weights");
}

TEST_CASE_METHOD(BadInput, "an invalid flag gives one error message") {
  check_rejected(make_generate_command({"--tokens", "1", "--dtype", "int4"}), "int4");
  check_fails(make_generate_command({}), "--prompt");
  check_fails(make_generate_command({"--tokens", "1", "-n", "0"}), "must be positive");
  check_fails(make_generate_command({"--tokens", "1", "--temperature", "-1"}), "temperature");
  check_fails(make_generate_command({"--tokens", "1", "--top-p", "2"}), "top-p");
  check_fails(make_generate_command({"--tokens", "1", "--revision", "main"}), "is a directory");
  check_fails(make_command("bench", {"decode:1:1025"}), "exceeds the context");
  check_fails(CommandLine{"env", "CUDA_VISIBLE_DEVICES="} +
                  make_rankwise_command({"generate", get_directory(), "-p", "a", "--device", "cuda"}),
              "use --device cpu");
}

TEST_CASE_METHOD(BadInput, "a file that is missing only on rank 1 terminates every rank") {
  const TinyCli other;
  std::filesystem::remove(other.get_path("model.safetensors"));
  check_fails(make_mpirun_command(1) + make_generate_command() + CommandLine{":", "-np", "1"} +
                  other.make_command("generate", {"--tokens", "1,2"}),
              "rank 1: " + other.get_directory().string() + " has neither");
}

TEST_CASE_METHOD(BadInput, "a world size that disagrees with --tp or with the launcher is rejected") {
  check_fails(make_mpirun_command(2) + make_generate_command() + CommandLine{"--tp", "3"},
              "--tp is 3, but the launcher started 2");
  check_fails(make_mpirun_command(2) + make_generate_command() + CommandLine{"--tp", "1"},
              "--tp is 1, but the launcher started 2");
  // These variables are set by srun without PMIx, and by another MPI's mpirun.
  for (const char* tasks : {"SLURM_STEP_NUM_TASKS=4", "PMI_SIZE=4"}) {
    check_fails(CommandLine{"env", tasks} + make_generate_command(), "the launcher started 4 tasks, but MPI sees 1");
  }
}

TEST_CASE_METHOD(BadInput, "results that cannot be written are an error") {
  const CommandLine into_full_disk{"sh", "-c", R"(exec "$@" > /dev/full)", "sh"};
  check_fails(into_full_disk + make_generate_command(), "No space left");
  check_fails(make_generate_command() + CommandLine{"-o", get_path("absent/out")}, "cannot write");
  check_fails(make_generate_command() + CommandLine{"-o", get_directory(), "--force"}, "is a directory");
  check_fails(into_full_disk + make_generate_command() + CommandLine{"--tp", "2"}, "No space left");
}

}  // namespace
}  // namespace rankwise::testing
