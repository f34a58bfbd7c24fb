#include "cli/commands/plan.hpp"
#include "perf/measure/repeats.hpp"

namespace rankwise {
namespace {

Json serialize_rank_layout(const Plan& plan, std::span<const WeightClass> weights, Shard shard) {
  const auto serialize_range = [](Range range) { return Json::array({range.begin, range.end}); };
  const ModelSpec& spec = plan.spec;
  const DType type = plan.scenario.mode.dtype;
  Json rank{{"rank", shard.rank},
            {"q_heads", serialize_range(spec.get_heads().get_query_range(shard))},
            {"kv_heads", serialize_range(spec.get_heads().get_kv_range(shard))},
            {"weight_bytes", spec.get_weight_bytes(weights, shard, type)},
            {"kv_bytes_per_token", spec.get_kv_bytes_per_token(shard, type)}};
  if (spec.get_cache_layout().groups.has_recurrent_state()) {
    rank["state_bytes_per_sequence"] = spec.get_state_bytes(shard);
  }
  if (count_dropped_heads(spec) == 0 && spec.list_attention_classes().size() == 1) return rank;
  for (const DecoderLayerSpec& layer : spec.layers) {
    const HeadLayout& heads = layer.attention.heads;
    rank["layers"].push_back({{"q_head_ids", heads.get_query_ids(shard)}, {"kv_head_ids", heads.get_kv_ids(shard)}});
  }
  return rank;
}

Json serialize_case_prediction(const Plan& plan, const Prediction& size, std::size_t case_index) {
  const BenchCase& bench_case = plan.scenario.cases[case_index];
  const CasePrediction& prediction = size.cases[case_index];
  Json json{{"case", bench_case.name},
            {"kv_bytes", prediction.kv_bytes},
            {"fits", size.page_capacity ? Json(prediction.fits) : Json()},
            {"predicted_ms", nullptr},
            {"predicted_breakdown_ms", nullptr}};
  if (!prediction.seconds) return json;
  const double ms = 1e3 * prediction.seconds->get_total();
  json.update({{"predicted_ms", ms},
               {"predicted_breakdown_ms", serialize_breakdown(*prediction.seconds, 1e3)},
               {"predicted_tokens_per_second_per_rank", bench_case.get_tokens_per_second(ms) / size.tp_size}});
  return json;
}

Json serialize_prediction(const Plan& plan, const Prediction& size) {
  const std::optional<HardwareProfile>& hardware = plan.scenario.hardware;
  Json json{{"tp_size", size.tp_size}, {"weight_bytes", size.weight_bytes}};
  if (hardware) {
    json.update({{"hosts", hardware->get_host_count(size.tp_size)}, {"workspace_bytes", size.workspace_bytes}});
  }
  if (size.page_capacity && !size.cache_groups.has_token_pages()) {
    json["capacity_sequences"] = *size.page_capacity;
  }
  if (size.page_capacity && size.cache_groups.has_token_pages()) {
    json["capacity_tokens"] = size.cache_groups.get_token_capacity(*size.page_capacity);
  }
  for (std::size_t i = 0; i < size.cases.size(); ++i) {
    json["cases"].push_back(serialize_case_prediction(plan, size, i));
  }
  return json;
}

Json serialize_variant(const Plan& plan, const AttentionVariant& variant) {
  const Prediction& size = variant.prediction;
  const std::string_view quality_cost = variant.get_quality_cost();
  Json json{{"name", variant.name},
            {"how", variant.command},
            {"quality_cost", quality_cost.empty() ? Json() : Json(quality_cost)},
            {"needs_uptraining", variant.needs_uptraining()},
            {"weight_bytes", size.weight_bytes}};
  json.update(serialize_case_prediction(plan, size, 0));
  return json;
}

Json serialize_recommendation(const Plan& plan, const AttentionRecommendation& recommendation) {
  Json json{
      {"choice", recommendation.variants.front().name}, {"reason", recommendation.reason}, {"alternative", nullptr}};
  if (recommendation.alternative_index) {
    json["alternative"] = serialize_variant(plan, recommendation.variants[*recommendation.alternative_index]);
    json["alternative"]["reason"] = recommendation.alternative_reason;
  }
  for (const AttentionVariant& variant : recommendation.variants) {
    json["variants"].push_back(serialize_variant(plan, variant));
  }
  return json;
}

}  // namespace

std::string serialize_plan(const Plan& plan) {
  Json json{{"tp_size", plan.tp_size},
            {"dtype", get_dtype_name(plan.scenario.mode.dtype)},
            {"attention", get_attention_name(plan.spec)}};
  const std::vector<WeightClass> weights = plan.spec.list_weight_classes(plan.tp_size);
  for (int rank = 0; rank < plan.tp_size; ++rank) {
    json["ranks"].push_back(serialize_rank_layout(plan, weights, plan.get_shard(rank)));
  }
  if (const auto saving = compute_latent_cache_saving(plan.spec, plan.tp_size)) {
    json["latent_cache"] = {{"values_per_token", saving->latent_value_count},
                            {"plain_values_per_token", saving->uncompressed_value_count},
                            {"saves_nothing_from_tp_size", saving->break_even_tp_size}};
  }
  for (const Prediction& size : plan.predictions) json["sizes"].push_back(serialize_prediction(plan, size));
  if (const std::optional<HardwareProfile>& hardware = plan.scenario.hardware) {
    json["hardware"] = {{"name", hardware->name}, {"source", hardware->source}};
    json["recommended_tp_size"] = plan.size_recommendation.recommended != nullptr ? Json(plan.tp_size) : Json();
  }
  if (plan.sequence_split) json["sequence_split"] = serialize_prediction(plan, *plan.sequence_split);
  if (plan.target) json["deployment"] = serialize_deployments(plan);
  if (plan.attention_recommendation) json["advice"] = serialize_recommendation(plan, *plan.attention_recommendation);
  return json.dump() + "\n";
}

}  // namespace rankwise
