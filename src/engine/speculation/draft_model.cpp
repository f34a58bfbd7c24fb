#include "engine/speculation/draft_model.hpp"

#include <algorithm>
#include <chrono>

#include "core/log.hpp"

namespace rankwise {
namespace {

// Typical read bandwidths in bytes per second. The placements differ by much more than these do between devices.
constexpr double kGpuBandwidth = 2e12;
constexpr double kCpuThreadBandwidth = 1e10;

/// Returns the latency of an all-reduce of one row of `hidden_size` activations.
Seconds measure_all_reduce_latency(const Rank& rank, Index hidden_size) {
  constexpr int kRoundCount = 3;
  constexpr int kCallsPerRound = 8;
  const OwnedMatrix term = rank.backend->make_matrix(1, hidden_size);
  Seconds min_time = Seconds::max();
  for (int round = 0; round < kRoundCount; ++round) {
    const auto start = std::chrono::steady_clock::now();
    for (int call = 0; call < kCallsPerRound; ++call) rank.communicator->all_reduce(Partial(term.view));
    rank.backend->synchronize();
    min_time = std::min<Seconds>(min_time, std::chrono::steady_clock::now() - start);
  }
  return min_time / kCallsPerRound;
}

}  // namespace

DraftPlacement select_draft_placement(const LoadedModel& target, const ModelSpec& draft_spec) {
  const World& world = target.get_world();
  const Rank& rank = target.get_rank();
  if (world.get_shard().size == 1) return DraftPlacement::root;
  const DType dtype = rank.backend->get_dtype();
  Index shard_bytes = 0;
  world.run_collectively([&] { shard_bytes = draft_spec.get_weight_bytes(rank.shard, dtype); });
  const Index saved_bytes = draft_spec.get_weight_bytes({}, dtype) - world.all_reduce_max(shard_bytes);
  const double bandwidth = rank.backend->is_gpu() ? kGpuBandwidth : kCpuThreadBandwidth * rank.thread_count;
  Seconds latency{};
  world.abort_on_error([&] { latency = measure_all_reduce_latency(rank, draft_spec.hidden_size); });
  // Two for each layer, one for the embedding and one for sampling.
  const Index all_reduce_count = 2 * std::ssize(draft_spec.layers) + 2;
  const bool is_faster_sharded = Seconds(static_cast<double>(saved_bytes) / bandwidth) > all_reduce_count * latency;
  return world.broadcast_value(is_faster_sharded ? DraftPlacement::sharded : DraftPlacement::root);
}

void require_valid_draft_spec(const ModelSpec& spec) {
  require(spec.get_cache_layout().groups.supports_rollback(),
          "--speculate: the draft model has linear attention, whose recurrent state cannot be rolled back over several "
          "steps; use a draft model with softmax attention or Gated DeltaNet, or --speculate lookup");
}

DraftModel::DraftModel(const LoadedModel& target, const std::filesystem::path& directory, const ModelSpec& spec,
                       LoadOptions options, DraftPlacement placement) {
  const World& world = target.get_world();
  options.dtype = target.get_rank().backend->get_dtype();
  options.allows_weight_updates = false;
  Rank& rank = options.existing_rank.emplace(target.get_rank());
  if (placement == DraftPlacement::sharded) {
    model_.emplace(world, directory, spec, options);
  } else {
    rank.shard = {};
    rank.communicator = make_single_rank_communicator();
    world.run_on_root([&] { model_.emplace(single_rank_world_, directory, spec, options); });
  }
  log_startup_stage(placement == DraftPlacement::sharded ? "loaded the draft model, sharded over all ranks"
                                                         : "loaded the draft model, on rank 0");
}

}  // namespace rankwise
