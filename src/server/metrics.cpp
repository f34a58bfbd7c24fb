#include "server/metrics.hpp"

#include <fmt/format.h>

#include <ranges>

namespace rankwise::server {

void LatencyHistogram::record(Seconds latency) {
  ++count;
  sum += latency;
  for (std::size_t i = 0; i < kUpperBounds.size(); ++i) {
    cumulative_counts[i] += Index{latency.count() <= kUpperBounds[i]};
  }
}

std::string Metrics::serialize() const {
  std::string lines;
  // Each returns the function that adds a sample, given what follows the metric's name.
  const auto declare_metric = [&lines](std::string_view name, std::string_view type, std::string_view help) {
    lines += fmt::format("# HELP rankwise_{0} {1}\n# TYPE rankwise_{0} {2}\n", name, help, type);
    return [&lines, name](auto value, std::string_view suffix = {}) {
      lines += fmt::format("rankwise_{}{} {}\n", name, suffix, value);
    };
  };

  declare_metric("requests_held", "gauge", "Completions that count against --max-requests.")(used_slot_count);
  declare_metric("requests_running", "gauge", "Completions in the batch.")(scheduler.running_count);
  declare_metric("requests_waiting", "gauge",
                 "Completions that wait for a batch slot or for pages.")(scheduler.waiting_count);
  declare_metric("request_memory_bytes", "gauge", "Bytes reserved from --request-memory.")(request_memory_bytes);
  declare_metric("kv_pages", "gauge", "Pages in the KV cache.")(page_count);
  declare_metric("kv_pages_used", "gauge", "Pages that completions hold.")(scheduler.used_page_count);
  declare_metric("kv_pages_idle", "gauge",
                 "Unused pages that are kept for their prefixes.")(scheduler.evictable_page_count);
  declare_metric("prompt_tokens_total", "counter", "Tokens of the prompts of all completions.")(prompt_token_count);
  declare_metric("reused_tokens_total", "counter", "Tokens found in the prefix cache.")(scheduler.reused_token_count);
  declare_metric("generated_tokens_total", "counter", "Tokens generated.")(generated_token_count);
  declare_metric("draft_tokens_total", "counter", "Draft tokens verified.")(scheduler.drafted_token_count);
  declare_metric("accepted_draft_tokens_total", "counter", "Draft tokens accepted.")(scheduler.accepted_token_count);
  declare_metric("preemptions_total", "counter",
                 "Times that a completion gave up its pages.")(scheduler.preemption_count);

  const auto add_responses = declare_metric("responses_total", "counter", "HTTP responses.");
  for (const auto& [status, count] : response_counts) add_responses(count, fmt::format("{{status=\"{}\"}}", status));

  const auto add_histogram = [&](std::string_view name, std::string_view help, const LatencyHistogram& histogram) {
    const auto add_sample = declare_metric(name, "histogram", help);
    for (const auto [bound, count] : std::views::zip(LatencyHistogram::kUpperBounds, histogram.cumulative_counts)) {
      add_sample(count, fmt::format("_bucket{{le=\"{}\"}}", bound));
    }
    add_sample(histogram.count, "_bucket{le=\"+Inf\"}");
    add_sample(histogram.sum.count(), "_sum");
    add_sample(histogram.count, "_count");
  };
  add_histogram("queue_seconds", "From a completion's arrival to its first step.", queue_latency);
  add_histogram("first_token_seconds", "From a completion's arrival to its first token.", first_token_latency);
  add_histogram("inter_token_seconds", "Between a completion's consecutive tokens.", inter_token_latency);
  add_histogram("end_to_end_seconds", "From a completion's arrival to its last token.", end_to_end_latency);
  return lines;
}

}  // namespace rankwise::server
