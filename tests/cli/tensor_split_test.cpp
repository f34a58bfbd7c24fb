#include "cli/tiny_cli.hpp"
#include "core/json.hpp"

namespace rankwise::testing {
namespace {

std::vector<float> run_exact_logits(const TinyModel& model, const std::filesystem::path& directory,
                                    const CommandLine& flags) {
  const std::filesystem::path file = directory / "logits.npy";
  CommandLine command = make_rankwise_command({"logits", directory, "--tokens", join_tokens(model.get_prompt()),
                                               "--exact", "--dtype", "f32", "--device", "cpu", "-o", file, "--force"});
  if (model.get_sparse_budget()) {
    command = command + CommandLine{"--sparse-budget", std::to_string(*model.get_sparse_budget())};
  }
  run_and_get_output(command + flags);
  return read_logits(file, std::ssize(model.get_prompt()));
}

TEST_CASE("--tensor-split gives the reference logits, with the bits of one rank") {
  for (const char* name : {"llama/plain", "olmo2/plain", "falcon-alibi/plain", "neox/plain", "variants/gates/low-rank",
                           "variants/sparse/gqa"}) {
    CAPTURE(name);
    const TinyModel model(name);
    const auto logits = run_exact_logits(model, model.get_directory(), {"--tp", "3", "--tensor-split", "5,0.5,2"});
    CHECK(model.compute_max_error(logits) < get_logit_tolerance(DType::f32));
    CHECK((logits == run_exact_logits(model, model.get_directory(), {})));
  }
}

TEST_CASE_METHOD(TinyCli, "--tensor-split combines with a KV cache that is split by sequence") {
  CHECK((run_exact_logits(*this, get_directory(), {"--tp", "3", "--tensor-split", "1,4,1", "--kv-split", "sequence"}) ==
         run_exact_logits(*this, get_directory(), {})));
}

TEST_CASE_METHOD(TinyCli, "shards that were written for equal shares load with a split") {
  run_and_get_output(make_rankwise_command({"shard", get_directory(), "--tp", "2", "-o", get_path("shards")}));
  const auto expected = run_exact_logits(*this, get_directory(), {});
  for (const char* split : {"1,5", "auto"}) {
    CHECK((run_exact_logits(*this, get_path("shards"), {"--tp", "2", "--tensor-split", split}) == expected));
  }
}

TEST_CASE_METHOD(TinyCli, "plan shows the unequal shares that the ranks load") {
  const CommandLine flags{"decode:1:1", "--tp", "2", "--tensor-split", "2,1", "--dtype", "f32", "--json"};
  const Json planned = parse_json(run_and_get_output(make_command("plan", flags))).at("ranks");
  CHECK(planned[0].at("q_heads") == Json{0, 4});
  CHECK(planned[1].at("kv_heads") == Json{2, 3});
  const Json loaded = parse_json(run_and_get_output(make_command("bench", flags))).at("ranks");
  for (const int rank : {0, 1}) CHECK(loaded[rank].at("weight_bytes") == planned[rank].at("weight_bytes"));
}

TEST_CASE_METHOD(TinyCli, "a split with invalid shares, or with the wrong number of them, is rejected") {
  for (const char* split : {"1,0", "1,x", "1,,2", "1,nan", "1,1e9"}) {
    check_fails(make_command("generate", {"-p", "a", "--tensor-split", split}), "expected auto, or numbers");
  }
  check_fails(make_command("generate", {"-p", "a", "--tensor-split", "3,1"}), "pass --tp 2");
  check_fails(make_command("plan", {"--tp", "3", "--tensor-split", "3,1"}), "pass --tp 2");
}

}  // namespace
}  // namespace rankwise::testing
