#include <ranges>

#include "cli/commands/plan.hpp"
#include "core/log.hpp"
#include "perf/report/table.hpp"

namespace rankwise {
namespace {

std::string format_predicted_ms(const CasePrediction& case_prediction) {
  if (!case_prediction.fits) return "too large";
  return case_prediction.seconds ? format_predicted(1e3 * case_prediction.seconds->get_total(), 2) : "-";
}

std::string format_memory_table(const Plan& plan) {
  using perf::make_number_column;
  const std::optional<HardwareProfile>& hardware = plan.scenario.hardware;
  perf::Table table{{{"tp_size"},
                     {"hosts"},
                     make_number_column("weights", 10),
                     make_number_column("workspace", 10),
                     make_number_column("KV capacity", 18)}};
  for (const Prediction& size : plan.predictions) {
    table.rows.push_back(
        {{fmt::to_string(size.tp_size), hardware ? fmt::to_string(hardware->get_host_count(size.tp_size)) : "-",
          format_bytes(size.weight_bytes), hardware ? format_bytes(size.workspace_bytes) : "-",
          size.page_capacity ? format_kv_capacity(size.cache_groups, *size.page_capacity) : "-"}});
  }
  return "Memory per rank (the maximum over ranks)\n" + table.format_text();
}

std::string format_case_table(const Plan& plan, std::size_t case_index) {
  using perf::make_number_column;
  const BenchCase& bench_case = plan.scenario.cases[case_index];
  const std::optional<HardwareProfile>& hardware = plan.scenario.hardware;
  perf::Table table{{{"tp_size"}, make_number_column("KV cache", 10), make_number_column("ms", 10)}};
  if (hardware) {
    table.columns.insert(
        table.columns.end(),
        {make_number_column("tokens/s", 10), {hardware->is_gpu ? "per GPU" : "per rank"}, {"speed-up"}});
    table.columns.append_range(perf::list_breakdown_columns());
  }
  std::optional<double> baseline_ms;
  for (const Prediction& size : plan.predictions) {
    const CasePrediction& prediction = size.cases[case_index];
    std::vector<std::string>& cells = table.rows.emplace_back().cells;
    cells = {fmt::to_string(size.tp_size), format_bytes(prediction.kv_bytes), format_predicted_ms(prediction)};
    if (!prediction.seconds) continue;
    const double ms = 1e3 * prediction.seconds->get_total();
    const double tokens_per_second = bench_case.get_tokens_per_second(ms);
    if (!baseline_ms) baseline_ms = ms;
    cells.insert(cells.end(),
                 {format_predicted(tokens_per_second, 0), format_predicted(tokens_per_second / size.tp_size, 0),
                  format_predicted(*baseline_ms / ms, 2)});
    cells.append_range(perf::format_breakdown_cells(*prediction.seconds));
  }
  return fmt::format("\n{}{}\n{}", bench_case.name, hardware ? ", predicted" : "", table.format_text());
}

/// Describes where the prediction extrapolates beyond the profile, or lacks data.
std::string format_caveats(const Plan& plan, const HardwareProfile& hardware) {
  std::string text;
  const auto untimed = std::ranges::find_if_not(
      plan.predictions, [&](const Prediction& size) { return hardware.has_all_reduce(size.tp_size); });
  if (untimed != plan.predictions.end()) {
    text += fmt::format("The profile has no all-reduce times for ranks on {}; `rankwise profile --extend` adds them.\n",
                        hardware.get_host_count(untimed->tp_size) > 1 ? "several hosts" : "one host");
  }
  if (!hardware.ranks_per_host && plan.predictions.back().tp_size > hardware.devices_per_host) {
    text += fmt::format("Sizes past {} assume a host with more {} of the same kind.\n", hardware.devices_per_host,
                        hardware.is_gpu ? "GPUs" : "cores");
  }
  const auto uses_direct = [&](const Prediction& size) {
    return size.tp_size > 1 && hardware.has_direct_all_reduce(size.tp_size);
  };
  if (std::ranges::any_of(plan.predictions, uses_direct)) {
    text += "Small messages within a host use the direct all-reduce; --all-reduce nccl predicts without it.\n";
  }
  if (plan.scenario.mode.exact) text += "Times count the larger messages of --exact, but not its slower kernels.\n";
  return text;
}

std::string format_size_recommendation(const Plan& plan) {
  if (plan.target) return "\n" + format_deployments(plan);
  const auto [recommended, smaller] = plan.size_recommendation;
  if (recommended == nullptr) return "No size has enough memory for every case. Use more ranks, or smaller cases.\n";
  if (plan.predictions.size() == 1) return "It fits.\n";
  const int smallest = std::ranges::find_if(plan.predictions, &Prediction::fits_all_cases)->tp_size;
  if (!recommended->cases.front().seconds) return fmt::format("The smallest size that fits is {}.\n", smallest);
  std::string text = fmt::format("Recommended: --tp {}. No larger size is {:.0f}% faster at {}.", plan.tp_size,
                                 100 * (kTieFactor - 1), plan.scenario.cases.front().name);
  if (smallest < plan.tp_size) text += fmt::format(" The smallest that fits is {}.", smallest);
  if (smaller != nullptr) {
    text += fmt::format("\nSize {} is about as fast, but has only {:.0f}% of its KV capacity.", smaller->tp_size,
                        100.0 * static_cast<double>(smaller->page_capacity.value()) /
                            static_cast<double>(recommended->page_capacity.value()));
  }
  return text + "\n";
}

/// Compares --kv-split sequence with the replicated cache, at `plan.tp_size`.
std::string format_sequence_split(const Plan& plan) {
  if (!plan.sequence_split) return {};
  const Prediction& split = *plan.sequence_split;
  const Prediction& replicated = *std::ranges::find(plan.predictions, plan.tp_size, &Prediction::tp_size);
  std::string text = "\nWith --kv-split sequence\n";
  if (split.page_capacity && replicated.page_capacity) {
    text +=
        fmt::format("  KV capacity: {} instead of {}\n", format_kv_capacity(split.cache_groups, *split.page_capacity),
                    format_kv_capacity(replicated.cache_groups, *replicated.page_capacity));
  }
  for (const auto& [bench_case, after, before] : std::views::zip(plan.scenario.cases, split.cases, replicated.cases)) {
    text += fmt::format("  {}: {} of KV cache instead of {}", bench_case.name, format_bytes(after.kv_bytes),
                        format_bytes(before.kv_bytes));
    if (after.fits && !before.fits) text += ", and only then fits";
    if (after.seconds && before.seconds) {
      text +=
          fmt::format(", and {} ms instead of {}, which is {}", format_predicted_ms(after), format_predicted_ms(before),
                      after.seconds->get_total() < before.seconds->get_total() ? "faster" : "slower");
    }
    text += "\n";
  }
  return text;
}

std::string format_attention_recommendation(const Plan& plan, const AttentionRecommendation& recommendation) {
  using perf::make_number_column;
  perf::Table table{{perf::make_text_column("  variant", 24), perf::make_text_column("how", 27),
                     make_number_column("weights", 10), make_number_column("KV cache", 10),
                     make_number_column("ms", 10)}};
  for (const AttentionVariant& variant : recommendation.variants) {
    const CasePrediction& prediction = variant.prediction.cases.front();
    table.rows.push_back({{(variant.kind == AttentionVariantKind::unchanged ? "> " : "  ") + variant.name,
                           variant.command, format_bytes(variant.prediction.weight_bytes),
                           format_bytes(prediction.kv_bytes), format_predicted_ms(prediction)}});
  }
  const std::vector<std::string> lines = table.format_text_lines();
  std::string text = fmt::format("\nAttention for {} at tp_size {}\n{}", plan.scenario.cases.front().name, plan.tp_size,
                                 lines.front());
  for (const auto& [variant, line] : std::views::zip(recommendation.variants, lines | std::views::drop(1))) {
    text += line;
    if (variant.kind != AttentionVariantKind::unchanged) text += fmt::format("    {}\n", variant.get_quality_cost());
  }
  text += fmt::format("Recommended: keep the model unchanged, since {}.\n", recommendation.reason);
  if (!recommendation.alternative_index) return text;
  const AttentionVariant& alternative = recommendation.variants[*recommendation.alternative_index];
  return text + fmt::format("To trade quality for memory or speed, evaluate {} with `compare`, since {}.\nIt {}.\n",
                            alternative.name, recommendation.alternative_reason, alternative.get_quality_cost());
}

}  // namespace

std::string format_predicted(double value, int decimal_count) { return fmt::format("~{:.{}f}", value, decimal_count); }

std::string format_kv_capacity(const KvCacheGroups& groups, Index page_count, int replica_count) {
  if (page_count == 0) return "none";
  return groups.has_token_pages() ? fmt::format("{} tokens", replica_count * groups.get_token_capacity(page_count))
                                  : fmt::format("{} sequences", replica_count * page_count);
}

std::string format_plan(const Plan& plan) {
  const DType type = plan.scenario.mode.dtype;
  std::string text;
  for (const auto& [attention, layer_indices] : plan.spec.list_attention_classes()) {
    const Heads& heads = attention->heads.get_global_heads();
    const auto [item_name, unit_name] = get_head_names(*attention);
    text +=
        fmt::format("{} {} and {} {} in each of {} layers, in {}: {}\n", heads.query_count, item_name, heads.kv_count,
                    unit_name, layer_indices.size(), get_dtype_name(type), get_attention_name(*attention));
  }
  text += "\n";
  if (!plan.attention_recommendation) return text + format_rank_layout(plan.spec, plan.get_shard(), type);

  const std::optional<HardwareProfile>& hardware = plan.scenario.hardware;
  if (hardware) {
    text += fmt::format("{}: {}\nNothing was run: ~ marks a prediction.\n\n", hardware->name, hardware->source);
  }
  text += format_memory_table(plan);
  for (std::size_t i = 0; i < plan.scenario.cases.size(); ++i) text += format_case_table(plan, i);
  text += "\n" + (hardware ? format_caveats(plan, *hardware) + format_size_recommendation(plan)
                           : "--hardware adds predicted times.\n");
  return text + fmt::format("\nAt tp_size {}\n", plan.tp_size) + format_rank_layout(plan.spec, plan.get_shard(), type) +
         format_sequence_split(plan) + format_attention_recommendation(plan, *plan.attention_recommendation);
}

}  // namespace rankwise
