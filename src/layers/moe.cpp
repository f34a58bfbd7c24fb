#include "layers/moe.hpp"

#include <algorithm>
#include <ranges>
#include <utility>

#include "core/error.hpp"

namespace rankwise {
namespace {

static_assert(kExpertBlockSize == kShardBlockSize, "a reduction block must not span two ranks");

Index count_intermediate_blocks(const MlpSpec& expert) {
  return ceil_div(expert.down.weight.segments.front().get_local_size({}), kShardBlockSize);
}

void require_fixed_point_capacity(const MoeSpec& spec) {
  const Index block_count =
      spec.routing.top_k * (count_intermediate_blocks(spec.make_expert(0)) + (spec.down_biases ? 1 : 0)) +
      spec.shared_expert.transform(count_intermediate_blocks).value_or(0);
  require(block_count <= kMaxReductionBlocks, "--exact sums at most {} MLP blocks, but a token's experts have {}",
          kMaxReductionBlocks, block_count);
}

/// The shared expert's gate is one more row of the router.
LinearSpec make_router_spec(const MoeSpec& spec) {
  LinearSpec router = spec.router;
  if (spec.shared_expert_gate) router.weight.segments.append_range(spec.shared_expert_gate->segments);
  return router;
}

const float* get_bias_row(const Buffer& biases, const WeightSpec& spec, Index expert_id) {
  return get_data<float>(biases) + expert_id * spec.segments.front().shape.back();
}

}  // namespace

Moe::Moe(const BuildContext& context, const MoeSpec& spec)
    : backend_(context.rank.backend.get()),
      router_(context.loader, make_router_spec(spec)),
      correction_bias_(context.loader.load_vector(spec.correction_bias)),
      expert_scales_(context.loader.load_vector(spec.expert_scales)),
      gate_up_biases_(context.loader.load_vector(spec.gate_up_biases)),
      down_biases_(context.loader.load_vector(spec.down_biases)),
      routing_(spec.routing),
      has_shared_expert_(spec.shared_expert.has_value()),
      has_shared_gate_(spec.shared_expert_gate.has_value()),
      slot_count_(routing_.top_k + (has_shared_expert_ ? 1 : 0)),
      swiglu_(spec.swiglu),
      logits_(
          context.workspace.reserve_matrix("moe.logits", spec.expert_count + (has_shared_gate_ ? 1 : 0), DType::f32)) {
  if (backend_->is_exact()) require_fixed_point_capacity(spec);
  for (int id = 0; id < spec.expert_count; ++id) {
    const Range columns = load_expert(context.loader, spec.make_expert(id), spec.layer_index * spec.expert_count + id);
    Expert& expert = experts_.back();
    if (spec.gate_up_biases) {
      expert.gate_up_bias = get_bias_row(gate_up_biases_, *spec.gate_up_biases, id) + 2 * columns.begin;
    }
    if (spec.down_biases && context.rank.shard.rank == 0) {
      expert.down_bias = get_bias_row(down_biases_, *spec.down_biases, id);
    }
  }
  if (spec.shared_expert) load_expert(context.loader, *spec.shared_expert, spec.layer_index);
  expert_table_ = backend_->make_expert_table(experts_);

  const auto reserve_assignment_rows = [&](std::string_view name, Index column_count) {
    // The rows of a token's assignments take the space of one wide row.
    ScratchMatrix matrix = context.workspace.reserve_matrix(name, slot_count_ * round_up(column_count, kRowAlignment));
    matrix.column_count = column_count;
    return matrix;
  };
  intermediate_ = reserve_assignment_rows(
      "mlp.intermediate", std::ranges::max(experts_ | std::views::transform(&Expert::get_intermediate_size)));
  expert_outputs_ =
      reserve_assignment_rows("moe.expert_outputs", backend_->is_exact() ? 0 : context.workspace.get_hidden_size());
  const auto get_route_bytes = [slot_count = slot_count_](const WorkspaceLimits& limits) {
    static_assert(sizeof(std::int32_t) == sizeof(float));
    return limits.row_count * slot_count * Index{sizeof(float)};
  };
  expert_ids_ = context.workspace.reserve_buffer("moe.expert_ids", get_route_bytes);
  route_weights_ = context.workspace.reserve_buffer("moe.route_weights", get_route_bytes);
}

Range Moe::load_expert(WeightLoader& loader, MlpSpec spec, int rotation) {
  require(spec.is_gated() && !spec.up.bias && !spec.down.bias, "expert '{}' must be gated and have no bias",
          spec.down.weight.segments.front().tensor);
  for (WeightSpec* weight : {&spec.up.weight, &spec.down.weight}) {
    for (TensorSegment& segment : weight->segments) {
      if (segment.sharding) segment.sharding->rotation = rotation;
    }
  }
  activation_ = spec.activation;
  const Range columns = spec.down.weight.segments.front().get_local_range(loader.get_rank().shard);
  const RowOrder order = spec.is_interleaved ? std::identity{} : make_gate_up_order(columns.size());
  Expert& expert = experts_.emplace_back();
  expert.gate_up = weights_.emplace_back(loader.load_linear_weight(std::move(spec.up.weight), order)).get();
  expert.down = weights_.emplace_back(loader.load_linear_weight(std::move(spec.down.weight))).get();
  return columns;
}

Partial Moe::forward(const LinearInput& input, const Workspace& workspace) const {
  const LinearInput normalized = input.materialize(*backend_);
  return forward(normalized, normalized.values, workspace);
}

Partial Moe::forward(const LinearInput& router_input, const Matrix& expert_input, const Workspace& workspace) const {
  const Index row_count = expert_input.row_count;
  const Matrix logits = workspace.get_matrix(logits_, row_count);
  const Routes routes{workspace.get_array<std::int32_t>(expert_ids_), workspace.get_array<float>(route_weights_),
                      row_count, slot_count_};
  router_.forward(router_input, StoreEpilogue{logits});
  backend_->run(RouteOp{logits, get_data<float>(correction_bias_), routing_, routes, has_shared_gate_,
                        get_data<float>(expert_scales_)});
  const ExpertsOp experts{.input = expert_input,
                          .routes = routes,
                          .experts = experts_,
                          .table = expert_table_.get(),
                          .has_shared_expert = has_shared_expert_,
                          .activation = activation_,
                          .swiglu = swiglu_,
                          .intermediate = workspace.get_matrix(intermediate_, routes.get_assignment_count()),
                          .expert_outputs = workspace.get_matrix(expert_outputs_, routes.get_assignment_count())};
  return {*backend_, experts, workspace.get_partial_buffer()};
}

}  // namespace rankwise
