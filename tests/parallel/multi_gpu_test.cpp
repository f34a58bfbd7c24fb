// The program on several GPU ranks: the choice of all-reduce, the sequence split's exchanges, and overlap.

#include <catch2/catch_test_macros.hpp>
#include <catch2/matchers/catch_matchers_string.hpp>
#include <cmath>
#include <random>

#include "core/json.hpp"
#include "support/emulation.hpp"
#include "support/ranks.hpp"
#include "support/tiny_model.hpp"

namespace rankwise::testing {
namespace {

using Catch::Matchers::ContainsSubstring;

/// A prompt whose one prefill step has enough rows for overlap.
class LongPrompt {
 public:
  explicit LongPrompt(const std::string& name) : model_(name) {
    model_.patch_config(R"({"max_position_embeddings": 512})");
    std::mt19937 random(5);
    for (Token& token : tokens_) token = static_cast<Token>(random() % kTinyVocabSize);
  }

  CommandLine make_command(const CommandLine& flags) const {
    return make_rankwise_command({"generate", model_.get_directory(), "--tokens", join_tokens(tokens_), "-n", "4",
                                  "--ignore-eos", "--logprobs", "0", "--json"}) +
           flags;
  }
  static std::vector<float> parse_logprobs(const std::string& output) { return parse_json(output).at("logprobs"); }
  std::vector<float> compute_logprobs(const CommandLine& flags) const {
    return parse_logprobs(run_and_get_output(make_command(flags)));
  }

 private:
  TinyModel model_;
  std::vector<Token> tokens_ = std::vector<Token>(OverlapModel::kMinRowCount + 13);
};

TEST_CASE("overlapped all-reduces and a split cache give the CPU's logprobs", "[cuda]") {
  require_gpu();
  // A fused RoPE epilogue, a parallel residual with biases, and norms after the all-reduce.
  for (const char* name : {"llama/plain", "neox/plain", "olmo2/plain"}) {
    CAPTURE(name);
    const LongPrompt prompt(name);
    const std::vector<float> expected = prompt.compute_logprobs({"--device", "cpu", "--dtype", "f32"});
    const std::vector<float> actual =
        prompt.compute_logprobs({"--device", "cuda", "--dtype", "f32", "--tp", "3", "--overlap", "on", "--all-reduce",
                                 "nccl", "--kv-split", "sequence"});
    CHECK(compute_relative_error(actual, expected) < get_logit_tolerance(DType::f32));
  }
}

TEST_CASE("neither overlap, nor the all-reduce, nor the splits change a bit of exact logprobs", "[cuda]") {
  require_gpu();
  const LongPrompt prompt("llama/plain");
  const CommandLine exact{"--device", "cuda", "--dtype", "bf16", "--exact"};
  const std::vector<float> expected = prompt.compute_logprobs(exact);
  CHECK(prompt.compute_logprobs(exact + CommandLine{"--tp", "2", "--overlap", "on", "--all-reduce", "nccl"}) ==
        expected);
  CHECK(prompt.compute_logprobs(exact + CommandLine{"--tp", "3", "--all-reduce", "direct", "--kv-split", "sequence",
                                                    "--tensor-split", "2,1,1"}) == expected);
}

TEST_CASE("check passes on GPU ranks, and verifies their peer access", "[cuda]") {
  require_gpu();
  CHECK_THAT(run_and_get_output(make_rankwise_command({"check", "--device", "cuda", "--dtype", "bf16", "--tp", "2"})),
             ContainsSubstring("verified    verified") && ContainsSubstring("ok     direct all-reduce"));
}

TEST_CASE("lost peer writes make auto fall back to NCCL, and check fail", "[cuda]") {
  if (!is_gpu_emulated) SKIP("no GPU but the emulated one can drop writes");
  const CommandLine drop_writes{"env", "RANKWISE_EMULATOR_DROP_PEER_WRITES=1"};
  const CommandLine ranks{"--device", "cuda", "--dtype", "f32", "--tp", "2"};
  const LongPrompt prompt("llama/plain");
  const std::vector<float> expected = prompt.compute_logprobs({"--device", "cpu", "--dtype", "f32"});

  const CommandResult fallback = run_process(drop_writes + prompt.make_command(ranks));
  CHECK(fallback.status == 0);
  CHECK_THAT(fallback.errors, ContainsSubstring("using NCCL for every all-reduce"));
  CHECK(compute_relative_error(LongPrompt::parse_logprobs(fallback.output), expected) <
        get_logit_tolerance(DType::f32));

  const CommandResult check = run_process(drop_writes + make_rankwise_command({"check"}) + ranks);
  CHECK(check.status == 1);
  CHECK_THAT(check.errors, ContainsSubstring("writes from rank 1 to rank 0 are lost"));
}

TEST_CASE("overlap is chosen where the link is slow, and never for a step that a graph may capture") {
  // Llama 8B's down projection on two ranks.
  const auto make_candidate = [](Index row_count) {
    const auto rows = static_cast<double>(row_count);
    return OverlapCandidate{row_count, rows * 4096 * 2, 2 * rows * 4096 * 7168};
  };
  const OverlapModel pcie{OverlapMode::automatic, 12e9, 800e12, 0.03};
  const OverlapModel nvlink{OverlapMode::automatic, 200e9, 800e12, 0.18};
  // Both 150 us halves of the GEMMs hide behind the all-reduce, less 30 us of latency and 60 us for smaller GEMMs.
  CHECK(std::abs(pcie.predict_saved_seconds(make_candidate(4096)) - 210e-6) < 2e-6);
  CHECK(pcie.should_overlap(make_candidate(4096)));
  CHECK_FALSE(nvlink.should_overlap(make_candidate(512)));
  CHECK_FALSE(OverlapModel{OverlapMode::off, 12e9, 800e12}.should_overlap(make_candidate(4096)));
  CHECK_FALSE(OverlapModel{OverlapMode::on}.should_overlap(make_candidate(256)));
}

}  // namespace
}  // namespace rankwise::testing
