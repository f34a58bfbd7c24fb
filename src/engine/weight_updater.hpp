#pragma once

#include <expected>
#include <filesystem>
#include <memory>
#include <string>
#include <vector>

#include "core/json.hpp"
#include "loader/checkpoint.hpp"
#include "loader/weight_loader.hpp"
#include "models/model_spec.hpp"

namespace rankwise {

/// Overwrites a rank's weights with those of another checkpoint. No address changes, so CUDA graphs stay valid.
class WeightUpdater {
 public:
  /// `weights` were loaded from `checkpoint`, which is in `directory`.
  WeightUpdater(const std::filesystem::path& directory, std::unique_ptr<Checkpoint> checkpoint,
                std::vector<LoadedWeight> weights);

  /// All ranks call this together, with no step in flight, and get the same result. After an error the previous weights
  /// are in place; if they cannot be restored, it throws.
  std::expected<void, std::string> update_weights(const World& world, const Rank& rank, const ModelSpec& spec,
                                                  const std::filesystem::path& directory);

 private:
  void validate_config(const std::filesystem::path& directory) const;

  Json config_;
  ModelSpec configured_spec_;               ///< As config.json gives it, without the effects of flags.
  std::unique_ptr<Checkpoint> checkpoint_;  ///< Its files stay open, to undo an update that fails while it writes.
  std::vector<LoadedWeight> weights_;
};

}  // namespace rankwise
