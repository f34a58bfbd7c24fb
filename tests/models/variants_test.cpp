// Compares the attention variants with the float64 references in tests/data/variants.

#include <catch2/catch_test_macros.hpp>
#include <catch2/matchers/catch_matchers_string.hpp>

#include "models/compute_logits.hpp"

namespace rankwise::testing {
namespace {

LoadOptions make_single_thread_options(Device device, DType type) {
  return {{.device = device, .thread_count = 1}, type};
}

void check_against_reference(const TinyModel& files, const Logits& logits, DType type) {
  CHECK(files.compute_max_error(logits) < get_logit_tolerance(type));
}

/// Returns a JSON merge patch that adds an attention variant to a config of `family`.
std::string make_variant_patch(std::string_view family, std::string_view settings) {
  return fmt::format(R"({{"model_type": "rankwise", "attention_variant": {{"version": 1, "family": "{}", {}}}}})",
                     family, settings);
}

DEVICE_TEST("every variant gives its reference's logits through prefill, decode and both, in every type", "") {
  for (const std::string& name : TinyModel::list_variant_names()) {
    const TinyModel files(name);
    const Index length = std::ssize(files.get_prompt());
    for (const DType type : kDTypes) {
      CAPTURE(name, get_dtype_name(type));
      const auto runs = compute_logits(files, make_single_thread_options(device, type), files.get_sparse_budget(),
                                       {length, 0, length * 2 / 3});
      for (const Logits& logits : runs) check_against_reference(files, logits, type);
      if (type == DType::f32) CHECK(compute_relative_error(runs[1], runs[0]) < get_logit_tolerance(type));
    }
  }
}

DEVICE_TEST("every variant gives its reference's logits when sharded", "[.][ranks]") {
  for (const std::string& name : TinyModel::list_variant_names()) {
    CAPTURE(name);
    const TinyModel files(name);
    const Index prefill = std::ssize(files.get_prompt()) - 13;  // Decodes 2 or 3 rows that have a reference.
    for (const Logits& logits :
         compute_logits(files, make_single_thread_options(device, DType::f32), files.get_sparse_budget(), {prefill})) {
      check_against_reference(files, logits, DType::f32);
    }
  }
}

DEVICE_TEST("the variants match their references on 2, 3 and 4 ranks", "") {
  for (const int rank_count : {2, 3, 4}) run_on_ranks(device, rank_count);
}

DEVICE_TEST("a budget that covers the context gives dense attention's logits", "") {
  for (const char* name : {"variants/sparse/gqa", "variants/sparse/window", "variants/sparse/alibi",
                           "variants/sparse/dynamic-rank", "variants/sparse/mla"}) {
    CAPTURE(name);
    const TinyModel files(name);
    const auto compute_with_budget = [&](std::optional<Index> budget) {
      return compute_logits(files, make_single_thread_options(device, DType::f32), budget, {440}).front();
    };
    const Logits dense = compute_with_budget(std::nullopt);
    CHECK(compute_relative_error(compute_with_budget(512), dense) < get_logit_tolerance(DType::f32));
    CHECK(compute_relative_error(compute_with_budget(256), dense) > get_logit_tolerance(DType::f32));
  }
}

DEVICE_TEST("head gates that prune nothing give the original logits", "") {
  for (const auto& [name, changes] : {
           std::pair{"gpt2/plain", R"({"head_gates": [[1, 0.1, 0.5], [0.2, 7, 0.11]]})"},
           std::pair{"olmo2/plain", R"({"head_gates": [[1, 1, 1, 1], [0.3, 0.3, 0.3, 0.3]]})"},
           std::pair{"neox/plain", R"({"head_gates": [[0, 0, 0, 0], [0, 0, 1, 0]], "head_gate_threshold": 0})"},
       }) {
    CAPTURE(name);
    const TinyModel files(name);
    files.patch_config(changes);
    check_against_reference(
        files, compute_logits(files, make_single_thread_options(device, DType::f32), {}, {40}).front(), DType::f32);
  }
}

TEST_CASE("an LM head that only the multimodal wrapper ties is the embedding if none is stored") {
  const TinyModel files("ministral3/plain");
  const auto run = [&] { return compute_logits(files, make_single_thread_options(Device::cpu, DType::f32), {}, {40}); };
  files.patch_config(R"({"text_config": {"tie_word_embeddings": false}})");
  check_against_reference(files, run().front(), DType::f32);
  files.patch_config(R"({"tie_word_embeddings": false})");
  CHECK_THROWS_WITH(run(), Catch::Matchers::ContainsSubstring("lm_head.weight is missing"));
}

TEST_CASE("an unsupported variant is rejected by name") {
  struct InvalidVariant {
    const char* model;
    std::string changes;
    const char* message;
    std::optional<Index> sparse_budget;
  };
  const auto make_settings_patch = [](std::string_view settings) {
    return fmt::format(R"({{"attention_variant": {}}})", settings);
  };
  constexpr std::string_view kLinear = R"("kind": "linear")";
  constexpr std::string_view kLowRank = R"("kind": "low_rank", "kv_rank": 8)";
  for (const InvalidVariant& invalid : std::initializer_list<InvalidVariant>{
           {"llama/plain", R"({"model_type": "rankwise"})", "attention_variant"},
           {"variants/linear/gqa", make_settings_patch(R"({"version": 2})"), "newer rankwise"},
           {"variants/linear/gqa", make_settings_patch(R"({"family": "mamba"})"), "mamba"},
           {"variants/linear/gqa", make_settings_patch(R"({"kind": "hyena"})"), "hyena"},
           {"variants/linear/gqa", make_settings_patch(R"({"chunk": 0})"), "chunk"},
           {"variants/linear/gqa", make_settings_patch(R"({"kv_rank": 8})"), "kv_rank"},
           {"variants/grouped/gpt2", make_settings_patch(R"({"kv_heads": 3})"),
            "4 query heads cannot be grouped over 3"},
           {"variants/grouped/gpt2", make_settings_patch(R"({"half_rank_from": 64})"), "half_rank_from"},
           {"variants/low-rank/biases", make_settings_patch(R"({"kv_rank": null})"), "kv_rank"},
           {"variants/low-rank/biases", make_settings_patch(R"({"kv_rank": 7})"), "multiple of 2"},
           {"variants/dynamic-rank/biases", make_settings_patch(R"({"kv_rank": 10})"), "multiple of 4"},
           {"olmo2/plain", make_variant_patch("olmo2", kLowRank), "OLMo 2"},
           {"llama/dynamic-v5", make_variant_patch("llama", kLowRank), "dynamic RoPE"},
           {"variants/mla/v3", make_variant_patch("deepseek_v3", kLowRank), "MLA"},
           {"variants/mla/v2", make_variant_patch("deepseek_v2", kLinear), "MLA"},
           {"mistral/window", make_variant_patch("mistral", kLinear), "sliding window"},
           {"falcon-alibi/plain", make_variant_patch("falcon", kLinear), "ALiBi"},
           {"gpt2/plain", R"({"head_gates": [[1, 1, 1]]})", "2 lists of 3 numbers"},
           {"gpt2/plain", R"({"head_gates": [[1, 1, 1], [1, 1]]})", "2 lists of 3 numbers"},
           {"gpt2/plain", R"({"head_gates": [[1, 1, 1], [1, 1, "1"]]})", "head_gates"},
           {"olmo2/plain", R"({"head_gates": [[1, 1, 1, 1], [1, 0, 1, 1]]})", "norm over all heads"},

           {"variants/mla/v3", R"({"num_key_value_heads": 2})", "num_key_value_heads"},
           {"llama/plain", "{}", "128 or more", 127},
           {"variants/linear/gqa", "{}", "needs softmax", 256},
       }) {
    CAPTURE(invalid.model, invalid.changes);
    const TinyModel files(invalid.model);
    files.patch_config(invalid.changes);
    CHECK_THROWS_WITH(
        compute_logits(files, make_single_thread_options(Device::cpu, DType::f32), invalid.sparse_budget, {0}),
        Catch::Matchers::ContainsSubstring(invalid.message));
  }
}

}  // namespace
}  // namespace rankwise::testing
