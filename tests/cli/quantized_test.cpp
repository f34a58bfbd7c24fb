// Each quantized checkpoint has a twin with the dequantized weights in f32, which this file computes by itself.

#include <fmt/format.h>

#include <cmath>
#include <tuple>

#include "cli/tiny_cli.hpp"
#include "support/quantized_tensors.hpp"

namespace rankwise::testing {
namespace {

namespace fs = std::filesystem;

class QuantizedModel {
 public:
  /// Replaces each matrix of the decoder layers with random codes and scales, unless its name contains `dense_name`.
  QuantizedModel(const std::string& name, const PublishedFormat& format, const std::string& dense_name = "none")
      : quantized(name), twin(name), tensors(read_stored_tensors(quantized.get_directory())) {
    Random random(1);
    StoredTensors twin_tensors = tensors;
    for (auto& [tensor, dense] : twin_tensors) {
      if (dense.shape.size() != 2 || !tensor.contains("layers.") || tensor.contains(dense_name)) continue;
      dense = make_f32_tensor(dense.shape, store_random_weight(tensors, tensor, dense.shape, format, random));
    }
    write_stored_tensors(twin.get_directory(), twin_tensors);
    write_stored_tensors(quantized.get_directory(), tensors);
    quantized.patch_config(fmt::format(R"({{"quantization_config": {}}})", format.config));
  }

  TinyModel quantized;
  TinyModel twin;
  StoredTensors tensors;
};

PublishedFormat make_channel_int8() { return make_compressed_tensors(Storage::int8, "channel", 1, 0); }

constexpr Index kTokenCount = 6;

CommandLine make_logits_command(const fs::path& model, int tp_size) {
  return make_rankwise_command({"logits", model, "--tokens", "5,149,70,3,64,128", "--prefill", "4", "--device", "cpu",
                                "--tp", std::to_string(tp_size), "-o", model / "logits.npy", "--force"});
}

std::vector<float> run_logits(const fs::path& model, int tp_size, const CommandLine& flags = {"--dtype", "f32"}) {
  run_and_get_output(make_logits_command(model, tp_size) + flags);
  return read_logits(model / "logits.npy", kTokenCount);
}

void check_matches_twin(const QuantizedModel& model, std::initializer_list<int> tp_sizes) {
  const std::vector<float> expected = run_logits(model.twin.get_directory(), 1);
  for (const int tp_size : tp_sizes) {
    CAPTURE(tp_size);
    CHECK(compute_relative_error(run_logits(model.quantized.get_directory(), tp_size), expected) <
          get_logit_tolerance(DType::f32));
  }
}

Index get_weight_bytes(const fs::path& model, const CommandLine& command) {
  const CommandLine arguments =
      CommandLine{command.front(), model, "--dtype", "f32", "--json"} + CommandLine(command.begin() + 1, command.end());
  return parse_json(run_and_get_output(make_rankwise_command(arguments)))["ranks"][0]["weight_bytes"].get<Index>();
}

TEST_CASE("each quantization scheme gives the logits of its dequantized weights") {
  for (const PublishedFormat& format :
       {make_block_fp8(), make_channel_int8(), make_compressed_tensors(Storage::w4a16, "group", 1, 32),
        make_compressed_tensors(Storage::nvfp4, "tensor_group", 1, 16), make_awq(40), make_gptq(16, true)}) {
    CAPTURE(format.config);
    check_matches_twin(QuantizedModel("llama/plain", format), {1, 4});
  }
}

TEST_CASE("fused, concatenated, pruned and partly dense weights, and experts, load quantized at any tp_size") {
  for (const PublishedFormat& format : {make_block_fp8(), make_gptq(16, true)}) {
    for (const char* name : {"phi3/plain", "neox/plain", "variants/mla/v3", "variants/gates/low-rank"}) {
      CAPTURE(name, format.config);
      check_matches_twin(QuantizedModel(name, format), {3});
    }
  }
  check_matches_twin(QuantizedModel("llama/plain", make_awq(40), "k_proj"), {7});
  check_matches_twin(QuantizedModel("qwen3-moe/plain", make_awq(16), "gate.weight"), {2});
}

TEST_CASE("a quantized model has the same --exact logits at every tp_size, and after shard and merge") {
  for (const PublishedFormat& format : {make_block_fp8(), make_gptq(16, true)}) {
    CAPTURE(format.config);
    const QuantizedModel model("llama/plain", format);
    const fs::path& directory = model.quantized.get_directory();
    const CommandLine exact{"--exact", "--dtype", "bf16"};
    const std::vector<float> expected = run_logits(directory, 1, exact);
    CHECK((run_logits(directory, 5, exact) == expected));

    run_and_get_output(make_rankwise_command({"shard", directory, "--tp", "3", "-o", directory / "shards"}));
    run_and_get_output(make_rankwise_command({"merge", directory / "shards", "-o", directory / "merged"}));
    CHECK((read_stored_tensors(directory / "merged") == model.tensors));
    for (const int tp_size : {2, 3}) CHECK((run_logits(directory / "shards", tp_size, exact) == expected));
  }
}

TEST_CASE("--quantize approximates the model, and convert saves the codes that it has at any tp_size") {
  const TemporaryDirectory output;
  for (const auto& [name, mode, max_error] : {std::tuple{"llama/plain", "fp8", 0.2},
                                              {"llama-tied-biases/plain", "int4", 0.5},
                                              {"neox/plain", "int8", 0.05},
                                              {"mixtral/plain", "int8", 0.05},
                                              {"mistral3/plain", "int4", 0.5}}) {
    CAPTURE(name, mode);
    const TinyModel model(name);
    const fs::path& directory = model.get_directory();
    const CommandLine exact{"--exact", "--dtype", "f32"};
    const std::vector<float> logits = run_logits(directory, 3, exact + CommandLine{"--quantize", mode});
    const double error = compute_relative_error(logits, run_logits(directory, 1));
    CHECK((1e-3 < error && error < max_error));

    const fs::path converted = output.get_path() / directory.filename();
    run_and_get_output(make_rankwise_command({"convert", directory, "--quantize", mode, "-o", converted}));
    CHECK((run_logits(converted, 1, exact) == logits));
    CHECK(get_weight_bytes(converted, {"plan"}) == get_weight_bytes(directory, {"plan", "--quantize", mode}));
  }
}

TEST_CASE("plan and bench count the codes and the scales") {
  const CommandLine bench{"bench", "decode:1:1", "--random-weights", "--device", "cpu"};
  const QuantizedModel model("llama/plain", make_channel_int8());
  const fs::path& dense = model.twin.get_directory();
  // Each of two layers has Q, K, V, gate and up rows of 48 values, and 48 rows of O (96 values) and of down (136).
  constexpr Index kProjectionRowCount = 2 * (96 + 48 + 48 + 2 * 136);
  constexpr Index kCodeCount = 48 * (kProjectionRowCount + 2 * (96 + 136));
  const Index other_bytes = get_weight_bytes(dense, {"plan"}) - 4 * kCodeCount;
  const Index int8_bytes = other_bytes + kCodeCount + 4 * (kProjectionRowCount + 2 * (48 + 48));
  CHECK(get_weight_bytes(model.quantized.get_directory(), {"plan"}) == int8_bytes);
  CHECK(get_weight_bytes(model.quantized.get_directory(), bench) == int8_bytes);

  // The groups have 16, 32 and 8 values, and the LM head is in int8.
  constexpr Index kGroupCount = kProjectionRowCount * 3 + 2 * 48 * (3 + 17);
  const Index int4_bytes = other_bytes + kCodeCount / 2 + 2 * kGroupCount - kTinyVocabSize * (3 * 48 - 4);
  CHECK(get_weight_bytes(dense, {"plan", "--quantize", "int4"}) == int4_bytes);
  CHECK(get_weight_bytes(dense, bench + CommandLine{"--quantize", "int4"}) == int4_bytes);
}

TEST_CASE_METHOD(TinyCli, "an unsupported quantization scheme is rejected by name") {
  const std::string config = read_file(get_path("config.json"));
  for (const auto& [patch, message] : std::initializer_list<std::pair<const char*, const char*>>{
           {R"({"quant_method": "hqq"})", "\"hqq\""},
           {R"({"quant_method": "gptq", "format": null, "bits": 3})", "\"bits\" to 3"},
           {R"({"quant_method": "gptq", "format": "marlin"})", "\"marlin\""},
           {R"({"quant_method": "gptq", "format": null, "dynamic": {"+:.*": {"bits": 8}}})", "\"dynamic\""},
           {R"({"quant_method": "awq", "version": "gemv"})", "\"gemv\""},
           {R"({"quant_method": "awq", "format": null, "zero_point": false})", "\"zero_point\" to false"},
           {R"({"quant_method": "fp8", "fmt": "e5m2"})", "\"e5m2\""},
           {R"({"quant_method": "fp8", "weight_block_size": [128, 0]})", "two positive sizes"},
           {R"({"format": "marlin-24"})", "\"marlin-24\""},
           {R"({"sparsity_config": {"format": "sparse-24-bitmask"}})", "\"sparse-24-bitmask\""},
           {R"({"transform_config": {"config_groups": 1}})", "transform_config"},
           {R"({"ignore": ["re:("]})", "module pattern"},
           {R"({"config_groups": {"group_0": {"weights": {"num_bits": 2}}}})", "\"num_bits\" to 2"},
           {R"({"config_groups": {"group_0": {"weights": {"symmetric": false}}}})", "\"symmetric\" to false"},
           {R"({"config_groups": {"group_1": {"weights": {"strategy": "token"}}}})", "\"token\""}}) {
    create_file("config.json", config);
    patch_config(fmt::format(R"({{"quantization_config": {}}})", make_channel_int8().config));
    patch_config(fmt::format(R"({{"quantization_config": {}}})", patch));
    check_fails(make_command("plan", {}), message);
  }
}

TEST_CASE_METHOD(TinyCli, "invalid scales and zero points, and convert, are rejected with the cause") {
  QuantizedModel model("llama/plain", make_channel_int8());
  const fs::path& directory = model.quantized.get_directory();
  check_fails(make_rankwise_command({"convert", directory, "--kv-heads", "1", "-o", get_path("out")}), "is quantized");
  check_fails(make_rankwise_command({"plan", directory, "--quantize", "int4"}), "is quantized already");
  const TinyModel gpt2("gpt2/plain");
  check_fails(make_rankwise_command({"convert", gpt2.get_directory(), "--quantize", "int8", "-o", get_path("out")}),
              "is stored as [inputs, outputs]");

  const std::string weight = "model.layers.1.mlp.down_proj.weight";
  const auto write_with = [&](const std::string& name, const StoredTensor& tensor) {
    StoredTensors tensors = model.tensors;
    tensors[name] = tensor;
    if (tensor.type.empty()) tensors.erase(name);
    write_stored_tensors(directory, tensors);
    return make_logits_command(directory, 1);
  };
  check_fails(write_with(weight + "_scale", {}), weight + "_scale is missing");
  check_fails(write_with(weight + "_scale", make_f32_tensor({2, 1}, {1, 1})), "requires shape [48, 1]");
  check_fails(write_with(weight + "_scale", make_f32_tensor({48}, std::vector(48, NAN))), "NaN");
  check_fails(write_with(weight + "_zero_point", {"I8", {48, 1}, std::string(48, '\1')}), "non-zero zero point");
  run_and_get_output(write_with(weight + "_zero_point", {"I8", {48, 1}, std::string(48, '\0')}));
  run_and_get_output(write_with("model.layers.1.mlp.down_proj.input_scale", make_f32_tensor({1}, {1})));
}

TEST_CASE_METHOD(TinyCli, "a bias that GPTQ stores for a module without one must be zero") {
  QuantizedModel model("llama/plain", make_gptq(16, false));
  const fs::path& directory = model.quantized.get_directory();
  const auto write_bias = [&](float value) {
    model.tensors["model.layers.0.mlp.down_proj.bias"] = make_f32_tensor({48}, std::vector(48, value));
    write_stored_tensors(directory, model.tensors);
  };
  write_bias(0);
  check_matches_twin(model, {1});
  write_bias(1);
  check_fails(make_logits_command(directory, 1), "unexpected tensor 'layers.0.mlp.down_proj.bias'");
}

}  // namespace
}  // namespace rankwise::testing
