// Compares the binary's output with transformers' on the checkpoints in tests/data/models.

#include <catch2/catch_test_macros.hpp>

#include "support/ranks.hpp"
#include "support/tiny_model.hpp"

namespace rankwise::testing {
namespace {

CommandLine make_device_command(Device device, int rank_count, const CommandLine& arguments) {
  return (rank_count > 1 ? make_mpirun_command(rank_count) : CommandLine{}) + make_rankwise_command(arguments) +
         CommandLine{"--device", device == Device::cuda ? "cuda" : "cpu"};
}

void check_logits(const std::string& name, Device device, int rank_count, DType type, int prefill = 40) {
  CAPTURE(name, rank_count, get_dtype_name(type), prefill);
  const TinyModel model(name);
  const std::vector<Token>& tokens = model.get_prompt();
  const std::string file = model.get_directory() / "logits.npy";
  const std::optional<Index> budget = model.get_sparse_budget();
  run_and_get_output(
      make_device_command(device, rank_count,
                          {"logits", model.get_directory(), "--tokens", join_tokens(tokens), "-o", file, "--dtype",
                           std::string(get_dtype_name(type)), "--prefill", std::to_string(prefill)}) +
      (budget ? CommandLine{"--sparse-budget", std::to_string(*budget)} : CommandLine{}));
  CHECK(model.compute_max_error(read_logits(file, std::ssize(tokens))) < get_logit_tolerance(type));
}

void check_continuation(const std::string& name, Device device, int rank_count) {
  CAPTURE(name, rank_count);
  const TinyModel model(name);
  std::filesystem::remove(model.get_directory() / "tokenizer.json");
  const std::vector<Token> tokens = TinyModel::get_default_prompt();
  const std::vector<Token> expected = model.read_reference_continuation();
  CHECK(run_and_get_output(make_device_command(
            device, rank_count,
            {"generate", model.get_directory(), "--tokens", join_tokens({tokens.data(), kGreedyPromptLength}), "-n",
             std::to_string(expected.size()), "--dtype", "f32"})) == join_tokens(expected) + "\n");
}

TEST_CASE("every case gives transformers' logits on one rank, in every type") {
  for (const std::string& name : TinyModel::list_names()) {
    for (const DType type : kDTypes) check_logits(name, Device::cpu, 1, type);
  }
}

TEST_CASE("every set of weights gives transformers' logits on 2, 3, 4 and 8 ranks") {
  for (const char* name : {"llama/llama3-v4", "llama-tied-biases/plain", "phi3/longrope-v5", "gpt2/scaled-by-layer",
                           "gpt2-no-prefix/plain"}) {
    for (const int rank_count : {2, 3, 4, 8}) {
      for (const DType type : {DType::f32, DType::bf16}) check_logits(name, Device::cpu, rank_count, type);
    }
  }
  check_logits("phi3/window", Device::cpu, 3, DType::f32);
}

// At 2 and 4 ranks, shard boundaries fall between and inside groups, and KV heads are replicated. 5 ranks are uneven.
TEST_CASE("fused layouts, head norms, parallel residuals and ALiBi give transformers' logits when sharded") {
  for (const char* name : {"mistral/window", "qwen2/late-window", "qwen3/plain", "olmo2/plain", "bigcode-mqa/plain",
                           "bigcode-per-head/plain", "neox/plain", "falcon-grouped/plain", "falcon-mqa/plain",
                           "falcon-alibi/plain", "gemma3/rope-v4", "ministral3/plain", "gemma4/plain"}) {
    for (const int rank_count : {2, 4, 5}) check_logits(name, Device::cpu, rank_count, DType::f32);
  }
}

// At 5 ranks, most shards of an expert are empty.
TEST_CASE("experts give transformers' logits when sharded") {
  for (int index = 0; const char* name : {"mixtral/window", "qwen3-moe/normalized", "granite-moe/plain",
                                          "deepseek-v2-moe/groups", "deepseek-v3-moe/plain", "glm4-moe/plain",
                                          "minimax-m2/plain", "gpt-oss/clamped", "gemma4-moe/plain"}) {
    check_logits(name, Device::cpu, 2 + index++ % 4, DType::f32);
  }
}

// Ranks hold parts of a key head's group, and at 8 ranks some hold no head at all.
TEST_CASE("Gated DeltaNet and gated attention give transformers' logits when sharded") {
  for (const int rank_count : {2, 4, 8}) check_logits("qwen3.5/plain", Device::cpu, rank_count, DType::f32);
  check_logits("qwen3.5-moe/plain", Device::cpu, 3, DType::f32);
  check_logits("qwen3.5-moe-text/plain", Device::cpu, 2, DType::f32);
}

TEST_CASE("the command line runs attention variants, and takes a sparse budget") {
  check_logits("variants/uptrained/low-rank", Device::cpu, 2, DType::f32);
  check_logits("variants/sparse/gqa", Device::cpu, 2, DType::f32, 440);
}

TEST_CASE("the RoPE table does not depend on where prefill ends") {
  for (const char* name : {"phi3/longrope-v4", "llama/dynamic-v4"}) {
    for (const int prefill : {0, 20, 32, 33, 72}) check_logits(name, Device::cpu, 1, DType::f32, prefill);
  }
}

TEST_CASE("greedy generation past the original context gives transformers' tokens") {
  for (const char* name : {"phi3/longrope-v4", "llama/longrope-v5", "llama/dynamic-v5"}) {
    for (const int rank_count : {1, 3}) check_continuation(name, Device::cpu, rank_count);
  }
}

TEST_CASE("ranks connected by NCCL give transformers' logits and tokens", "[cuda]") {
  const Device device = require_gpu();
  check_logits("gpt2-no-prefix/plain", device, 3, DType::bf16, 68);
  check_logits("olmo2/plain", device, 3, DType::bf16, 68);
  check_continuation("phi3/longrope-v4", device, 2);
}

}  // namespace
}  // namespace rankwise::testing
