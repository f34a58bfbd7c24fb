#include "models/families/experts.hpp"

#include <algorithm>
#include <utility>

namespace rankwise {
namespace {

void for_each_segment(MlpSpec& expert, const auto& visit) {
  for (WeightSpec* weight : {&expert.up.weight, &expert.down.weight}) std::ranges::for_each(weight->segments, visit);
}

void read_deepseek_v2_routing(const Config& config, MoeConfig& moe) {
  require_setting<std::string>(config, "scoring_func", "softmax");
  require_setting(config, "norm_topk_prob", false);  // DeepSeek's code applies it, but transformers does not.
  require_setting(config, "mlp_bias", false);
  const auto method = config.get<std::string>("topk_method", "greedy");
  if (method == "group_limited_greedy") return read_expert_groups(config, moe);
  if (method != "greedy") config.throw_invalid_value("topk_method", "must be greedy or group_limited_greedy");
}

void read_deepseek_v3_routing(const Config& config, MoeConfig& moe) {
  require_setting<std::string>(config, "scoring_func", "sigmoid");
  require_setting<std::string>(config, "topk_method", "noaux_tc");
  moe.routing.scoring = ScoringFunction::sigmoid;
  moe.routing.normalizes = config.get("norm_topk_prob", !config.is_null("norm_topk_prob"));
  moe.routing.sums_top_two = true;
  read_expert_groups(config, moe);
}

}  // namespace

MoeConfig read_moe_config(const Config& config, std::string_view count_key, std::string_view alias_key,
                          std::string_view size_key) {
  const int count = config.get_in_range(config.has(alias_key) ? alias_key : count_key, 1, kMaxExpertCount);
  return {count, config.get_positive_int(size_key), {.top_k = config.get_in_range("num_experts_per_tok", 1, count)}};
}

void read_expert_groups(const Config& config, MoeConfig& moe) {
  RoutingRule& rule = moe.routing;
  rule.group_count = config.get_in_range("n_group", 1, moe.expert_count / (rule.sums_top_two ? 2 : 1));
  if (moe.expert_count % rule.group_count != 0) {
    config.throw_invalid_value("n_group", fmt::format("does not divide the {} routed experts", moe.expert_count));
  }
  rule.selected_group_count =
      config.get_in_range("topk_group", ceil_div(rule.top_k, moe.expert_count / rule.group_count), rule.group_count);
}

MlpSpec make_expert_spec(const std::string& prefix, ExpertNames names, Index hidden_size, Index intermediate_size,
                         Activation activation) {
  const ShardingSpec blocks = make_block_partition(intermediate_size);
  return {make_column_parallel(
              {{prefix + names.gate, intermediate_size, blocks}, {prefix + names.up, intermediate_size, blocks}},
              hidden_size, {}),
          make_row_parallel(prefix + names.down, hidden_size, blocks, {}), activation};
}

MoeSpec make_moe_spec(const LlamaLayer& layer, const std::string& module, const MoeConfig& moe, ExpertNames names) {
  const std::string prefix = layer.prefix + module;
  const auto make_expert = [=, hidden_size = layer.hidden_size, activation = layer.spec.mlp.activation](int id) {
    return make_expert_spec(fmt::format("{}.experts.{}.", prefix, id), names, hidden_size, moe.intermediate_size,
                            activation);
  };
  return {.router = make_replicated_linear(prefix + ".gate", moe.expert_count, layer.hidden_size, {}),
          .routing = moe.routing,
          .expert_count = moe.expert_count,
          .make_expert = make_expert,
          .layer_index = layer.index};
}

MlpSpec make_fused_expert(const LlamaLayer& layer, const std::string& gate_up, const std::string& down,
                          Index intermediate_size) {
  const auto make_part = [&](Index offset) {
    return OutputPart{gate_up, 2 * intermediate_size, make_block_partition(intermediate_size, offset)};
  };
  return {make_column_parallel({make_part(0), make_part(intermediate_size)}, layer.hidden_size, {}),
          make_row_parallel(down, layer.hidden_size, make_block_partition(intermediate_size), {}),
          layer.spec.mlp.activation};
}

MlpSpec remove_weight_suffix(MlpSpec expert) {
  for_each_segment(expert, [](TensorSegment& segment) { segment.tensor.resize(segment.tensor.rfind(".weight")); });
  return expert;
}

std::function<MlpSpec(int)> stack_experts(MlpSpec expert, int expert_count) {
  for_each_segment(expert, [&](TensorSegment& segment) { segment.shape.insert(segment.shape.begin(), expert_count); });
  return [stacked = std::move(expert)](int id) {
    MlpSpec selected = stacked;
    for_each_segment(selected, [&](TensorSegment& segment) { segment.outer_index = id; });
    return selected;
  };
}

DeepseekExperts::DeepseekExperts(const Config& config, Version version, double default_scale)
    : version_(version), dense_layer_count_(config.get<int>("first_k_dense_replace")) {
  if (dense_layer_count_ >= config.get_positive_int("num_hidden_layers")) return;
  require_setting(config, "moe_layer_freq", 1);
  const char* const alias_key = version == Version::v2 ? "num_experts" : "num_local_experts";
  moe_ = read_moe_config(config, "n_routed_experts", alias_key, "moe_intermediate_size");
  if (version == Version::v2) {
    read_deepseek_v2_routing(config, moe_);
  } else {
    read_deepseek_v3_routing(config, moe_);
  }
  moe_.routing.scale = static_cast<float>(config.get_positive_number("routed_scaling_factor", default_scale));
  if (config.has("n_shared_experts")) {
    shared_size_ = moe_.intermediate_size * config.get_in_range("n_shared_experts", 0, kMaxExpertCount);
  }
}

void DeepseekExperts::customize_layer(LlamaLayer& layer) const {
  if (layer.index < dense_layer_count_) return;
  MoeSpec& moe = layer.spec.moe.emplace(make_moe_spec(layer, "mlp", moe_));
  if (version_ == Version::v3) {
    moe.correction_bias = make_replicated_spec(layer.prefix + "mlp.gate.e_score_correction_bias", {moe.expert_count});
  }
  if (shared_size_ == 0) return;
  moe.shared_expert = make_expert_spec(layer.prefix + "mlp.shared_experts.", {}, layer.hidden_size, shared_size_,
                                       layer.spec.mlp.activation);
}

void ignore_prediction_layers(const Config& config, ModelSpec& model) {
  constexpr int kMaxCount = 16;
  const char* const key = config.has("num_nextn_predict_layers") ? "num_nextn_predict_layers" : "num_mtp_layers";
  const int count = config.has(key) ? config.get_in_range(key, 0, kMaxCount) : 1;
  for (int i = 0; i < count; ++i) {
    model.naming.unused_prefixes.push_back(fmt::format("layers.{}.", model.layers.size() + i));
  }
}

}  // namespace rankwise
