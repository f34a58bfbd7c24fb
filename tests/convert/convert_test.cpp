#include <fmt/format.h>

#include <catch2/generators/catch_generators.hpp>
#include <cmath>
#include <map>

#include "cli/tiny_cli.hpp"
#include "convert/conversion_plan.hpp"
#include "core/json.hpp"
#include "support/stored_tensors.hpp"

namespace rankwise::testing {
namespace {

namespace fs = std::filesystem;

/// A floating-point checkpoint tensor, converted to f32.
struct Tensor {
  DType type;
  std::vector<Index> shape;
  std::vector<float> values;

  bool operator==(const Tensor&) const = default;
};

std::map<std::string, Tensor> read_float_tensors(const fs::path& directory) {
  const std::map<std::string, DType> types{{"F32", DType::f32}, {"F16", DType::f16}, {"BF16", DType::bf16}};
  std::map<std::string, Tensor> tensors;
  for (const auto& [name, stored] : read_stored_tensors(directory)) {
    if (!types.contains(stored.type)) continue;
    const DType type = types.at(stored.type);
    std::vector<float> values(stored.bytes.size() / get_element_size(type));
    convert_elements(stored.bytes.data(), type, values.data(), DType::f32, std::ssize(values));
    tensors[name] = {type, stored.shape, values};
  }
  return tensors;
}

/// Runs `command` with the output directory `model / name`, and returns that directory.
fs::path run_checkpoint_command(const std::string& command, const fs::path& model, const std::string& name,
                                const CommandLine& flags) {
  run_and_get_output(make_rankwise_command({command, model, "-o", model / name}) + flags);
  return model / name;
}

fs::path convert_checkpoint(const fs::path& model, const CommandLine& flags) {
  return run_checkpoint_command("convert", model, "converted", flags + CommandLine{"--force"});
}

std::vector<float> compute_logits(const fs::path& model,
                                  const std::vector<Token>& tokens = TinyModel::get_default_prompt(),
                                  const CommandLine& flags = {"--dtype", "f32"}) {
  const fs::path file = model / "logits.npy";
  run_and_get_output(make_rankwise_command({"logits", model, "--tokens", join_tokens(tokens), "-o", file, "--force"}) +
                     flags + CommandLine{"--device", "cpu", "--threads", "1"});
  return read_logits(file, std::ssize(tokens));
}

/// Writes the case `name` of tests/data/variants to `directory` as a checkpoint.
fs::path write_variant_checkpoint(const std::string& name, const fs::path& directory) {
  const Json description = read_json("tests/data/variants/" + name + ".json");
  fs::copy(fs::path("tests/data") / description.at("weights"), directory);
  write_file(directory / "config.json", description.at("config").dump());
  return directory;
}

enum class Layout : std::uint8_t { separate, fused, fused_transposed, by_group };

/// The location of layer 1's Q, K and V in a checkpoint. `projection_index` is 0, 1 or 2 for Q, K or V.
struct QkvLocation {
  std::string module;  ///< For `Layout::separate`, {} is replaced by q, k or v.
  Layout layout;
  Index kv_head_count;

  std::string get_tensor_name(int projection_index, const char* suffix) const {
    return fmt::format(fmt::runtime(module), "qkv"[projection_index]) + suffix;
  }

  /// Returns the offset of `head` along the tensor's output axis, in heads.
  Index get_head_index(int projection_index, Index head, Index query_head_count) const {
    const Index group_size = query_head_count / kv_head_count;
    if (layout == Layout::separate) return head;
    if (layout != Layout::by_group) {
      return projection_index == 0 ? head : query_head_count + (projection_index - 1) * kv_head_count + head;
    }
    return projection_index == 0 ? head / group_size * (group_size + 2) + head % group_size
                                 : head * (group_size + 2) + group_size + projection_index - 1;
  }

  /// Returns the weights of `output_count` consecutive outputs.
  std::vector<double> get_output_values(const Tensor& tensor, Index first_output, Index output_count) const {
    const bool transposed = layout == Layout::fused_transposed;
    const Index total_output_count = transposed ? tensor.shape.back() : tensor.shape.front();
    const Index input_count = std::ssize(tensor.values) / total_output_count;
    std::vector<double> values;
    for (Index output = first_output; output < first_output + output_count; ++output) {
      for (Index i = 0; i < input_count; ++i) {
        values.push_back(tensor.values.at(transposed ? i * total_output_count + output : output * input_count + i));
      }
    }
    return values;
  }
};

struct FamilyCase {
  std::string name;
  Index query_head_count;
  Index head_size;
  QkvLocation qkv;
  Index max_latent_dim;  ///< Zero if the family does not support low-rank attention.
  Index pooled_head_count;
  const char* pooled_config;  ///< The config patch; null if no config key expresses the count.
};

std::vector<FamilyCase> list_family_cases() {
  using enum Layout;
  const std::string llama = "model.layers.1.self_attn.{}_proj";
  const std::string gpt2 = "transformer.h.1.attn.c_attn";
  const std::string falcon = "transformer.h.1.self_attention.query_key_value";
  const char* const single_kv_head = R"({"num_key_value_heads": 1})";
  const char* const multi_query = R"({"multi_query": true})";
  return {
      {"llama/plain", 6, 16, {llama, separate, 3}, 48, 1, single_kv_head},
      {"llama-tied-biases/plain", 3, 8, {llama, separate, 1}, 16, 1, single_kv_head},
      {"mistral/window", 4, 16, {llama, separate, 2}, 24, 1, single_kv_head},
      {"qwen2/yarn", 7, 16, {llama, separate, 1}, 24, 1, single_kv_head},
      {"qwen3/plain", 4, 32, {llama, separate, 2}, 24, 1, single_kv_head},
      {"olmo2/plain", 4, 16, {llama, separate, 2}, 0, 1, single_kv_head},
      {"phi3/partial-v5", 4, 16, {"model.layers.1.self_attn.qkv_proj", fused, 2}, 64, 1, single_kv_head},
      {"falcon-grouped/plain", 8, 8, {falcon, by_group, 4}, 64, 2, R"({"num_kv_heads": 2})"},
      {"falcon-mqa/plain", 3, 8, {falcon, by_group, 1}, 16, 1, "{}"},
      {"falcon-alibi/plain", 11, 4, {falcon, by_group, 11}, 44, 1, multi_query},
      {"bigcode-mqa/plain", 2, 12, {gpt2, by_group, 1}, 24, 1, "{}"},
      {"bigcode-per-head/plain", 4, 6, {gpt2, by_group, 4}, 24, 1, multi_query},
      {"bigcode-per-head/plain", 4, 6, {gpt2, by_group, 4}, 24, 2, nullptr},
      {"gpt2/plain", 3, 8, {gpt2, fused_transposed, 3}, 24, 1, nullptr},
      {"gpt2-no-prefix/plain", 2, 12, {"h.1.attn.c_attn", fused_transposed, 2}, 24, 1, nullptr},
      {"neox/plain", 4, 8, {"gpt_neox.layers.1.attention.query_key_value", by_group, 4}, 32, 2, nullptr},
  };
}

/// Returns true if `values` is the elementwise mean of `terms`, rounded to `type`.
bool is_rounded_mean(const std::vector<double>& values, const std::vector<std::vector<double>>& terms, DType type) {
  const int mantissa_bits = type == DType::f32 ? 24 : type == DType::f16 ? 11 : 8;
  for (std::size_t i = 0; i < values.size(); ++i) {
    double mean = 0;
    for (const std::vector<double>& term : terms) mean += term.at(i) / static_cast<double>(terms.size());
    if (std::abs(values[i] - mean) > std::ldexp(std::abs(mean), -mantissa_bits) + 3e-8) {
      return false;  // Half an f16 subnormal.
    }
  }
  return true;
}

Json make_variant_config(Json config, Json variant) {
  variant.update({{"version", 1}, {"family", config["model_type"]}});
  config.merge_patch({{"model_type", "rankwise"}, {"architectures", nullptr}, {"attention_variant", variant}});
  return config;
}

TEST_CASE("a pooled head is the mean of its group, in the family's own layout if its config supports GQA") {
  for (const FamilyCase& family : list_family_cases()) {
    CAPTURE(family.name, family.pooled_head_count);
    const TinyModel model(family.name);
    model.patch_config(R"({"architectures": ["Tiny"]})");
    const fs::path directory =
        convert_checkpoint(model.get_directory(), {"--kv-heads", std::to_string(family.pooled_head_count)});
    Json config = read_json(model.get_directory() / "config.json");
    const QkvLocation& original = family.qkv;
    QkvLocation pooled{original.module, original.layout, family.pooled_head_count};
    if (family.pooled_config != nullptr) {
      config.update(Json::parse(family.pooled_config));
    } else {
      config = make_variant_config(config, {{"kind", "grouped"}, {"kv_heads", family.pooled_head_count}});
      pooled = {"attention.1.{}_proj", Layout::separate, family.pooled_head_count};
    }
    CHECK(serialize_sorted_json(read_json(directory / "config.json")) == serialize_sorted_json(config));

    const auto before = read_float_tensors(model.get_directory());
    const auto after = read_float_tensors(directory);
    for (const char* suffix : {".weight", ".bias"}) {
      for (int projection_index = 0;
           projection_index < 3 && before.contains(original.get_tensor_name(projection_index, suffix));
           ++projection_index) {
        const Tensor& source = before.at(original.get_tensor_name(projection_index, suffix));
        const Tensor& target = after.at(pooled.get_tensor_name(projection_index, suffix));
        const auto get_head_values = [&](const QkvLocation& qkv, const Tensor& tensor, Index head) {
          return qkv.get_output_values(
              tensor, qkv.get_head_index(projection_index, head, family.query_head_count) * family.head_size,
              family.head_size);
        };
        const Index group_size = projection_index == 0 ? 1 : original.kv_head_count / pooled.kv_head_count;
        CHECK(target.type == source.type);
        for (Index head = 0; head < (projection_index == 0 ? family.query_head_count : pooled.kv_head_count); ++head) {
          CAPTURE(suffix, projection_index, head);
          std::vector<std::vector<double>> terms(group_size);
          for (Index i = 0; i < group_size; ++i) terms[i] = get_head_values(original, source, head * group_size + i);
          CHECK(is_rounded_mean(get_head_values(pooled, target, head), terms, target.type));
        }
      }
    }
  }
}

TEST_CASE("OLMo 2's norm of K is pooled with K") {
  const TinyModel model("olmo2/plain");
  const std::string name = "model.layers.1.self_attn.k_norm.weight";
  const std::vector<float> original = read_float_tensors(model.get_directory()).at(name).values;
  const Tensor pooled = read_float_tensors(convert_checkpoint(model.get_directory(), {"--kv-heads", "1"})).at(name);
  REQUIRE(pooled.values.size() == 16);
  CHECK(is_rounded_mean({pooled.values.begin(), pooled.values.end()},
                        {{original.begin(), original.begin() + 16}, {original.begin() + 16, original.end()}},
                        pooled.type));
}

TEST_CASE("the same head count keeps every tensor, and full rank gives the original's logits") {
  for (const FamilyCase& family : list_family_cases()) {
    CAPTURE(family.name);
    const TinyModel model(family.name);
    const fs::path unchanged =
        convert_checkpoint(model.get_directory(), {"--kv-heads", std::to_string(family.qkv.kv_head_count)});
    CHECK((read_float_tensors(unchanged) == read_float_tensors(model.get_directory())));
    CHECK(read_json(unchanged / "config.json") == read_json(model.get_directory() / "config.json"));
    if (family.max_latent_dim == 0) continue;

    const fs::path full = convert_checkpoint(unchanged, {"--kv-rank", std::to_string(family.max_latent_dim)});
    for (const DType type : {DType::f32, DType::f16}) {
      const CommandLine flags{"--dtype", std::string(get_dtype_name(type))};
      CHECK(model.compute_max_error(compute_logits(full, TinyModel::get_default_prompt(), flags)) <
            get_logit_tolerance(type));
    }
  }
}

TEST_CASE("pooling and then factorizing, in one step or in two, gives the pooled model at its full rank") {
  const std::string name = GENERATE("neox/plain", "llama/plain");
  const std::string latent_dim = name == "neox/plain" ? "16" : "32";
  const TinyModel model(name);
  const fs::path pooled = run_checkpoint_command("convert", model.get_directory(), "pooled", {"--kv-heads", "1"});
  const fs::path two_step = convert_checkpoint(pooled, {"--kv-rank", latent_dim});
  const fs::path one_step = convert_checkpoint(model.get_directory(), {"--kv-heads", "1", "--kv-rank", latent_dim});
  CHECK(read_json(one_step / "config.json") == read_json(two_step / "config.json"));
  const std::vector<float> expected = compute_logits(pooled);
  CHECK(compute_relative_error(compute_logits(two_step), expected) < get_logit_tolerance(DType::f32));
  // The one-step conversion does not round the pooled weights.
  CHECK(compute_relative_error(compute_logits(one_step), expected) < get_logit_tolerance(DType::bf16));
}

TEST_CASE("a grouped variant becomes a standard checkpoint when its family's config supports the KV head count") {
  const TinyModel model("bigcode-per-head/plain");
  const fs::path two_step =
      convert_checkpoint(convert_checkpoint(model.get_directory(), {"--kv-heads", "2"}), {"--kv-heads", "1"});
  const fs::path one_step = run_checkpoint_command("convert", model.get_directory(), "direct", {"--kv-heads", "1"});
  CHECK(read_json(two_step / "config.json") == read_json(one_step / "config.json"));
  CHECK(compute_relative_error(compute_logits(two_step), compute_logits(one_step)) < get_logit_tolerance(DType::bf16));
}

TEST_CASE("linear attention combines with pooling in a family without GQA, in one step or in either order") {
  const TinyModel model("neox/plain");
  const CommandLine pool{"--kv-heads", "2"};
  const CommandLine linear{"--attention", "linear"};
  const Json expected =
      make_variant_config(read_json(model.get_directory() / "config.json"), {{"kind", "linear"}, {"kv_heads", 2}});
  const auto tensors = read_float_tensors(convert_checkpoint(model.get_directory(), pool));
  for (const std::vector<CommandLine>& steps :
       {std::vector<CommandLine>{pool + linear}, {pool, linear}, {linear, pool}}) {
    const TinyModel start("neox/plain");
    fs::path directory = start.get_directory();
    for (const CommandLine& step : steps) directory = convert_checkpoint(directory, step);
    CHECK(serialize_sorted_json(read_json(directory / "config.json")) == serialize_sorted_json(expected));
    CHECK((read_float_tensors(directory) == tensors));
  }
}

TEST_CASE("pooling an old-architecture Falcon with parallel attention selects new_decoder_architecture") {
  const TinyModel model("falcon-mqa/plain");
  model.patch_config(R"({"multi_query": false, "hidden_size": 32, "num_attention_heads": 4, "num_kv_heads": 4})");
  Json expected = read_json(model.get_directory() / "config.json");
  expected.update({{"new_decoder_architecture", true}, {"num_ln_in_parallel_attn", 1}, {"num_kv_heads", 2}});
  CHECK(Json::parse(plan_conversion(model.get_directory(), {.kv_head_count = 2}).config_text) == expected);
}

TEST_CASE("calibration preserves the logits of a text with at most latent_dim tokens, unlike uncalibrated SVD") {
  const std::string name = GENERATE("llama/plain", "qwen3/plain", "gpt2/plain", "falcon-grouped/plain");
  CAPTURE(name);
  const TinyModel model(name);
  const std::string text = "two hosts";
  // A repeated token spans one direction. It fills Llama's first calibration window, so that `text` is in the second.
  const std::string padding(name == "llama/plain" ? 64 : 0, 'z');
  if (!padding.empty()) model.patch_config(R"({"max_position_embeddings": 64})");
  write_file(model.get_directory() / "sample", "\xEF\xBB\xBF" + padding + text);
  const std::vector<Token> tokens = Json::parse(
      "[" + run_and_get_output(make_rankwise_command({"tokenize", model.get_directory(), "-p", text})) + "]");
  REQUIRE(tokens.size() <= 10);

  const std::vector<float> expected = compute_logits(model.get_directory(), tokens);
  const auto compute_logit_error = [&](const CommandLine& flags) {
    return compute_relative_error(
        compute_logits(convert_checkpoint(model.get_directory(), CommandLine{"--kv-rank", "10"} + flags), tokens),
        expected);
  };
  CHECK(compute_logit_error({"--calibration", model.get_directory() / "sample"}) < compute_logit_error({}) / 10);
}

TEST_CASE_METHOD(TinyCli, "convert records the variant, and copies the tokenizer and linear attention's weights") {
  patch_config(R"({"architectures": ["LlamaForCausalLM"]})");
  const Json config = read_json(get_path("config.json"));
  const CommandResult linear = run_process(
      make_rankwise_command({"convert", get_directory(), "--attention", "linear", "-o", get_path("linear")}));
  CHECK(linear.output == get_path("linear") + "\n");
  CHECK_THAT(linear.errors, ContainsSubstring("needs uptraining"));
  CHECK(read_json(get_path("linear/config.json")) == make_variant_config(config, {{"kind", "linear"}}));
  CHECK((read_float_tensors(get_path("linear")) == read_float_tensors(get_directory())));
  CHECK(read_file(get_path("linear/tokenizer.json")) == read_file(get_path("tokenizer.json")));

  const fs::path chunked = convert_checkpoint(get_path("linear"), {"--attention", "linear", "--chunk", "16"});
  Json pooled = make_variant_config(config, {{"kind", "linear"}, {"chunk", 16}});
  pooled["num_key_value_heads"] = 1;
  const Json actual = read_json(convert_checkpoint(chunked, {"--kv-heads", "1"}) / "config.json");
  CHECK(serialize_sorted_json(actual) == serialize_sorted_json(pooled));
  CHECK(read_json(convert_checkpoint(get_directory(), {"--kv-rank", "8", "--half-rank-from", "30"}) / "config.json") ==
        make_variant_config(config, {{"kind", "low_rank"}, {"kv_rank", 8}, {"half_rank_from", 30}}));
}

TEST_CASE_METHOD(TinyCli, "a sharded, gated checkpoint converts like the original, and keeps its head gates") {
  const CommandLine flags{"--kv-heads", "1"};
  const auto expected = read_float_tensors(convert_checkpoint(get_directory(), flags));
  patch_config(R"({"head_gates": [[1, 1, 0, 0, 1, 0], [0, 0, 0, 0, 0, 0]]})");
  const fs::path from_shards =
      convert_checkpoint(run_checkpoint_command("shard", get_directory(), "shards", {"--tp", "2"}), flags);
  CHECK((read_float_tensors(from_shards) == expected));
  CHECK(read_json(from_shards / "config.json")["head_gates"] == read_json(get_path("config.json"))["head_gates"]);
}

TEST_CASE("gated, converted and MLA models shard and merge bit for bit, and run from the rank files alone") {
  const std::string name = GENERATE("gates/uneven", "gates/whole-layer", "gates/last-layer", "grouped/gpt2",
                                    "dynamic-rank/key-norm", "linear/pooled", "mla/v3");
  CAPTURE(name);
  const TemporaryDirectory scratch;
  const fs::path model = write_variant_checkpoint(name, scratch.get_path() / "model");
  const fs::path shards = run_checkpoint_command(
      "shard", run_checkpoint_command("shard", model, "three", {"--tp", "3"}), "two", {"--tp", "2"});
  CHECK((read_float_tensors(run_checkpoint_command("merge", shards, "whole", {})) == read_float_tensors(model)));

  CHECK(fs::remove(shards / "unused.safetensors") == name.starts_with("gates"));
  const std::vector<Token> tokens{5, 149, 70};
  const std::vector<float> expected = compute_logits(model, tokens, {"--exact"});
  for (const char* tp_size : {"1", "2"}) {
    CHECK((compute_logits(shards, tokens, {"--exact", "--tp", tp_size}) == expected));
  }
}

TEST_CASE_METHOD(TinyCli, "an unsupported conversion is rejected and leaves no output directory") {
  const auto check_rejected = [&](const fs::path& model, const CommandLine& flags, const std::string& message) {
    check_fails(make_rankwise_command({"convert", model, "-o", get_path("out")}) + flags, message);
    CHECK_FALSE((fs::exists(get_path("out")) || fs::exists(get_path("out.rankwise-partial"))));
  };
  const CommandLine linear{"--attention", "linear"};
  const fs::path low_rank = run_checkpoint_command("convert", get_directory(), "low-rank", {"--kv-rank", "8"});
  check_rejected(low_rank, {"--kv-heads", "1"}, "latent already");
  check_rejected(run_checkpoint_command("convert", get_directory(), "linear", linear), {"--kv-rank", "8"},
                 "has linear attention");
  check_rejected(write_variant_checkpoint("mla/v3", get_path("mla")), {"--kv-heads", "1"}, "latent already");
  check_rejected(TinyModel("mistral/window").get_directory(), linear, "window");
  check_rejected(TinyModel("olmo2/plain").get_directory(), {"--kv-rank", "8"}, "norm");
  check_rejected(TinyModel("llama/dynamic-v5").get_directory(), {"--kv-rank", "8"}, "dynamic");
  check_fails(CommandLine{"sh", "-c", R"(ulimit -f 40 && exec "$@")", "sh"} +
                  make_rankwise_command({"convert", get_directory(), "--kv-heads", "1", "-o", get_path("out")}),
              "File too large");

  std::string weights = read_file(get_path("model.safetensors"));
  const std::size_t start = weights.rfind("}}", weights.size() / 16) + 16;
  create_file("model.safetensors", weights.replace(start, std::string::npos, weights.size() - start, '\xFF'));
  check_rejected(get_directory(), {"--kv-rank", "8"}, "not finite");

  fs::remove(get_path("model.safetensors"));  // The remaining checks run before the weights are opened.
  check_rejected(get_directory(), {}, "nothing to convert");
  check_rejected(get_directory(), {"--kv-heads", "2"}, "choose from 1, 3");
  check_rejected(get_directory(), {"--kv-heads", "6"}, "choose from 1, 3");
  check_rejected(get_directory(), {"--kv-rank", "50"}, "full rank of K and V, 48");
  check_rejected(get_directory(), {"--kv-rank", "34", "--kv-heads", "1"}, "full rank of K and V, 32");
  check_rejected(get_directory(), {"--kv-rank", "7"}, "kv_rank");
  check_rejected(get_directory(), {"--kv-rank", "6", "--half-rank-from", "9"}, "kv_rank");
  check_rejected(get_directory(), linear + CommandLine{"--kv-rank", "8"}, "excludes");
  check_rejected(get_directory(), {"--kv-heads", "1", "--calibration", get_path("config.json")}, "requires --kv-rank");
  check_rejected(get_directory(), {"--kv-rank", "8", "--calibration", create_file("empty", "")}, "needs two or more");
}

}  // namespace
}  // namespace rankwise::testing
