// --kv-dtype fp8, end to end. tests/kernels compares its arithmetic with float64.

#include <cmath>
#include <optional>

#include "cli/tiny_cli.hpp"
#include "core/json.hpp"

namespace rankwise::testing {
namespace {

/// The relative error of an e4m3 rounding is up to 1/16, and the tiny models' errors are of that order.
constexpr double kFp8CacheTolerance = 0.15;

CommandLine make_fp8_logits_command(const TinyModel& model, const std::filesystem::path& directory) {
  return make_rankwise_command({"logits", directory, "--tokens", join_tokens(model.get_prompt()), "--kv-dtype", "fp8",
                                "--exact", "--dtype", "f32", "--device", "cpu", "-o",
                                model.get_directory() / "logits.npy", "--force"});
}

std::vector<float> run_fp8_logits(const TinyModel& model, const CommandLine& flags = {},
                                  const std::optional<std::filesystem::path>& directory = {}) {
  run_and_get_output(make_fp8_logits_command(model, directory.value_or(model.get_directory())) + flags);
  return read_logits(model.get_directory() / "logits.npy", std::ssize(model.get_prompt()));
}

TEST_CASE("an FP8 cache is near the reference, with the same --exact bits for any ranks, split and prefill") {
  for (const char* name :
       {"llama/plain", "qwen2/late-window", "falcon-alibi/plain", "gpt-oss/plain", "variants/mla/v3"}) {
    CAPTURE(name);
    const TinyModel model(name);
    const std::vector<float> logits = run_fp8_logits(model);
    CHECK(model.compute_max_error(logits) < kFp8CacheTolerance);
    CHECK(model.compute_max_error(logits) > get_logit_tolerance(DType::f32));
    CHECK((logits == run_fp8_logits(model, {"--tp", "3", "--kv-split", "sequence", "--prefill", "5"})));
  }
}

TEST_CASE_METHOD(TinyCli, "a prefix from an FP8 cache gives the reply of a recomputed one") {
  create_file("chat_template.jinja", "{% for message in messages %}{{ message.content }}.{% endfor %}");
  const auto run_second_turn = [&](const CommandLine& flags) {
    const std::string output = run_and_get_output(
        CommandLine{"sh", "-c", R"(printf '%0200d\nb\n' 0 | "$@")", "sh"} +
        make_command("chat", {"-n", "8", "--seed", "1", "--kv-dtype", "fp8", "--exact", "--json"}) + flags);
    return parse_json(output.substr(output.find('\n')));
  };
  const Json cached = run_second_turn({});
  const Json recomputed = run_second_turn({"--no-enable-prefix-caching"});
  CHECK(cached.at("cached_tokens") > recomputed.at("cached_tokens"));
  CHECK(cached.at("tokens") == recomputed.at("tokens"));
}

TEST_CASE_METHOD(TinyCli, "an FP8 cache has half the bytes of a 16-bit one in plan and in bench") {
  const auto get_rank_value = [&](const char* command, const char* kv_dtype, const char* key) {
    const CommandLine flags{"decode:2:70", "--dtype", "bf16", "--kv-dtype", kv_dtype, "--json"};
    return parse_json(run_and_get_output(make_command(command, flags))).at("ranks").at(0).at(key).get<Index>();
  };
  CHECK(2 * get_rank_value("plan", "fp8", "kv_bytes_per_token") ==
        get_rank_value("plan", "auto", "kv_bytes_per_token"));
  CHECK(2 * get_rank_value("bench", "fp8", "kv_bytes") == get_rank_value("bench", "auto", "kv_bytes"));
}

TEST_CASE_METHOD(TinyCli, "an FP8 cache uses the checkpoint's scales, under each name and after shard") {
  const std::vector<float> unscaled = run_fp8_logits(*this);
  store_kv_scales({{"k_scale", {0.03F}}, {"v_scale", {0.07F}}}, R"({"type": "float", "num_bits": 8})");
  const std::vector<float> scaled = run_fp8_logits(*this);
  CHECK((scaled != unscaled));
  CHECK(compute_max_error(scaled) < kFp8CacheTolerance);
  run_and_get_output(make_rankwise_command({"shard", get_directory(), "--tp", "2", "-o", get_path("shards")}));
  CHECK((scaled == run_fp8_logits(*this, {"--tp", "2"}, get_path("shards"))));

  const TinyModel renamed("llama/plain");
  renamed.store_kv_scales({{"k_proj.k_scale", {0.03F}}, {"v_proj.output_scale", {0.07F}}});
  CHECK((scaled == run_fp8_logits(renamed)));
}

TEST_CASE_METHOD(TinyCli, "keys and values beyond the range of an FP8 cache saturate, and give finite logits") {
  store_kv_scales({{"kv_scale", {1e-6F}}});
  const double error = compute_max_error(run_fp8_logits(*this));
  CHECK(std::isfinite(error));
  CHECK(error > kFp8CacheTolerance);
}

TEST_CASE_METHOD(TinyCli, "an FP8 cache rejects unsupported scales and schemes by name") {
  const auto check_rejects = [&](const std::vector<float>& scales, std::string_view scheme,
                                 const std::string& message) {
    const TinyModel model("llama/plain");
    model.store_kv_scales({{"k_scale", scales}}, scheme);
    check_fails(make_fp8_logits_command(model, model.get_directory()), message);
  };
  check_rejects({1, 2, 3}, "null", "k_scale is not a scalar");
  check_rejects({0}, "null", "k_scale is 0");
  check_rejects({1}, R"({"type": "int"})", "must be float");
  check_rejects({1}, R"({"type": "float"})", "v_scale is missing");
}

TEST_CASE_METHOD(TinyCli, "attention that cannot use an FP8 cache is rejected by name") {
  const auto check_rejects = [&](const char* name, const CommandLine& flags, const std::string& feature) {
    const TinyModel model(name);
    check_fails(make_fp8_logits_command(model, model.get_directory()) + flags, "fp8 does not support " + feature);
  };
  check_rejects("variants/linear/gqa", {}, "linear attention");
  check_rejects("variants/low-rank/biases", {}, "low-rank attention");
  check_rejects("llama/plain", {"--sparse-budget", "128"}, "sparse attention");
}

}  // namespace
}  // namespace rankwise::testing
