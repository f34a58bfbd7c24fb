#include "engine/weight_updater.hpp"

#include <algorithm>
#include <array>
#include <ranges>
#include <tuple>
#include <utility>

#include "models/fp8_cache.hpp"
#include "models/registry.hpp"

namespace rankwise {
namespace {

constexpr std::array kInertConfigKeys{"_name_or_path", "architectures", "dtype",    "pad_token_id",
                                      "torch_dtype",   "use_cache",     "auto_map", "transformers_version"};

/// Versions of transformers omit or add different keys, so only those that both objects set are compared.
void require_equal_settings(const Json& expected, const Json& actual) {
  for (const auto& [key, value] : expected.items()) {
    const Json other = actual.value(key, Json());
    if (value.is_null() || other.is_null() || std::ranges::contains(kInertConfigKeys, key)) continue;
    if (value.is_object() && other.is_object()) {
      require_equal_settings(value, other);
    } else {
      require(value == other, "config.json has \"{}\": {:.80}, but the running model has {:.80}", key,
              serialize_json(other), serialize_json(value));
    }
  }
}

/// Returns the settings that those versions spell with different keys: the RoPE frequencies and the windows.
auto get_position_settings(const ModelSpec& spec) {
  const RopeTables rope = spec.get_rope_tables();
  return std::tuple(rope.make_table(rope.get_table_id(1)), rope.make_table(rope.get_table_id(spec.max_context_length)),
                    spec.get_cache_layout({}, DType::f32).groups.specs);
}

/// The scales are arguments of captured kernels, so an update cannot change them.
void require_equal_kv_scales(const ModelSpec& running, const Config& config, const Checkpoint& checkpoint) {
  ModelSpec updated = running;
  read_fp8_cache_scales(config, checkpoint, updated);
  for (const auto [index, layer] : std::views::enumerate(running.layers)) {
    require(layer.attention.kv_format == updated.layers[index].attention.kv_format,
            "layer {} has other scales for --kv-dtype fp8 than the running model; restart with this checkpoint", index);
  }
}

}  // namespace

WeightUpdater::WeightUpdater(const std::filesystem::path& directory, std::unique_ptr<Checkpoint> checkpoint,
                             std::vector<LoadedWeight> weights)
    : config_(read_json(directory / "config.json")),
      configured_spec_(read_model_spec(directory)),
      checkpoint_(std::move(checkpoint)),
      weights_(std::move(weights)) {}

void WeightUpdater::validate_config(const std::filesystem::path& directory) const {
  require_equal_settings(config_, read_json(directory / "config.json"));
  const ModelSpec spec = read_model_spec(directory);
  require(spec.quantization.has_value() == configured_spec_.quantization.has_value(),
          "only one of config.json and the running model has a quantization_config");
  require(get_position_settings(spec) == get_position_settings(configured_spec_),
          "config.json has other RoPE or sliding-window settings than the running model");
}

std::expected<void, std::string> WeightUpdater::update_weights(const World& world, const Rank& rank,
                                                               const ModelSpec& spec,
                                                               const std::filesystem::path& directory) {
  std::unique_ptr<Checkpoint> next;
  std::string fingerprint;
  const auto validation = world.try_collectively([&] {
    validate_config(directory);
    next = std::make_unique<Checkpoint>(directory, spec.naming, spec.quantization);
    next->validate_tensors(spec.list_weights(), world.get_shard());
    if (has_fp8_cache(spec)) require_equal_kv_scales(spec, Config(directory / "config.json"), *next);
    next->select_shard(rank.shard);
    if (world.get_shard().size > 1) fingerprint = next->compute_fingerprint();
  });
  if (!validation) return validation;
  try {
    world.require_same_on_all_ranks("checkpoints", {fingerprint}, "give every host the same files");
  } catch (const CollectiveError& error) {
    return std::unexpected(error.what());
  }

  const auto write_weights = [&](const Checkpoint& source) {
    WeightLoader(source, rank).reload_weights(weights_);
    rank.backend->synchronize();
  };
  const auto result = world.try_collectively([&] { write_weights(*next); });
  if (result) {
    checkpoint_ = std::move(next);
  } else {
    world.run_collectively([&] { write_weights(*checkpoint_); });
  }
  return result;
}

}  // namespace rankwise
