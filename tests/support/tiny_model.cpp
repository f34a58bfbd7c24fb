#include "support/tiny_model.hpp"

#include <fmt/ranges.h>

#include <algorithm>
#include <cmath>
#include <cstring>
#include <limits>

#include "core/files.hpp"
#include "core/json.hpp"
#include "support/emulation.hpp"
#include "support/stored_tensors.hpp"

namespace rankwise::testing {
namespace {

namespace fs = std::filesystem;

constexpr const char* kData = "tests/data";
constexpr const char* kModels = "tests/data/models";
constexpr std::size_t kNumpyHeaderBytes = 128;
constexpr double kInfinity = std::numeric_limits<double>::infinity();

std::vector<Token> read_tokens(const fs::path& path) { return Json::parse("[" + read_file(path) + "]"); }

std::vector<std::string> list_cases(const fs::path& directory, const fs::path& base_directory) {
  std::vector<std::string> names;
  for (const fs::path& file : fs::recursive_directory_iterator(directory)) {
    if (file.extension() == ".npy") names.push_back(file.lexically_relative(base_directory).replace_extension());
  }
  require(!names.empty(), "{} has no cases", directory.string());
  std::ranges::sort(names);
  return names;
}

}  // namespace

void write_file(const fs::path& path, std::string_view bytes) {
  OutputFile file(path, true);
  file.write(bytes);
  file.commit();
}

std::string join_tokens(std::span<const Token> tokens) { return fmt::to_string(fmt::join(tokens, ",")); }

std::vector<float> read_logits(const fs::path& path, Index row_count) {
  const std::string bytes = read_file(path);
  const std::size_t start = bytes.find('\n') + 1;
  const std::string header = fmt::format("{}{{'descr': '<f4', 'fortran_order': False, 'shape': ({}, {}), }}",
                                         std::string("\x93NUMPY\x01\0\x76\0", 10), row_count, kTinyVocabSize);
  std::vector<float> values(row_count * kTinyVocabSize);
  require(
      bytes.starts_with(header) && start == kNumpyHeaderBytes && bytes.size() == start + values.size() * sizeof(float),
      "{} is not a NumPy file of {} rows of logits", path.string(), row_count);
  std::memcpy(values.data(), &bytes[start], bytes.size() - start);
  return values;
}

double compute_relative_error(std::span<const float> actual, std::span<const float> expected) {
  if (actual.size() != expected.size()) return kInfinity;
  double distance = 0;
  double length = 0;
  for (std::size_t i = 0; i < actual.size(); ++i) {
    distance = std::hypot(distance, actual[i] - expected[i]);
    length = std::hypot(length, expected[i]);
  }
  return std::isnan(distance / length) ? kInfinity : distance / length;
}

double get_logit_tolerance(DType type) {
  if (type == DType::f32) return 1e-4;
  return type == DType::f16 ? 1.5e-2 : 1e-1;
}

TinyModel::TinyModel(const std::string& name) {
  const bool is_variant = name.starts_with("variants/");
  case_ = fs::path(is_variant ? kData : kModels) / name;
  fs::path weights = case_.parent_path();
  std::string config = read_file(case_.string() + ".json");
  if (is_variant) {
    const Json description = Json::parse(config);
    weights = kData / description.at("weights").get<fs::path>();
    config = description.at("config").dump();
    description.at("tokens").get_to(prompt_);
    if (description.contains("sparse_budget")) sparse_budget_ = description.at("sparse_budget").get<Index>();
  } else {
    prompt_ = get_default_prompt();
  }
  for (const fs::path& file : fs::directory_iterator(weights)) {
    if (file.filename().string().starts_with("model")) write_file(get_directory() / file.filename(), read_file(file));
  }
  write_file(get_directory() / "config.json", config);
  write_file(get_directory() / "tokenizer.json", read_file(fs::path(kModels) / "tokenizer.json"));
}

// The emulator takes seconds for each case, so it runs a few that use different kernels.
std::vector<std::string> TinyModel::list_names() {
  if (is_gpu_emulated) return {"falcon-alibi/plain", "llama/plain", "qwen3/plain", "qwen3.5/plain"};
  return list_cases(kModels, kModels);
}

std::vector<std::string> TinyModel::list_variant_names() {
  if (is_gpu_emulated) return {"variants/gates/low-rank", "variants/linear/gqa", "variants/mla/v3"};
  return list_cases(fs::path(kData) / "variants", kData);
}

std::vector<Token> TinyModel::get_default_prompt() { return read_tokens(fs::path(kModels) / "tokens.txt"); }

void TinyModel::patch_config(std::string_view changes) const {
  Json config = read_json(get_directory() / "config.json");
  config.merge_patch(Json::parse(changes));
  write_file(get_directory() / "config.json", config.dump());
}

void TinyModel::store_kv_scales(const std::map<std::string, std::vector<float>>& scales,
                                std::string_view scheme) const {
  std::map<std::string, StoredTensor> tensors = read_stored_tensors(get_directory());
  for (int layer = 0; tensors.contains(fmt::format("model.layers.{}.self_attn.o_proj.weight", layer)); ++layer) {
    for (const auto& [name, values] : scales) {
      tensors[fmt::format("model.layers.{}.self_attn.{}", layer, name)] = {
          "F32",
          values.size() == 1 ? std::vector<Index>{} : std::vector{std::ssize(values)},
          {reinterpret_cast<const char*>(values.data()), values.size() * sizeof(float)}};
    }
  }
  write_stored_tensors(get_directory(), tensors);
  patch_config(fmt::format(R"({{"quantization_config": {{"quant_method": "fp8", "kv_cache_scheme": {}}}}})", scheme));
}

std::vector<float> TinyModel::read_reference_logits() const {
  const fs::path file = case_.string() + ".npy";
  return read_logits(file,
                     static_cast<Index>((fs::file_size(file) - kNumpyHeaderBytes) / sizeof(float)) / kTinyVocabSize);
}

std::vector<Token> TinyModel::read_reference_continuation() const { return read_tokens(case_.string() + ".greedy"); }

double TinyModel::compute_max_error(std::span<const float> logits) const {
  if (std::ssize(logits) != std::ssize(prompt_) * kTinyVocabSize) return kInfinity;
  const std::vector<float> reference = read_reference_logits();
  const Index step = std::ssize(logits) / std::ssize(reference);
  const auto get_row = [](std::span<const float> all, Index row) {
    return all.subspan(row * kTinyVocabSize, kTinyVocabSize);
  };
  double max_error = 0;
  for (Index row = 0; row * kTinyVocabSize < std::ssize(reference); ++row) {
    max_error =
        std::max(max_error, compute_relative_error(get_row(logits, (row + 1) * step - 1), get_row(reference, row)));
  }
  return max_error;
}

}  // namespace rankwise::testing
