#include "diagnostics/model_check.hpp"

#include <cmath>
#include <limits>
#include <ranges>

#include "core/files.hpp"
#include "core/temporary_directory.hpp"
#include "engine/engine.hpp"
#include "models/registry.hpp"

namespace rankwise {
namespace {

/// No size divides evenly among many ranks, and the prompt spans two KV pages.
constexpr std::string_view kModelConfig = R"({
  "model_type": "llama", "num_hidden_layers": 2, "hidden_size": 256, "intermediate_size": 584, "vocab_size": 1000,
  "num_attention_heads": 9, "num_key_value_heads": 3, "head_dim": 64, "max_position_embeddings": 128})";
constexpr Index kPrefillLength = 66;
constexpr Index kPromptLength = 72;

using Logits = std::vector<std::vector<float>>;

/// Returns a row for each position on the root rank, and none on the others.
Logits compute_logits(const World& world, const std::filesystem::path& model_directory, const RankOptions& options,
                      DType dtype) {
  const LoadedModel model(world, model_directory, read_model_spec(model_directory),
                          {.rank = options, .dtype = dtype, .random_weights = true});
  Engine engine(model,
                {.context_length = kPromptLength, .max_sequence_length = kPromptLength, .needs_all_logits = true});
  Logits logits;
  Request request{.task = LogitsTask{[&](std::span<const float> row) { logits.emplace_back(std::from_range, row); }},
                  .max_prefill_length = kPrefillLength};
  for (Token i = 0; i < kPromptLength; ++i) request.prompt.push_back(i * 379 % 1000);
  engine.run([&] { engine.submit_request(std::move(request)); });
  return logits;
}

double compute_max_error(const Logits& actual, const Logits& expected) {
  double max_error = 0;
  for (const auto& [actual_row, expected_row] : std::views::zip(actual, expected)) {
    double squared_error = 0;
    double squared_norm = 0;
    for (const auto [value, reference] : std::views::zip(actual_row, expected_row)) {
      squared_error += std::pow(value - reference, 2);
      squared_norm += std::pow(reference, 2);
    }
    const double error = std::sqrt(squared_error / squared_norm);
    max_error = std::isnan(error) ? std::numeric_limits<double>::infinity() : std::max(max_error, error);
  }
  return max_error;
}

double get_tolerance(DType dtype) {
  switch (dtype) {
    case DType::f32: return 1e-4;
    case DType::f16: return 5e-3;
    case DType::bf16: return 4e-2;
  }
  std::unreachable();
}

}  // namespace

std::vector<ModelCheck> check_model(const World& world, const RankOptions& options, std::optional<DType> dtype) {
  std::optional<TemporaryDirectory> directory;
  world.run_collectively([&] { write_text(directory.emplace().get_path() / "config.json", kModelConfig); });

  Logits reference;
  world.run_on_root([&] {
    const RankOptions reference_options{.device = Device::cpu, .thread_count = 1};
    reference = compute_logits(World(World::SingleRank{}), directory->get_path(), reference_options, DType::f32);
  });
  std::vector<ModelCheck> checks;
  for (const DType type : dtype ? std::vector{*dtype} : std::vector{DType::f32, DType::bf16}) {
    const Logits logits = compute_logits(world, directory->get_path(), options, type);
    checks.push_back({type, world.broadcast_value(compute_max_error(logits, reference)), get_tolerance(type)});
  }
  return checks;
}

}  // namespace rankwise
