#include <catch2/catch_test_macros.hpp>
#include <catch2/matchers/catch_matchers_string.hpp>
#include <fstream>
#include <ranges>
#include <set>

#include "core/json.hpp"
#include "models/registry.hpp"
#include "support/tiny_model.hpp"

namespace rankwise::testing {
namespace {

using Catch::Matchers::ContainsSubstring;

ModelSpec read_patched_spec(const char* name, const char* changes = "{}") {
  const TinyModel model(name);
  model.patch_config(changes);
  return read_model_spec(model.get_directory());
}

TEST_CASE("an unsupported setting that changes the result is rejected by name") {
  struct InvalidConfig {
    const char* model;
    const char* changes;
    const char* message;
  };
  for (const auto& [model, changes, message] : std::initializer_list<InvalidConfig>{
           {"llama/plain", R"({"is_causal": false})", "is_causal"},
           {"llama/plain", R"({"sliding_window": 8})", "sliding_window"},
           {"llama/plain", R"({"attention_chunk_size": 8})", "attention_chunk_size"},
           {"llama/plain", R"({"per_layer_config": {"0": {"rms_norm_eps": 1}}})", "per_layer_config"},
           {"llama/plain", R"({"partial_rotary_factor": 0.5})", "partial_rotary_factor"},
           {"llama/plain", R"({"hidden_act": "mish"})", "hidden_act"},
           {"llama/plain", R"({"num_key_value_heads": 4})", "6 query heads cannot be grouped over 4"},
           {"llama/plain", R"({"num_attention_heads": 2000000001})", "limit"},
           {"llama/plain", R"({"head_dim": 400000000})", "limit"},
           {"llama/plain", R"({"num_hidden_layers": 0})", "num_hidden_layers"},
           {"llama/plain", R"({"rope_parameters": {"rope_type": "axial"}})", "axial"},
           {"llama/plain", R"({"rope_parameters": {"full_attention": {"rope_theta": 5}}})", "full_attention"},
           {"llama/plain", R"({"rope_scaling": {"type": "linear"}})", "lacks \"factor\""},
           {"phi3/longrope-v4", R"({"rope_scaling": {"long_factor": [1, 2]}})", "6 positive numbers"},
           {"phi3/longrope-v4", R"({"original_max_position_embeddings": 1})", "non-finite"},
           {"phi3/plain", R"({"partial_rotary_factor": 2})", "partial_rotary_factor"},
           {"gpt2/plain", R"({"add_cross_attention": true})", "add_cross_attention"},
           {"gpt2/plain", R"({"n_head": 5})", "n_head"},
           {"mistral/plain", R"({"layer_types": ["full_attention", "sliding_attention"]})", "layer_types"},
           {"qwen2/plain", R"({"layer_types": ["full_attention", "sliding_attention"]})", "layer_types"},
           {"qwen3/plain", R"({"layer_types": ["full_attention", "linear_attention"]})", "layer_types"},
           {"olmo2/plain", R"({"sliding_window": 8})", "sliding_window"},
           {"gemma3/plain", R"({"final_logit_softcapping": 30})", "final_logit_softcapping"},
           {"gemma3/plain", R"({"attn_logit_softcapping": 50})", "attn_logit_softcapping"},
           {"gemma3/plain", R"({"use_bidirectional_attention": true})", "use_bidirectional_attention"},
           {"gemma3/plain", R"({"rope_parameters": {"rope_theta": 5}})", "full_attention"},
           {"gemma3/plain", R"({"layer_types": ["full_attention", "sliding_attention"]})", "for layer 2"},
           {"gemma4/plain", R"({"hidden_size_per_layer_input": 256})", "hidden_size_per_layer_input"},
           {"gemma4/plain", R"({"num_kv_shared_layers": 1})", "num_kv_shared_layers"},
           {"gemma4/plain", R"({"use_bidirectional_attention": "all"})", "use_bidirectional_attention"},
           {"gemma4/plain", R"({"per_layer_config": {"0": {"intermediate_size": 8}}})", "intermediate_size"},
           {"gemma4/plain", R"({"per_layer_config": {"last": {"head_dim": 8}}})", "layer index"},
           {"gemma4/plain", R"({"rope_parameters": {"rope_theta": 5}})", "full_attention"},
           {"gemma4/plain", R"({"attention_variant": {"version": 1, "kind": "grouped"}})", "value norm"},
           {"gpt-oss/plain", R"({"attention_variant": {"version": 1, "kind": "linear"}})", "sinks"},
           {"gpt-oss/plain", R"({"swiglu_limit": -1})", "swiglu_limit"},
           {"gemma3-wrapper/plain", R"({"text_config": {"is_causal": false}})", "is_causal"},
           {"mistral3/plain", R"({"text_config": {"model_type": "mistral4"}})", "mistral4"},
           {"mistral3/plain", R"({"text_config": null})", "text_config"},
           {"ministral3/plain", R"({"text_config": {"rope_parameters": {"llama_4_scaling_beta": -1}}})", "llama_4"},
           {"qwen3.5/plain", R"({"text_config": {"layer_types": ["sliding_attention"]}})", "layer_types"},
           {"qwen3.5/plain", R"({"text_config": {"linear_num_key_heads": 4}})", "linear_num_key_heads"},
           {"qwen3.5/plain", R"({"text_config": {"linear_key_head_dim": 512}})", "linear_key_head_dim"},
           {"qwen3.5/plain", R"({"text_config": {"hidden_act": "gelu"}})", "hidden_act"},
           {"qwen3.5/plain", R"({"text_config": {"attn_output_gate": false}})", "attn_output_gate"},
           {"qwen3.5/plain", R"({"head_gates": [[1]]})", "Gated DeltaNet"},
           {"qwen3.5-moe-text/plain", R"({"mlp_only_layers": [0]})", "mlp_only_layers"},
           {"falcon-grouped/plain", R"({"parallel_attn": false})", "parallel_attn"},
           {"neox/plain", R"({"num_attention_heads": 2, "hidden_size": 24, "rotary_pct": 1})", "multiples of 8"},
       }) {
    CHECK_THROWS_WITH(read_patched_spec(model, changes), ContainsSubstring(message));
  }
  CHECK(read_patched_spec("llama/plain", R"({"sliding_window": 1024})").layers[0].attention.window == 0);
}

/// Returns everything in a spec that config.json determines, in a form that can be compared.
Json summarize_spec(const ModelSpec& spec) {
  Json summary{{"context", spec.max_context_length},

               {"embedding_scale", spec.embedding_scale},
               {"epsilon", spec.final_norm.epsilon}};
  for (const DecoderLayerSpec& layer : spec.layers) {
    summary["blocks"].push_back({layer.attention.scale, layer.attention.window, layer.attention.alibi,
                                 layer.mlp.activation, layer.attention.rope.frequencies, layer.attention.rope.scale,
                                 layer.has_parallel_residual});
    if (!layer.moe) continue;
    const RoutingRule& rule = layer.moe->routing;
    summary["routing"].push_back(
        {rule.top_k, rule.scoring, rule.normalizes, rule.scale, rule.group_count, rule.selected_group_count});
    if (const auto& scaling = layer.attention.query_scaling) {
      summary["query_scaling"] = {scaling->beta, scaling->interval};
    }
  }
  for (const WeightSpec& weight : spec.list_weights()) {
    for (const TensorSegment& segment : weight.segments) summary["shapes"][segment.tensor] = segment.shape;
  }
  return summary;
}

TEST_CASE("an absent config key has the family's default in transformers") {
  std::ifstream file("tests/data/models/defaults.jsonl");
  REQUIRE(file.is_open());
  for (std::string line; std::getline(file, line);) {
    const Json configs = Json::parse(line);
    INFO(configs[0].dump());
    const Json minimal = summarize_spec(read_model_spec(Config(configs[0], "minimal")));
    const Json complete = summarize_spec(read_model_spec(Config(configs[1], "complete")));
    CHECK((minimal == complete));
  }
  // Phi-3's top-level default overrides the value in rope_parameters.
  CHECK(read_patched_spec("phi3/longrope-v5", R"({"original_max_position_embeddings": null})")
            .layers[0]
            .attention.rope.original_length == 4096);
}

TEST_CASE("kimi_k2 is an alias of deepseek_v3") {
  CHECK((summarize_spec(read_patched_spec("deepseek-v3-moe/plain", R"({"model_type": "kimi_k2"})")) ==
         summarize_spec(read_patched_spec("deepseek-v3-moe/plain"))));
}

TEST_CASE("a multimodal wrapper takes its dtype and stop tokens from text_config, unless it has its own") {
  const TinyModel model("mistral3/plain");
  model.patch_config(R"({"text_config": {"dtype": "float16", "eos_token_id": 7}})");
  CHECK(read_model_spec(model.get_directory()).dtype == DType::f16);
  CHECK(read_stop_tokens(model.get_directory()) == std::vector<Token>{7});
  model.patch_config(R"({"torch_dtype": "bfloat16", "eos_token_id": [1, 106]})");
  CHECK(read_model_spec(model.get_directory()).dtype == DType::bf16);
  CHECK(read_stop_tokens(model.get_directory()) == std::vector<Token>{1, 106});
}

TEST_CASE("a model whose layers have different heads has no common attention") {
  const ModelSpec spec = read_patched_spec("gemma4/plain");
  const std::vector<AttentionClass> classes = spec.list_attention_classes();
  REQUIRE(classes.size() == 2);
  CHECK(classes.front().layer_indices == std::vector<Index>{0, 1});
  CHECK(classes.back().attention->heads.get_global_heads().key_size == 16);
  CHECK_THROWS_WITH(spec.get_common_attention(), ContainsSubstring("layers 0 and 2 differ"));
}

TEST_CASE("each distinct window has its own cache groups") {
  const auto read_windows = [](const char* name, const char* changes = "{}") {
    const KvCacheLayout layout = read_patched_spec(name, changes).get_cache_layout();
    return layout.groups.specs | std::views::transform(&KvCacheSpec::window) | std::ranges::to<std::set>();
  };
  using Windows = std::set<Index>;
  CHECK(read_windows("mistral/window") == Windows{9});
  CHECK(read_windows("mistral/plain") == Windows{0});
  CHECK(read_windows("mistral/plain", R"({"sliding_window": null})") == Windows{4096});  // The patch removes the key.
  CHECK(read_windows("gemma3/plain") == Windows{0, 9});
  CHECK(read_windows("qwen2/late-window") == Windows{0, 9});
  CHECK(read_windows("qwen2/late-window", R"({"max_window_layers": 0})") == Windows{9});
}

TEST_CASE("RoPE scaling extends the context beyond max_position_embeddings") {
  CHECK(read_patched_spec("llama/plain").max_context_length == 1024);
  CHECK(read_patched_spec("llama/linear-v4").max_context_length == 4096);
  CHECK(read_patched_spec("gemma3/rope-v4").max_context_length == 1024);  // Its sliding layers are not scaled.
  CHECK(read_patched_spec("llama/dynamic-v5").max_context_length == 128);
  CHECK(read_patched_spec("llama/yarn-v4", R"({"max_position_embeddings": 32})").max_context_length == 1024);
}

TEST_CASE("the shards cover each stored element once, except norms, biases and replicated KV heads") {
  for (const char* name : {"llama/plain", "llama-tied-biases/plain", "phi3/plain", "gpt2/plain", "olmo2/plain",
                           "qwen3/plain", "bigcode-mqa/plain", "neox/plain", "falcon-grouped/plain"}) {
    const ModelSpec spec = read_patched_spec(name);
    for (int tp_size = 1; tp_size <= 9; ++tp_size) {
      std::map<std::string, std::vector<int>> owner_counts;
      std::map<std::string, std::vector<int>> max_owner_counts;
      for (const WeightSpec& weight : spec.list_weights()) {
        for (const TensorSegment& segment : weight.segments) {
          const Index width = weight.is_vector() ? 1 : segment.shape.back();
          const auto limit = static_cast<int>(segment.sharding ? segment.sharding->group_size : tp_size);
          owner_counts[segment.tensor].resize(segment.shape.front() * width);
          max_owner_counts[segment.tensor].resize(segment.shape.front() * width);
          for (int rank = 0; rank < tp_size; ++rank) {
            for (const SliceCopy& copy : plan_weight({{segment}}, {rank, tp_size}).copies) {
              for (Index i = 0; i < copy.source.rows.size() * copy.source.columns.size(); ++i) {
                const Index row = copy.source.rows.begin + i / copy.source.columns.size();
                const Index index = row * width + copy.source.columns.begin + i % copy.source.columns.size();
                ++owner_counts[segment.tensor].at(index);
                max_owner_counts[segment.tensor].at(index) = limit;
              }
            }
          }
        }
      }
      for (const auto& [tensor, counts] : owner_counts) {
        INFO(name << " " << tensor << " at tp " << tp_size);
        CHECK(std::ranges::min(counts) >= 1);
        CHECK(std::ranges::equal(counts, max_owner_counts[tensor], std::less_equal{}));
      }
    }
  }
}

}  // namespace
}  // namespace rankwise::testing
