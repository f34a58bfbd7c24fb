// The part of `plan`'s output that answers --gpu-count.

#include <algorithm>

#include "cli/commands/plan.hpp"
#include "perf/report/table.hpp"

namespace rankwise {
namespace {

std::string_view get_limit_name(BatchLimit limit) {
  switch (limit) {
    case BatchLimit::latency: return "latency";
    case BatchLimit::kv_capacity: return "kv_capacity";
    case BatchLimit::step_size: break;
  }
  return "step_size";
}

std::string_view describe_limit(BatchLimit limit) {
  switch (limit) {
    case BatchLimit::latency: return "the latency target";
    case BatchLimit::kv_capacity: return "KV capacity";
    case BatchLimit::step_size: break;
  }
  return "the engine's maximum batch";
}

std::string explain_missing_deployment(const Plan& plan) {
  const Deployment* fastest = nullptr;
  for (const Deployment& deployment : plan.deployments) {
    if (deployment.step_seconds && (fastest == nullptr || deployment.step_seconds < fastest->step_seconds)) {
      fastest = &deployment;
    }
  }
  if (fastest == nullptr) return "No size has memory for one sequence. Use more GPUs, or a shorter context.";
  return fmt::format("No size meets the latency target: the fastest is tp_size {}, with ~{:.2f} ms at batch 1.",
                     fastest->tp_size, 1e3 * fastest->step_seconds.value());
}

std::string explain_deployment(const Plan& plan) {
  const Deployment* recommended = recommend_deployment(plan.deployments);
  if (recommended == nullptr) return explain_missing_deployment(plan);
  const Deployment& best = *std::ranges::max_element(plan.deployments, {}, &Deployment::tokens_per_second);
  std::string text = "It has the highest throughput";
  if (recommended != &best) {
    text =
        fmt::format("Its throughput is within {:.0f}% of the highest (tp_size {}), with {:.2f} times the KV capacity",
                    100 * (kTieFactor - 1), best.tp_size,
                    static_cast<double>(recommended->total_page_count) / static_cast<double>(best.total_page_count));
  }
  text += fmt::format("; {} limits its batch to {}.", describe_limit(recommended->limit), recommended->batch_size);
  const int idle_count = plan.target.value().device_count - recommended->replica_count * recommended->tp_size;
  return idle_count == 0 ? text : fmt::format("{} It leaves {} GPU(s) idle.", text, idle_count);
}

}  // namespace

std::string format_deployments(const Plan& plan) {
  const auto& [device_count, max_step_seconds] = plan.target.value();
  perf::Table table{{{"tp_size"},
                     {"replicas"},
                     {"batch"},
                     {"ms"},
                     {"tokens/s"},
                     {"per GPU"},
                     {"total KV capacity"},
                     perf::make_text_column("batch limited by")}};
  for (const Deployment& deployment : plan.deployments) {
    const std::optional<double> seconds = deployment.step_seconds;
    table.rows.push_back(
        {{fmt::to_string(deployment.tp_size), fmt::to_string(deployment.replica_count),
          fmt::to_string(deployment.batch_size), seconds ? format_predicted(1e3 * *seconds, 2) : "-",
          format_predicted(deployment.tokens_per_second, 0),
          format_predicted(deployment.tokens_per_second / device_count, 0),
          format_kv_capacity(deployment.cache_groups, deployment.total_page_count / deployment.replica_count,
                             deployment.replica_count),
          std::string(describe_limit(deployment.limit))}});
  }
  std::string text = fmt::format(
      "Decoding at context {} on {} GPU(s){}\n{}\n", plan.scenario.cases.front().lengths.back(), device_count,
      max_step_seconds ? fmt::format(", within {:g} ms a token", 1e3 * *max_step_seconds) : "", table.format_text());
  if (const Deployment* recommended = recommend_deployment(plan.deployments)) {
    text += fmt::format("Recommended: {} replica(s) with --tp {}.\n", recommended->replica_count, recommended->tp_size);
  }
  return text + explain_deployment(plan) + "\n";
}

Json serialize_deployments(const Plan& plan) {
  const auto& [device_count, max_step_seconds] = plan.target.value();
  const auto to_ms = [](double seconds) { return 1e3 * seconds; };
  Json json{{"gpu_count", device_count},
            {"max_latency_ms", max_step_seconds.transform(to_ms)},
            {"recommended", nullptr},
            {"reason", explain_deployment(plan)},
            {"candidates", Json::array()}};
  for (const Deployment& deployment : plan.deployments) {
    const Json candidate{{"tp_size", deployment.tp_size},
                         {"replicas", deployment.replica_count},
                         {"batch", deployment.batch_size},
                         {"batch_limit", get_limit_name(deployment.limit)},
                         {"predicted_ms", deployment.step_seconds.transform(to_ms)},
                         {"predicted_tokens_per_second", deployment.tokens_per_second},
                         {"predicted_tokens_per_second_per_gpu", deployment.tokens_per_second / device_count}};
    json["candidates"].push_back(candidate);
    if (&deployment == recommend_deployment(plan.deployments)) json["recommended"] = candidate;
  }
  return json;
}

}  // namespace rankwise
