#include "kernels/operations.hpp"

#include <algorithm>
#include <string_view>

#include "core/error.hpp"

namespace rankwise {
namespace {

/// Each overload validates an operation's shapes, and returns false if the operation has no work.
class ShapeValidator {
 public:
  explicit ShapeValidator(DType activation_type) : activation_type_(activation_type) {}

  bool operator()(const EmbedOp& op) const {
    const WeightFormat& format = op.table->get_format();
    require(!format.is_quantized() || (format.encoding == WeightEncoding::int8 && format.get_group_count() == 1),
            "embed: table must be dense, or int8 with one group");
    check_shape("embed: output", op.output, op.output.row_count, op.table->get_column_count());
    return !op.output.empty();
  }

  bool operator()(const GatherOp& op) const {
    check_shape("gather: input", op.input, op.input.row_count, op.output.column_count);
    check_shape("gather: output", op.output, op.output.row_count, op.input.column_count);
    return !op.output.empty();
  }

  bool operator()(const RopeCosSinOp& op) const {
    check_shape("rope_cos_sin: output", op.output, op.output.row_count, round_up(op.output.column_count, 2),
                DType::f32);
    return !op.output.empty();
  }

  bool operator()(const ScaleQueriesOp& op) const {
    require(op.scaling.interval > 0, "scale_queries: interval={} must be positive", op.scaling.interval);
    check_shape("scale_queries: queries", op.queries, op.queries.row_count, op.queries.column_count);
    return !op.queries.empty();
  }

  bool operator()(const AddNormOp& op) const {
    const Index row_count = op.update.row_count;
    const Index column_count = op.update.column_count;
    if (op.residual.data != nullptr) check_shape("add_norm: residual", op.residual, row_count, column_count);
    check_shape("add_norm: update", op.update, row_count, column_count);
    check_shape("add_norm: sum", op.sum, row_count, column_count);
    check_shape("add_norm: output", op.output, row_count, column_count);
    return !op.update.empty();
  }

  bool operator()(const LinearOp& op) const {
    if (op.prologue) {
      (*this)(*op.prologue);
      check_shape("linear: the prologue's output", op.prologue->output, op.input.row_count, op.input.column_count);
    }
    check_shape("linear: input", op.input, op.input.row_count, op.weight->get_column_count());
    std::visit([&](const auto& epilogue) { check_epilogue(epilogue, op.input.row_count, op.weight->get_row_count()); },
               op.epilogue);
    return op.input.row_count > 0 && op.weight->get_row_count() > 0;
  }

  bool operator()(const RoundSumsOp& op) const {
    check_shape("round_sums: output", op.output, op.sums.row_count, op.sums.column_count);
    return !op.output.empty();
  }

  bool operator()(const SigmoidGateOp& op) const {
    check_shape("sigmoid_gate: gates", op.gates, op.values.row_count, op.values.column_count);
    check_shape("sigmoid_gate: values", op.values, op.gates.row_count, op.gates.column_count);
    return !op.values.empty();
  }

  bool operator()(const SoftcapOp& op) const {
    require(op.cap > 0, "softcap: cap={} must be positive", op.cap);
    check_shape("softcap: logits", op.logits, op.logits.row_count, op.logits.column_count, DType::f32);
    return !op.logits.empty();
  }

  bool operator()(const RouteOp& op) const {
    const Index expert_count = op.get_expert_count();
    const RoutingRule& rule = op.rule;
    check_shape("route: logits", op.logits, op.routes.row_count, op.logits.column_count, DType::f32);
    require(expert_count <= kMaxExpertCount && 0 < rule.selected_group_count &&
                rule.selected_group_count <= rule.group_count && expert_count % rule.group_count == 0 &&
                0 < rule.top_k && rule.top_k <= expert_count / rule.group_count * rule.selected_group_count,
            "route: cannot select top_k={} of {} experts (at most {}) from {} of {} equal groups", rule.top_k,
            expert_count, kMaxExpertCount, rule.selected_group_count, rule.group_count);
    require(op.routes.slot_count == rule.top_k || op.routes.slot_count == rule.top_k + 1,
            "route: slot_count={} must be top_k={}, or one more for a shared expert", op.routes.slot_count, rule.top_k);
    return op.routes.row_count > 0;
  }

  bool operator()(const ExpertsOp& op) const {
    const Index hidden_size = op.input.column_count;
    require(op.routes.slot_count <= std::ssize(op.experts) && op.experts.size() <= kMaxExpertCount + 1,
            "experts: slot_count={} does not fit {} experts", op.routes.slot_count, op.experts.size());
    Index max_size = 0;
    for (const Expert& expert : op.experts) {
      require(expert.gate_up->get_row_count() == 2 * expert.get_intermediate_size() &&
                  expert.gate_up->get_column_count() == hidden_size && expert.down->get_row_count() == hidden_size,
              "experts: an expert's weights do not match hidden_size={} and intermediate_size={}", hidden_size,
              expert.get_intermediate_size());
      max_size = std::max(max_size, expert.get_intermediate_size());
    }
    check_shape("experts: input", op.input, op.routes.row_count, hidden_size);
    check_shape("experts: intermediate", op.intermediate, op.routes.get_assignment_count(), max_size);
    if (op.is_fixed_point()) {
      check_epilogue(FixedPointEpilogue{.sums = op.sums}, op.input.row_count, hidden_size);
    } else {
      check_shape("experts: expert outputs", op.expert_outputs, op.routes.get_assignment_count(), hidden_size);
      check_shape("experts: output", op.output, op.input.row_count, hidden_size);
    }
    return !op.input.empty();
  }

  bool operator()(const MeanSquaresOp& op) const {
    check_shape("mean_squares: output", op.output, op.qkv.row_count,
                op.queries.global_head_count + op.keys.global_head_count, DType::f32);
    return op.qkv.row_count > 0;
  }

  bool operator()(const QkNormOp& op) const {
    if (!op.mean_squares.empty()) {
      const Index term_count = round_up(op.mean_squares.column_count, op.epilogue.cache.heads.group_size + 1);
      check_shape("qk_norm: mean squares", op.mean_squares, op.qkv.row_count, term_count, DType::f32);
    }
    check_epilogue(op.epilogue, op.qkv.row_count, op.qkv.column_count);
    return !op.qkv.empty();
  }

  bool operator()(const CacheLatentsOp& op) const {
    check_shape("cache_latents: values", op.values, op.values.row_count, op.layout.latent_dim);
    require(op.layout.get_page_width() % 2 == 0, "cache_latents: page_width={} must be even",
            op.layout.get_page_width());
    return !op.values.empty();
  }

  bool operator()(const HeadGemmOp& op) const {
    check_dense("head_gemm: weight", *op.weight);
    const Index input_width = op.weight->get_column_count() * (op.splits_columns ? 1 : op.head_count);
    const Index output_width = op.weight->get_row_count() * (op.splits_columns ? op.head_count : 1);
    check_shape("head_gemm: input", op.input, op.output.row_count,
                Index{op.head_count} * op.passthrough_size + input_width);
    check_shape("head_gemm: output", op.output, op.input.row_count,
                Index{op.head_count} * op.passthrough_size + output_width);
    return !op.output.empty();
  }

  bool operator()(const ScorePagesOp& op) const {
    (*this)(op.attention);
    require(op.attention.selected_pages.has_value(), "score_pages: the attention operation has no selected_pages");
    require(op.scores.row_count == op.attention.queries.row_count &&
                op.scores.local_heads.size() == op.attention.cache.heads.kv_count,
            "score_pages: scores for {} rows and {} KV heads do not match the attention operation", op.scores.row_count,
            op.scores.local_heads.size());
    return op.scores.get_word_count() > 0;
  }

  bool operator()(const SelectPagesOp& op) const { return op.scores.row_count > 0 && !op.scores.local_heads.empty(); }

  bool operator()(const LinearAttentionOp& op) const {
    check_shape("linear_attention: qkv", op.qkv, op.output.row_count, op.cache.heads.get_value_columns().end);
    check_shape("linear_attention: output", op.output, op.qkv.row_count, op.cache.heads.get_output_width());
    return !op.output.empty();
  }

  bool operator()(const GatedDeltaNetOp& op) const {
    const Heads& heads = op.shape.heads;
    const Index row_count = op.output.row_count;
    require(std::max(heads.key_size, heads.value_size) <= kMaxDeltaNetHeadSize,
            "gated_delta_net: key_size={} and value_size={} must be at most {}", heads.key_size, heads.value_size,
            kMaxDeltaNetHeadSize);
    check_shape("gated_delta_net: inputs", op.inputs, row_count,
                op.shape.get_channel_count() + heads.get_output_width());
    check_shape("gated_delta_net: gates", op.gates, row_count, Index{2} * heads.query_count, DType::f32);
    check_shape("gated_delta_net: output", op.output, row_count, heads.get_output_width());
    return !op.output.empty();
  }

  bool operator()(const PagedAttentionOp& op) const {
    const Heads& heads = op.cache.heads;
    const Index row_count = op.queries.row_count;
    check_shape("paged_attention: queries", op.queries, row_count, heads.get_query_columns().size());
    if (op.parts) {
      require(op.parts->row_count == row_count && op.parts->head_count == heads.query_count,
              "paged_attention: parts have {} rows and {} heads, but should have {} and {}", op.parts->row_count,
              op.parts->head_count, row_count, heads.query_count);
    } else {
      require(!op.cache.partition.is_split, "paged_attention: a split cache requires parts");
      check_shape("paged_attention: output", op.output, row_count, heads.get_output_width());
    }
    require(!op.cache.format.is_fp8 || !(op.selected_pages || std::holds_alternative<LowRankCache>(op.mode)),
            "paged_attention: sparse and low-rank attention do not support an FP8 cache");
    if (const auto* low_rank = std::get_if<LowRankCache>(&op.mode)) {
      check_dense("paged_attention: key_weight", *low_rank->up_projection.key_weight);
      check_dense("paged_attention: value_weight", *low_rank->up_projection.value_weight);
    }
    return !op.queries.empty();
  }

  bool operator()(const MergeAttentionOp& op) const {
    check_shape("merge_attention: output", op.output, op.parts.row_count, op.parts.head_count * op.parts.value_size);
    return !op.output.empty();
  }

  bool operator()(const DenseAttentionOp& op) const {
    require(op.sequence_count > 0 && op.queries.row_count % op.sequence_count == 0 &&
                op.keys.row_count % op.sequence_count == 0,
            "dense_attention: {} queries and {} keys are not divisible by sequence_count={}", op.queries.row_count,
            op.keys.row_count, op.sequence_count);
    check_shape("dense_attention: queries", op.queries, op.output.row_count, op.heads.get_query_columns().size());
    check_shape("dense_attention: keys", op.keys, op.values.row_count, op.heads.get_key_columns().size());
    check_shape("dense_attention: values", op.values, op.keys.row_count, op.heads.get_value_columns().size());
    check_shape("dense_attention: output", op.output, op.queries.row_count, op.heads.get_output_width());
    return !op.output.empty();
  }

  bool operator()(const MaskLogitsOp& op) const { return has_rows(op.logits) && op.logits.values.column_count > 0; }
  bool operator()(const PenalizeOp& op) const { return has_rows(op.logits) && op.logits.values.column_count > 0; }
  bool operator()(const SampleOp& op) const { return has_rows(op.logits); }
  bool operator()(const HistogramOp& op) const { return has_rows(op.logits) && op.logits.values.column_count > 0; }
  bool operator()(const SelectThresholdOp& op) const { return op.row_count > 0; }
  bool operator()(const LogprobsOp& op) const { return has_rows(op.logits); }
  bool operator()(const CopyPagesOp& op) const { return !op.copies.empty() && op.bytes_per_page > 0; }
  bool operator()(const ZeroPagesOp& op) const { return !op.pages.empty() && op.bytes_per_page > 0; }

 private:
  static void check_shape(std::string_view name, const Matrix& matrix, Index row_count, Index column_count,
                          DType type) {
    if (matrix.row_count == row_count && matrix.column_count == column_count && matrix.type == type) return;
    fail("{} is {} [{}, {}], but should be {} [{}, {}]", name, get_dtype_name(matrix.type), matrix.row_count,
         matrix.column_count, get_dtype_name(type), row_count, column_count);
  }

  void check_shape(std::string_view name, const Matrix& matrix, Index row_count, Index column_count) const {
    check_shape(name, matrix, row_count, column_count, activation_type_);
  }

  static void check_dense(std::string_view name, const Weight& weight) {
    require(!weight.get_format().is_quantized(), "{} is quantized, but this operation takes only dense weights", name);
  }

  static bool has_rows(const LogitSlice& logits) {
    check_shape("logits", logits.values, logits.values.row_count, logits.values.column_count, DType::f32);
    return logits.values.row_count > 0;
  }

  void check_epilogue(const StoreEpilogue& store, Index row_count, Index width) const {
    const bool is_f32 = store.output.type == DType::f32;
    check_shape("linear: output", store.output, row_count, width, is_f32 ? DType::f32 : activation_type_);
  }

  void check_epilogue(const ActivationEpilogue& activate, Index row_count, Index width) const {
    require(activate.gated || activate.function != Activation::clamped_swiglu, "linear: clamped_swiglu must be gated");
    require(!activate.gated || width % 2 == 0, "linear: a gated weight needs an even row count, got {}", width);
    check_shape("linear: output", activate.output, row_count, activate.gated ? width / 2 : width);
  }

  void check_epilogue(const RopeCacheEpilogue& rotate, Index row_count, Index width) const {
    const Heads& heads = rotate.cache.heads;
    require(width == heads.get_value_columns().end, "linear: the weight has {} rows, but [Q|K|V] has {}", width,
            heads.get_value_columns().end);
    require(heads.key_size % 2 == 0 && heads.value_size % 2 == 0 && rotate.cos_sin.column_count <= heads.key_size,
            "linear: key_size={} and value_size={} must be even, and key_size at least rotary_size={}", heads.key_size,
            heads.value_size, rotate.cos_sin.column_count);
    check_shape("linear: queries", rotate.queries, row_count,
                rotate.queries.column_count == width ? width : heads.get_query_columns().size());
  }

  static void check_epilogue(const FixedPointEpilogue& sum, Index row_count, Index width) {
    require(sum.sums.row_count == row_count && sum.sums.column_count == width,
            "linear: the sums are [{}, {}], but should be [{}, {}]", sum.sums.row_count, sum.sums.column_count,
            row_count, width);
  }

  DType activation_type_;
};

}  // namespace

bool validate_operation(const Operation& operation, DType activation_type) {
  return std::visit(ShapeValidator(activation_type), operation);
}

}  // namespace rankwise
