#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>

#include "engine/loaded_model.hpp"

namespace rankwise {

/// The ranks that run a draft model. Only the root needs the drafts, so no other rank holds a replica.
enum class DraftPlacement : std::uint8_t { root, sharded };

/// Returns `sharded` if the weight reads that sharding saves take longer than its all-reduces, whose latency it
/// measures. Collective.
DraftPlacement select_draft_placement(const LoadedModel& target, const ModelSpec& draft_spec);

/// Throws if a model cannot draft.
void require_valid_draft_spec(const ModelSpec& spec);

/// A draft model on the target model's devices, in its dtype. All ranks construct it together, and fail together.
class DraftModel {
 public:
  /// `options` are those with which `target` was loaded.
  DraftModel(const LoadedModel& target, const std::filesystem::path& directory, const ModelSpec& spec,
             LoadOptions options, DraftPlacement placement);

  /// Returns null on a rank that holds no part of it.
  const LoadedModel* get_local_model() const { return model_ ? &*model_ : nullptr; }

 private:
  World single_rank_world_{World::SingleRank{}};
  std::optional<LoadedModel> model_;
};

}  // namespace rankwise
