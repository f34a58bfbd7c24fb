#pragma once

#include <expected>
#include <filesystem>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "engine/engine_config.hpp"
#include "engine/model_runner.hpp"
#include "engine/scheduler.hpp"
#include "engine/speculation/draft_model.hpp"
#include "engine/speculation/draft_runner.hpp"

namespace rankwise {

/// Runs requests on a loaded model. The root schedules, and broadcasts each step to the other ranks.
class Engine {
 public:
  /// All ranks construct it together. `Speculation::model` requires `draft_model`.
  Engine(const LoadedModel& model, const EngineConfig& config, const DevicePolicy& policy,
         const DraftModel* draft_model = nullptr);
  Engine(const LoadedModel& model, const EngineConfig& config, const DraftModel* draft_model = nullptr)
      : Engine(model, config, get_device_policy(*model.get_rank().backend), draft_model) {}

  /// All ranks call this. The root runs `driver` and then finishes all requests, while the others execute its steps.
  /// An error in `driver` or in a request's callback is thrown on every rank.
  void run(const std::function<void()>& driver);

  /// Only `driver` may call the next four functions.
  void submit_request(Request request);
  /// Launches the next step, if any, and delivers completed results. Returns false if no work remains.
  bool run_step();
  /// Calls `wait` while the other ranks sleep instead of spinning. No work may remain.
  void run_idle(const std::function<void()>& wait);
  /// Replaces the weights on every rank with the checkpoint in `directory`, and clears the prefix cache. No work may
  /// remain. After an error, the previous weights are in place.
  std::expected<void, std::string> update_weights(const std::filesystem::path& directory);

  const EngineLimits& get_limits() const { return limits_; }
  SchedulerStats get_stats() const { return scheduler_->get_stats(); }
  /// Returns this rank's KV cache, which is in device memory.
  std::span<std::byte> get_cache_memory() const { return runner_->get_cache_memory(); }

 private:
  enum class WorkerCommand : std::uint8_t { execute, sample, execute_draft, update_weights, idle, shutdown };

  /// Broadcasts the root's `command` and optional `step`. Returns the root's command.
  WorkerCommand broadcast_command(WorkerCommand command, std::optional<Step>& step) const;
  void broadcast_command(WorkerCommand command) const;
  /// Launches `step`, if any, and waits for its results, or with asynchronous scheduling for the previous step's.
  /// Every rank waits, so that each detects a failure of its own device.
  std::optional<StepResults> execute_step(const std::optional<Step>& step);
  /// Launches the sampling of `unsampled_step_` with the root's `mask_table`, and waits as `execute_step` does.
  std::optional<StepResults> sample_masked_step(std::vector<std::uint32_t> mask_table);
  /// Every rank's part of `update_weights`, with the root's `directory`.
  std::expected<void, std::string> load_new_weights(std::string directory) const;
  /// Runs a step of the draft model from the root. See `DraftScheduler::StepExecutor`.
  std::optional<StepResults> run_draft_step(std::optional<Step> step);
  /// Runs `work`, and aborts the job if it throws, because other ranks may be blocked in a collective.
  void run_or_abort(const std::function<void()>& work) const;
  void run_worker_loop();
  void log_draft_acceptance() const;

  const LoadedModel& model_;
  const World& world_;
  EngineLimits limits_;
  std::unique_ptr<ModelRunner> runner_;
  std::unique_ptr<DraftRunner> draft_runner_;  ///< Null on a rank without a draft model.
  std::unique_ptr<Scheduler> scheduler_;
  StepPipeline pipeline_;
  /// A step whose forward pass is launched. Its token masks depend on the previous step's results, so the root delivers
  /// those and computes the masks while the device runs.
  std::optional<StepShape> unsampled_step_;
  bool has_results_ = false;
};

}  // namespace rankwise
