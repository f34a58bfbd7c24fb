#include "engine/sampling/gather_results.hpp"

#include <algorithm>
#include <cmath>
#include <limits>

#include "kernels/transfer.hpp"

namespace rankwise {
namespace {

/// `parts` is [ranks, rows].
Logprobs combine_logprobs(const std::vector<std::vector<PartialLogprobs>>& parts, Index row, int top_count) {
  float target_logit = -std::numeric_limits<float>::infinity();
  std::uint64_t exp_sum = 0;
  std::vector<PackedArgmax> top_logits(top_count);
  for (const auto& part : parts) {
    target_logit = std::max(target_logit, part[row].target_logit);
    exp_sum += part[row].exp_sum;
    for (const PackedArgmax candidate : part[row].top_logits) insert_top_k(top_logits, candidate);
  }
  const double max_logit = parts.front()[row].max_logit;
  const double log_sum = std::log(static_cast<double>(exp_sum) / kFixedPointExpScale);
  const auto normalize = [&](double logit) { return logit - max_logit - log_sum; };

  Logprobs logprobs{normalize(target_logit)};
  for (const PackedArgmax entry : top_logits) {
    if (entry != 0) logprobs.top_logprobs.push_back({unpack_token(entry), normalize(unpack_score(entry))});
  }
  return logprobs;
}

}  // namespace

std::vector<Logprobs> gather_logprobs(const World& world, const std::vector<PartialLogprobs>& local_parts,
                                      std::span<const std::int32_t> top_counts) {
  const auto parts = world.gather_arrays(local_parts);
  std::vector<Logprobs> logprobs;
  for (Index row = 0; row < std::ssize(top_counts) && world.is_root(); ++row) {
    logprobs.push_back(combine_logprobs(parts, row, top_counts[row]));
  }
  return logprobs;
}

std::vector<std::vector<float>> gather_logits(const World& world, Backend& backend, const Matrix& logits) {
  std::vector<std::vector<float>> rows(logits.row_count);
  for (const std::vector<float>& part : world.gather_arrays(download_matrix(backend, logits))) {
    const Index width = std::ssize(part) / logits.row_count;
    for (auto next = part.begin(); std::vector<float>& row : rows) {
      row.insert(row.end(), next, next + width);
      next += width;
    }
  }
  return rows;
}

}  // namespace rankwise
