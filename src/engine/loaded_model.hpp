#pragma once

#include <expected>
#include <filesystem>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "engine/weight_updater.hpp"
#include "models/transformer.hpp"
#include "parallel/rank.hpp"

namespace rankwise {

struct LoadOptions {
  RankOptions rank;            ///< `dtype` overrides its dtype.
  std::optional<DType> dtype;  ///< Defaults to the checkpoint's dtype.
  bool random_weights = false;
  bool allows_weight_updates = false;
  std::optional<Rank> existing_rank;  ///< If set, the model is loaded there, and `rank` is not used.
};

/// One rank's shard of a model, on its device. All ranks construct it together, and fail together.
class LoadedModel {
 public:
  LoadedModel(const World& world, const std::filesystem::path& directory, ModelSpec spec, const LoadOptions& options);

  const World& get_world() const { return world_; }
  const ModelSpec& get_spec() const { return spec_; }
  const Rank& get_rank() const { return rank_; }
  const Transformer& get_transformer() const { return *transformer_; }
  /// See `WeightUpdater::update_weights`. It changes only device memory.
  std::expected<void, std::string> update_weights(const std::filesystem::path& directory) const;

 private:
  /// Returns this rank's loading time, and records the loads in `loaded_weights` if that is not null.
  Seconds load_weights(const WeightSource& source, std::vector<LoadedWeight>* loaded_weights = nullptr);

  const World& world_;
  ModelSpec spec_;
  Rank rank_;
  std::unique_ptr<Transformer> transformer_;
  std::unique_ptr<WeightUpdater> updater_;
};

}  // namespace rankwise
