#pragma once

#include <array>
#include <chrono>
#include <functional>
#include <memory>
#include <optional>
#include <utility>
#include <vector>

#include "engine/graph_cache.hpp"
#include "engine/kv_cache/kv_cache_storage.hpp"
#include "engine/limits.hpp"
#include "engine/loaded_model.hpp"
#include "engine/sampling/sampler.hpp"
#include "engine/sampling/token_masks.hpp"

namespace rankwise {

/// Runs steps on one rank's device. Every rank launches the same steps.
class ModelRunner {
 public:
  /// Waits for a step and returns its results, which only the root gets. All ranks call it together, in launch order.
  /// At most two steps may be pending.
  using PendingResults = std::move_only_function<StepResults()>;

  /// Allocates everything but the KV cache, which may get fewer than `limits.page_count` pages.
  /// With `use_cuda_graphs`, decode steps are captured and replayed.
  ModelRunner(const LoadedModel& model, const EngineLimits& limits, bool use_cuda_graphs);
  ModelRunner(const ModelRunner&) = delete;  // Graphs capture `this`.
  ModelRunner& operator=(const ModelRunner&) = delete;
  ~ModelRunner() = default;

  void allocate_cache(KvCacheLayout layout, Index page_count);
  std::span<std::byte> get_cache_memory() const { return cache_->get_memory(); }

  /// Enqueues the step's forward pass, up to its logits.
  void launch_forward(const Step& step);
  /// Enqueues the sampling of the step that `launch_forward` last enqueued. The two have separate graphs, so inputs of
  /// sampling can be computed while the forward pass runs. Neither waits for the device, unless the step needs logits.
  /// If it needs masks, `mask_table` is their `MaskLogitsOp::table`, and no earlier step may be pending.
  PendingResults launch_sampling(const StepShape& shape, std::span<const std::uint32_t> mask_table = {});
  void synchronize() { backend_.synchronize(); }

 private:
  /// The staging memory of one step in flight.
  struct Staging {
    Buffer inputs;
    Buffer samples;
    Buffer logprobs;
    std::function<void()> wait = [] {};
    std::chrono::steady_clock::time_point launch_time;
  };

  /// Waits for the device, and discards the graphs, which point into the old buffer.
  void allocate_input_buffers(Index bytes);
  void enqueue_forward(const StepShape& shape);
  void enqueue_sampling(const StepShape& shape);
  Staging& get_current_staging() { return staging_.at(step_count_ % staging_.size()); }
  /// Returns the time since a step that has just completed was launched, or since the previous one completed.
  Seconds measure_step_time(const Staging& staging);
  LogitSlice get_logits(const StepShape& shape) const;

  const World& world_;
  Backend& backend_;
  const Transformer& model_;
  StepShape max_shape_;
  Workspace workspace_;
  Sampler sampler_;
  DeviceTokenMasks masks_;
  LogitSlice logits_;  ///< Every step writes its logits here. Replays do not update the row count.
  Buffer inputs_;      ///< The device's copy of `Step::buffer`.
  Index input_capacity_ = 0;
  std::unique_ptr<KvCacheStorage> cache_;
  std::array<Staging, 2> staging_;
  Index step_count_ = 0;
  std::chrono::steady_clock::time_point completion_time_;  ///< Of the last completed step.
  GraphCache forward_graphs_;
  GraphCache sampling_graphs_;
};

/// With asynchronous scheduling, delays a runner's results by one step. The device then executes a step while the host
/// processes the previous step's results and schedules the next.
class StepPipeline {
 public:
  explicit StepPipeline(bool async_scheduling) : async_scheduling_(async_scheduling) {}

  bool has_step_in_flight() const { return in_flight_ != nullptr; }
  /// Takes the results of the step that was just launched, if any. Waits for those that are due, and returns them.
  std::optional<StepResults> wait_for_results(ModelRunner::PendingResults pending) {
    if (async_scheduling_) std::swap(pending, in_flight_);
    return pending ? std::optional(pending()) : std::nullopt;
  }

 private:
  bool async_scheduling_;
  ModelRunner::PendingResults in_flight_;
};

}  // namespace rankwise
