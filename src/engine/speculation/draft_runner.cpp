#include "engine/speculation/draft_runner.hpp"

#include <algorithm>
#include <utility>

namespace rankwise {
namespace {

EngineConfig make_draft_config(EngineConfig config, const ModelSpec& spec) {
  config.context_length = std::min(config.context_length, spec.max_context_length);
  config.max_sequence_length = std::min(config.max_sequence_length, spec.max_context_length);
  config.needs_all_logits = false;
  config.speculation = Speculation::off;
  // `DraftSequence` takes no snapshots, without which a recurrent state cannot skip a prefix.
  config.enable_prefix_caching &= !spec.get_cache_layout().groups.has_recurrent_state();
  return config;
}

}  // namespace

DraftRunner::DraftRunner(const LoadedModel& model, const EngineConfig& config, const DevicePolicy& policy,
                         Index target_page_count)
    : model_(model),
      policy_(policy),
      requested_target_page_count_(target_page_count),
      layout_(model.get_spec().get_cache_layout(model.get_rank().shard, model.get_rank().backend->get_kv_cache_type(),
                                                kMaxDraftLength)),
      limits_(make_requested_limits(make_draft_config(config, model.get_spec()), policy, layout_.groups)),
      runner_(model, limits_, policy.supports_graphs && config.use_cuda_graphs) {}

Index DraftRunner::get_bytes_per_target_page() const {
  return ceil_div(layout_.page_bytes * limits_.page_count, requested_target_page_count_);
}

void DraftRunner::allocate_cache(Index target_page_count) {
  limits_.page_count = limits_.page_count * target_page_count / requested_target_page_count_;
  runner_.allocate_cache(layout_, limits_.page_count);
}

std::unique_ptr<DraftScheduler> DraftRunner::make_scheduler(Index target_vocabulary_size,
                                                            DraftScheduler::StepExecutor execute_step) const {
  return std::make_unique<DraftScheduler>(limits_, model_.get_spec().get_rope_tables(), target_vocabulary_size,
                                          policy_.supports_graphs, std::move(execute_step));
}

std::optional<StepResults> DraftRunner::execute_step(const std::optional<Step>& step) {
  if (!step) return pipeline_.wait_for_results({});
  runner_.launch_forward(*step);
  return pipeline_.wait_for_results(runner_.launch_sampling(step->shape));
}

}  // namespace rankwise
