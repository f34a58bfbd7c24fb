#pragma once

#include <memory>
#include <optional>

#include "engine/engine_config.hpp"
#include "engine/model_runner.hpp"
#include "engine/speculation/draft_scheduler.hpp"

namespace rankwise {

/// Runs a draft model's steps on one rank's device. Its KV cache gets the same fraction of the pages that it requests
/// as the target model's does, so that both hold equally many tokens.
class DraftRunner {
 public:
  /// Allocates everything but the KV cache. The target model's `config` asks for `target_page_count` pages.
  DraftRunner(const LoadedModel& model, const EngineConfig& config, const DevicePolicy& policy,
              Index target_page_count);

  /// Returns true if every rank has a runner, and false if only the root has one.
  bool is_sharded() const { return model_.get_world().get_shard().size > 1; }
  /// Returns the size of this rank's draft cache for each page of the target model's cache.
  Index get_bytes_per_target_page() const;
  void allocate_cache(Index target_page_count);
  /// Call it after `allocate_cache`.
  std::unique_ptr<DraftScheduler> make_scheduler(Index target_vocabulary_size,
                                                 DraftScheduler::StepExecutor execute_step) const;

  /// See `DraftScheduler::StepExecutor`.
  std::optional<StepResults> execute_step(const std::optional<Step>& step);

 private:
  const LoadedModel& model_;
  DevicePolicy policy_;
  Index requested_target_page_count_;
  KvCacheLayout layout_;
  EngineLimits limits_;
  ModelRunner runner_;
  StepPipeline pipeline_{policy_.async_scheduling};
};

}  // namespace rankwise
