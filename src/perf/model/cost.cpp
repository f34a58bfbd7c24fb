#include "perf/model/cost.hpp"

#include <algorithm>
#include <array>
#include <cmath>
#include <ranges>
#include <span>

namespace rankwise {
namespace {

constexpr double kWordBytes = sizeof(std::uint64_t);

double multiply(auto... factors) { return (... * static_cast<double>(factors)); }

double count_bytes(const auto&... matrices) {
  return (... + multiply(matrices.row_count, matrices.column_count, get_element_size(matrices.type)));
}

double count_weight_elements(const Weight* weight) {
  return weight == nullptr ? 0 : multiply(weight->get_row_count(), weight->get_column_count());
}

void add_gemm_flops(Cost& cost, const Weight* weight, double row_count) {
  const double flops = 2 * row_count * count_weight_elements(weight);
  cost.flops += flops;
  if (weight == nullptr || !weight->get_format().is_quantized()) return;
  cost.encoding = weight->get_format().encoding;
  if (cost.encoding == WeightEncoding::int8) cost.int8_flops += flops;
  if (get_code_bits(cost.encoding) == 4) cost.four_bit_flops += flops;
}

/// Returns the FLOPs of one query-key pair over all heads: the QK score and the weighted value.
double count_flops_per_pair(const Heads& heads) {
  return multiply(2, heads.query_count, heads.key_size + heads.value_size);
}

/// Returns the number of query-key pairs of the first `length` positions. A `window` of 0 means full attention.
double count_causal_pairs(Index length, Index window) {
  const Index ramp = window > 0 ? std::min(length, window) : length;
  return multiply(ramp, ramp + 1) / 2 + multiply(length - ramp, ramp);
}

/// Returns the number of query-key pairs of the first `length` positions when each reads at most `budget` pages: its
/// own page up to itself, and `budget - 1` full pages.
double count_sparse_pairs(Index length, Index budget) {
  const Index dense = std::min(length, budget * kPageTokens);
  const Index sparse = length - dense;
  return count_causal_pairs(dense, 0) + multiply(sparse, budget - 1, kPageTokens) +
         multiply(sparse / kPageTokens, count_causal_pairs(kPageTokens, 0)) +
         count_causal_pairs(sparse % kPageTokens, 0);
}

/// The amount of attention work for one sequence in one step.
struct AttentionExtent {
  double pair_count = 0;  ///< Query-key pairs.
  double key_count = 0;   ///< Distinct keys read.
};

AttentionExtent compute_attention_extent(const PagedAttentionOp& op, const SequenceRows& sequence, Index budget) {
  const Index cached = sequence.length - sequence.row_count;
  double pair_count = count_causal_pairs(sequence.length, op.mask.window) - count_causal_pairs(cached, op.mask.window);
  if (budget > 0) {
    pair_count = std::min(pair_count, count_sparse_pairs(sequence.length, budget) - count_sparse_pairs(cached, budget));
  }
  return {pair_count,
          std::min(pair_count, multiply(sequence.length - op.mask.get_visible_keys(static_cast<int>(cached)).begin))};
}

/// Computes the cost of an operation, with one overload for each operation type.
class CostVisitor {
 public:
  CostVisitor(DType dtype, bool lengths_on_host)
      : dtype_(dtype), element_bytes_(multiply(get_element_size(dtype))), lengths_on_host_(lengths_on_host) {}

  Cost operator()(const EmbedOp& op) const { return make_elementwise_cost("embed", count_bytes(op.output)); }
  Cost operator()(const GatherOp& op) const { return make_elementwise_cost("gather", 2 * count_bytes(op.output)); }
  Cost operator()(const RopeCosSinOp& op) const {
    return make_elementwise_cost("rope_cos_sin", count_bytes(op.output));
  }
  Cost operator()(const ScaleQueriesOp& op) const {
    return make_elementwise_cost("scale_queries", 2 * count_bytes(op.queries));
  }
  Cost operator()(const SigmoidGateOp& op) const {
    return make_elementwise_cost("sigmoid_gate", 3 * count_bytes(op.values));
  }
  Cost operator()(const SoftcapOp& op) const { return make_elementwise_cost("softcap", 2 * count_bytes(op.logits)); }
  Cost operator()(const AddNormOp& op) const {
    return make_elementwise_cost("add_norm", count_bytes(op.residual, op.update, op.sum, op.output));
  }
  Cost operator()(const RoundSumsOp& op) const {
    return make_elementwise_cost("round_sums", multiply(op.sums.get_word_count(), kWordBytes) + count_bytes(op.output));
  }
  Cost operator()(const MeanSquaresOp& op) const { return make_elementwise_cost("mean_squares", count_bytes(op.qkv)); }
  Cost operator()(const QkNormOp& op) const { return make_elementwise_cost("qk_norm", 2 * count_bytes(op.qkv)); }
  Cost operator()(const CacheLatentsOp& op) const {
    return make_elementwise_cost("cache_latents", 2 * count_bytes(op.values));
  }
  Cost operator()(const SelectPagesOp& op) const {
    return make_elementwise_cost(
        "select_pages", multiply(op.scores.row_count, op.scores.local_heads.size(), op.scores.page_count, kWordBytes));
  }
  Cost operator()(const SampleOp& op) const { return make_elementwise_cost("sample", count_bytes(op.logits.values)); }
  Cost operator()(const PenalizeOp& op) const {
    return make_elementwise_cost("penalize", multiply(op.logits.values.row_count, sizeof(Penalty)));
  }
  Cost operator()(const MaskLogitsOp& op) const { return make_elementwise_cost("mask", count_bytes(op.logits.values)); }
  Cost operator()(const HistogramOp& op) const {
    return make_elementwise_cost("histogram", count_bytes(op.logits.values));
  }
  Cost operator()(const SelectThresholdOp& op) const {
    return make_elementwise_cost("select_threshold", multiply(op.row_count, kBinCount, kWordBytes));
  }
  Cost operator()(const LogprobsOp& op) const {
    return make_elementwise_cost("logprobs", count_bytes(op.logits.values));
  }
  Cost operator()(const CopyPagesOp& op) const {
    return make_elementwise_cost("copy_pages", multiply(2, op.copies.size(), op.bytes_per_page));
  }
  Cost operator()(const ZeroPagesOp& op) const {
    return make_elementwise_cost("zero_pages", multiply(op.pages.size(), op.bytes_per_page));
  }

  Cost operator()(const LinearOp& op) const {
    const double result_bytes =
        multiply(op.input.row_count, op.weight->get_row_count(), get_element_size(op.input.type));
    Cost cost =
        std::visit([&](const auto& epilogue) { return compute_epilogue_cost(epilogue, result_bytes); }, op.epilogue);
    if (op.prologue) cost.activation_bytes += (*this)(*op.prologue).activation_bytes;
    return add_gemm_cost(cost, op.input, op.weight);
  }

  Cost operator()(const RouteOp& op) const { return make_elementwise_cost("route", count_bytes(op.logits)); }

  /// Returns the expected cost if every row selects its routed experts uniformly and independently.
  Cost operator()(const ExpertsOp& op) const {
    const int shared_count = op.has_shared_expert ? 1 : 0;
    const Index routed_count = std::ssize(op.experts) - shared_count;
    Cost cost{"experts", CostCategory::gemm};
    cost.activation_bytes =
        2 * count_bytes(op.input, op.intermediate, op.expert_outputs) + multiply(op.sums.get_word_count(), kWordBytes);
    for (const auto& [id, expert] : std::views::enumerate(op.experts)) {
      const double probability =
          id < routed_count ? multiply(op.routes.slot_count - shared_count) / multiply(routed_count) : 1;
      const double read_probability = 1 - std::pow(1 - probability, op.input.row_count);
      for (const Weight* weight : {expert.gate_up, expert.down}) {
        cost.bytes += read_probability * count_weight_bytes(weight);
        add_gemm_flops(cost, weight, multiply(probability, op.input.row_count));
      }
    }
    return cost;
  }

  Cost operator()(const HeadGemmOp& op) const {
    return add_gemm_cost(make_elementwise_cost("per_head_gemm", count_bytes(op.output)), op.input, op.weight);
  }

  Cost operator()(const PagedAttentionOp& op) const {
    const Heads& heads = op.cache.heads;
    const std::optional<LatentLayout> latents = op.get_latent_layout();
    const auto* low_rank = std::get_if<LowRankCache>(&op.mode);
    const double up_projection_element_count = low_rank == nullptr
                                                   ? 0
                                                   : count_weight_elements(low_rank->up_projection.key_weight) +
                                                         count_weight_elements(low_rank->up_projection.value_weight);
    Cost cost{"paged_attention", CostCategory::attention, up_projection_element_count * element_bytes_, 0,
              count_bytes(op.queries, op.output)};
    for (const SequenceRows& sequence : get_unpadded_sequences(op.batch)) {
      const auto [pair_count, key_count] =
          compute_attention_extent(op, sequence, op.selected_pages ? op.selected_pages->budget : 0);
      const Index width = latents ? Index{latents->get_page_width()} * latents->get_part_count(sequence)
                                  : heads.get_kv_elements_per_token();
      cost.bytes += multiply(key_count, width, op.cache.format.get_stored_size(dtype_));
      cost.flops += pair_count * count_flops_per_pair(heads);
      if (latents) cost.flops += multiply(2, key_count, up_projection_element_count, width) / latents->latent_dim;
    }
    if (const PagePartition& partition = op.cache.partition; partition.is_split) {
      const double owned_fraction = (partition.end - partition.begin) / multiply(heads.kv_count, kPageClassCount);
      cost.bytes *= owned_fraction;
      cost.flops *= owned_fraction;
      cost.activation_bytes += multiply(op.parts->get_size(), sizeof(float));
    }
    return cost;
  }

  Cost operator()(const MergeAttentionOp& op) const {
    return {"merge_attention", CostCategory::attention, 0, 0,
            multiply(op.parts.get_size(), sizeof(float)) + count_bytes(op.output)};
  }

  Cost operator()(const ScorePagesOp& op) const {
    const Heads& heads = op.attention.cache.heads;
    Cost cost{"score_pages", CostCategory::attention, 0, 0, multiply(op.scores.get_word_count(), kWordBytes)};
    for (const SequenceRows& sequence : get_unpadded_sequences(op.attention.batch)) {
      if (!op.attention.is_sparse_at(sequence.length - 1)) continue;
      const auto [pair_count, key_count] = compute_attention_extent(op.attention, sequence, 0);
      cost.bytes += multiply(key_count / kPageTokens, heads.kv_count, 2, heads.get_key_bound_size(), element_bytes_);
      cost.flops += multiply(pair_count / kPageTokens, heads.query_count, 4, heads.key_size);
    }
    return cost;
  }

  /// Each row updates the states of its KV heads, and each query head multiplies one state. The states are read once
  /// and written once.
  Cost operator()(const LinearAttentionOp& op) const {
    const Heads& heads = op.cache.heads;
    Cost cost{"linear_attention", CostCategory::attention, 0, 0, count_bytes(op.qkv, op.output)};
    for (const SequenceRows& sequence : get_unpadded_sequences(op.batch)) {
      const double state = multiply(heads.get_state_size(), get_element_size(DType::f32));
      cost.bytes += state;
      cost.activation_bytes += state;
      cost.flops +=
          multiply(2, sequence.row_count, heads.kv_count + heads.query_count, heads.key_size, heads.value_size + 1);
    }
    return cost;
  }

  /// Each row multiplies a state twice and updates it once. The states are read once and written once.
  Cost operator()(const GatedDeltaNetOp& op) const {
    const Heads& heads = op.shape.heads;
    const double matrix_size = multiply(heads.query_count, heads.key_size, heads.value_size);
    const double history_size = multiply(op.shape.get_history_length(0), op.shape.get_history_width());
    Cost cost{"gated_delta_net", CostCategory::attention, 0, 0, count_bytes(op.inputs, op.gates, op.output)};
    for (const SequenceRows& sequence : get_unpadded_sequences(op.batch)) {
      cost.bytes += multiply(matrix_size + history_size, sizeof(float));
      cost.activation_bytes += multiply(matrix_size, sizeof(float));
      cost.flops += multiply(6, sequence.row_count, matrix_size);
    }
    return cost;
  }

  Cost operator()(const DenseAttentionOp& op) const {
    const Index query_count = op.queries.row_count / op.sequence_count;
    const Index key_count = op.keys.row_count / op.sequence_count;
    const double pair_count = op.causal ? count_causal_pairs(key_count, 0) -
                                              count_causal_pairs(std::max<Index>(0, key_count - query_count), 0)
                                        : multiply(query_count, key_count);
    return {"dense_attention", CostCategory::attention, 0,
            multiply(op.sequence_count, pair_count, count_flops_per_pair(op.heads)),
            count_bytes(op.queries, op.keys, op.values, op.output)};
  }

 private:
  static Cost make_elementwise_cost(std::string_view name, double bytes) {
    return {.name = name, .activation_bytes = bytes};
  }

  // The bytes that an epilogue moves for a GEMM result of `result_bytes`. `Activate` and `RotateAndCache` also read the
  // result back and write it again.
  static Cost compute_epilogue_cost(const StoreEpilogue& /*epilogue*/, double result_bytes) {
    return make_elementwise_cost("linear", result_bytes);
  }
  static Cost compute_epilogue_cost(const ActivationEpilogue& /*epilogue*/, double result_bytes) {
    return make_elementwise_cost("linear, activate", 3 * result_bytes);
  }
  static Cost compute_epilogue_cost(const RopeCacheEpilogue& /*epilogue*/, double result_bytes) {
    return make_elementwise_cost("linear, rotate", 3 * result_bytes);
  }
  static Cost compute_epilogue_cost(const FixedPointEpilogue& epilogue, double /*result*/) {
    return make_elementwise_cost("linear, exact", multiply(epilogue.sums.get_word_count(), kWordBytes));
  }

  double count_weight_bytes(const Weight* weight) const {
    return multiply(weight->get_format().get_byte_count(weight->get_row_count(), weight->get_column_count(), dtype_));
  }

  Cost add_gemm_cost(const Cost& epilogue_cost, const Matrix& input, const Weight* weight) const {
    Cost cost{epilogue_cost.name, CostCategory::gemm, count_weight_bytes(weight)};
    cost.activation_bytes = epilogue_cost.activation_bytes + count_bytes(input);
    add_gemm_flops(cost, weight, multiply(input.row_count));
    return cost;
  }

  /// Returns the batch's sequences without the trailing padding, or none if the lengths are in device memory.
  std::span<const SequenceRows> get_unpadded_sequences(const Batch& batch) const {
    if (!lengths_on_host_) return {};
    const std::span all(batch.sequences, batch.sequence_count);
    return {all.begin(), std::ranges::find(all, 0, &SequenceRows::length)};
  }

  DType dtype_;
  double element_bytes_;
  bool lengths_on_host_;
};

double TimeBreakdown::* get_category_member(CostCategory category) {
  constexpr std::array kMembers{&TimeBreakdown::gemm, &TimeBreakdown::attention, &TimeBreakdown::all_reduce,
                                &TimeBreakdown::waiting, &TimeBreakdown::other};
  return kMembers.at(static_cast<std::size_t>(category));
}

}  // namespace

std::string_view to_string(CostCategory category) {
  constexpr std::array kNames{"products", "attention", "all_reduce", "waiting", "other"};
  return kNames.at(static_cast<std::size_t>(category));
}

Cost compute_cost(const Operation& operation, DType dtype, bool lengths_on_host) {
  return std::visit(CostVisitor(dtype, lengths_on_host), operation);
}

Cost compute_collective_cost(Index bytes) {
  return {"all_reduce", CostCategory::all_reduce, static_cast<double>(bytes)};
}

double& TimeBreakdown::operator[](CostCategory category) { return this->*get_category_member(category); }
double TimeBreakdown::operator[](CostCategory category) const { return this->*get_category_member(category); }

void TimeBreakdown::add_scaled(const TimeBreakdown& term, double weight) {
  for (const CostCategory category : kCostCategories) (*this)[category] += weight * term[category];
}

}  // namespace rankwise
