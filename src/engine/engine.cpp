#include "engine/engine.hpp"

#include <exception>
#include <ranges>
#include <tuple>
#include <utility>

#include "core/log.hpp"
#include "engine/speculation/lookup_drafter.hpp"

namespace rankwise {
namespace {

/// Returns the length of the longest sequence, up to `limits.context_length`, that fits in the cache.
Index find_max_context_length(const EngineLimits& limits) {
  const auto lengths = std::views::iota(Index{1}, limits.context_length + 1);
  const auto fits = [&](Index length) { return limits.get_peak_page_count(length) <= limits.page_count; };
  return static_cast<Index>(std::ranges::partition_point(lengths, fits) - lengths.begin());
}

}  // namespace

Engine::Engine(const LoadedModel& model, const EngineConfig& config, const DevicePolicy& policy,
               const DraftModel* draft_model)
    : model_(model), world_(model.get_world()), pipeline_(policy.async_scheduling) {
  const Rank& rank = model.get_rank();
  const ModelSpec& spec = model.get_spec();
  KvCacheLayout layout =
      spec.get_cache_layout(rank.shard, rank.backend->get_kv_cache_type(), config.get_max_draft_length());
  if (layout.groups.is_split && rank.backend->is_exact()) {
    layout.groups.class_run_length = rank.backend->get_class_run_length();
    layout.groups.has_congruent_pages = false;
  }
  world_.run_collectively([&] {
    limits_ = make_requested_limits(config, policy, layout.groups);
    runner_ = std::make_unique<ModelRunner>(model, limits_, policy.supports_graphs && config.use_cuda_graphs);
    if (const LoadedModel* const local_draft = draft_model != nullptr ? draft_model->get_local_model() : nullptr) {
      draft_runner_ = std::make_unique<DraftRunner>(*local_draft, config, policy, limits_.page_count);
    }
  });
  // Ranks may share a device, so free memory is measured once all workspaces exist.
  const Index page_bytes = layout.page_bytes + (draft_runner_ ? draft_runner_->get_bytes_per_target_page() : 0);
  world_.run_collectively(
      [&] { limits_.page_count = compute_max_page_count(rank, page_bytes, config, policy, limits_); });
  limits_.page_count = world_.all_reduce_min(limits_.page_count);
  if (config.is_online) limits_.context_length = find_max_context_length(limits_);
  world_.run_collectively([&] {
    runner_->allocate_cache(layout, limits_.page_count);
    if (draft_runner_) draft_runner_->allocate_cache(limits_.page_count);
  });
  std::unique_ptr<DraftScheduler> draft_scheduler;
  if (draft_runner_) {
    draft_scheduler = draft_runner_->make_scheduler(spec.vocab_size, std::bind_front(&Engine::run_draft_step, this));
  }
  scheduler_ = std::make_unique<Scheduler>(limits_, spec.get_rope_tables(), spec.vocab_size, policy.supports_graphs,
                                           std::move(draft_scheduler));
  log_startup_stage("allocated the workspace and the KV cache");
}

void Engine::run(const std::function<void()>& driver) {
  std::exception_ptr failure;
  if (world_.is_root()) {
    try {
      driver();
      while (run_step()) {
      }
    } catch (...) {
      failure = std::current_exception();
    }
    broadcast_command(WorkerCommand::shutdown);
    log_draft_acceptance();
  } else {
    run_or_abort([&] { run_worker_loop(); });
  }
  run_or_abort([&] { runner_->synchronize(); });
  world_.run_collectively([&] {
    if (failure) std::rethrow_exception(failure);
  });
}

void Engine::submit_request(Request request) {
  const Index position_count = std::min(limits_.context_length, request.get_position_count(limits_.context_length));
  require(position_count <= limits_.max_sequence_length, "a request of {} positions exceeds max_sequence_length={}",
          position_count, limits_.max_sequence_length);
  auto* const task = std::get_if<GenerateTask>(&request.task);
  const bool uses_lookup = limits_.max_draft_length > 0 && !draft_runner_;
  if (task != nullptr && !task->drafter && uses_lookup) task->drafter = LookupDrafter{};
  scheduler_->submit_request(std::move(request));
}

bool Engine::run_step() {
  std::optional<StepResults> results;
  if (unsampled_step_) {
    std::vector<std::uint32_t> mask_table = scheduler_->compute_token_masks(unsampled_step_->output_count);
    run_or_abort([&] {
      broadcast_command(WorkerCommand::sample);
      results = sample_masked_step(std::move(mask_table));
    });
  } else {
    std::optional<Step> next = scheduler_->schedule_step();
    if (!next && !pipeline_.has_step_in_flight()) return false;
    run_or_abort([&] {
      broadcast_command(WorkerCommand::execute, next);
      results = execute_step(next);
    });
  }
  if (!results) return true;
  if (!std::exchange(has_results_, true)) log_startup_stage("ran the first step");
  scheduler_->process_results(*results);
  return true;
}

std::optional<StepResults> Engine::run_draft_step(std::optional<Step> step) {
  std::optional<StepResults> results;
  run_or_abort([&] {
    if (draft_runner_->is_sharded()) broadcast_command(WorkerCommand::execute_draft, step);
    results = draft_runner_->execute_step(step);
  });
  return results;
}

void Engine::run_idle(const std::function<void()>& wait) {
  broadcast_command(WorkerCommand::idle);
  run_or_abort([&] {
    wait();
    world_.wait_for_root();
  });
}

std::expected<void, std::string> Engine::update_weights(const std::filesystem::path& directory) {
  std::expected<void, std::string> result;
  run_or_abort([&] {
    broadcast_command(WorkerCommand::update_weights);
    result = load_new_weights(directory);
  });
  if (result) scheduler_->clear_prefix_cache();
  return result;
}

std::expected<void, std::string> Engine::load_new_weights(std::string directory) const {
  world_.broadcast_container(directory);
  runner_->synchronize();
  return model_.update_weights(directory);
}

void Engine::run_worker_loop() {
  std::optional<Step> step;
  for (WorkerCommand command{}; (command = broadcast_command({}, step)) != WorkerCommand::shutdown;) {
    if (command == WorkerCommand::idle) {
      world_.wait_for_root();
    } else if (command == WorkerCommand::sample) {
      sample_masked_step({});
    } else if (command == WorkerCommand::update_weights) {
      std::ignore = load_new_weights({});  // The root reports an error.
    } else if (command == WorkerCommand::execute_draft) {
      draft_runner_->execute_step(step);
    } else {
      execute_step(step);
    }
  }
}

void Engine::broadcast_command(WorkerCommand command) const {
  std::optional<Step> none;
  broadcast_command(command, none);
}

Engine::WorkerCommand Engine::broadcast_command(WorkerCommand command, std::optional<Step>& step) const {
  struct Header {
    WorkerCommand command{};
    StepShape shape;
    Index zeroed_page_count = 0;
    Index byte_count = 0;
    Index page_copy_count = 0;
  };
  const Header header = world_.broadcast_value(
      step ? Header{command, step->shape, step->zeroed_page_count, std::ssize(step->buffer), step->page_copy_count}
           : Header{command});
  if (header.byte_count == 0) {
    step.reset();
  } else {
    if (!world_.is_root() || !step) {
      step = Step{header.shape, header.zeroed_page_count, std::vector<std::byte>(header.byte_count),
                  header.page_copy_count};
    }
    world_.broadcast(step->buffer);
  }
  return header.command;
}

std::optional<StepResults> Engine::execute_step(const std::optional<Step>& step) {
  ModelRunner::PendingResults pending;
  if (step) {
    runner_->launch_forward(*step);
    if (step->shape.flags.needs_masks) {
      unsampled_step_ = step->shape;
    } else {
      pending = runner_->launch_sampling(step->shape);
    }
  }
  return pipeline_.wait_for_results(std::move(pending));
}

std::optional<StepResults> Engine::sample_masked_step(std::vector<std::uint32_t> mask_table) {
  world_.broadcast_container(mask_table);
  const StepShape shape = std::exchange(unsampled_step_, std::nullopt).value();
  return pipeline_.wait_for_results(runner_->launch_sampling(shape, mask_table));
}

void Engine::log_draft_acceptance() const {
  if (limits_.max_draft_length == 0) return;
  const SchedulerStats stats = get_stats();
  log_startup_stage(
      fmt::format("accepted {} of {} draft tokens", stats.accepted_token_count, stats.drafted_token_count));
}

void Engine::run_or_abort(const std::function<void()>& work) const {
  if (world_.get_shard().size == 1) return work();
  world_.abort_on_error(work);
}

}  // namespace rankwise
