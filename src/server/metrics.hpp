#pragma once

#include <array>
#include <map>
#include <string>

#include "engine/scheduler.hpp"
#include "parallel/watchdog.hpp"

namespace rankwise::server {

struct LatencyHistogram {
  static constexpr std::array kUpperBounds{0.001, 0.003, 0.01, 0.03, 0.1, 0.3, 1.0, 3.0, 10.0, 30.0, 100.0, 300.0};

  std::array<Index, kUpperBounds.size()> cumulative_counts{};
  Index count = 0;
  Seconds sum{};

  void record(Seconds latency);
};

struct Metrics {
  SchedulerStats scheduler;
  Index page_count = 0;
  Index used_slot_count = 0;  ///< Choices that count against --max-requests.
  Index request_memory_bytes = 0;
  Index prompt_token_count = 0;
  Index generated_token_count = 0;
  std::map<int, Index> response_counts;  ///< By status.

  LatencyHistogram queue_latency;
  LatencyHistogram first_token_latency;
  LatencyHistogram inter_token_latency;
  LatencyHistogram end_to_end_latency;

  /// Returns Prometheus's text format.
  std::string serialize() const;
};

}  // namespace rankwise::server
