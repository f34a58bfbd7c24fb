#include "perf/sweep/logit_check.hpp"

#include <fmt/ranges.h>

#include <cmath>

#include "core/error.hpp"
#include "core/files.hpp"
#include "kernels/ops/sampling_math.hpp"

namespace rankwise::perf {
namespace {

constexpr Index kProbeTokenCount = 16;
constexpr Index kNpyHeaderBytes = 128;

std::vector<float> read_logits(const std::filesystem::path& path) {
  const InputFile file(path);
  std::vector<float> values(std::max<Index>(0, file.size() - kNpyHeaderBytes) / sizeof(float));
  file.read(kNpyHeaderBytes, std::as_writable_bytes(std::span(values)));
  return values;
}

}  // namespace

CommandLine make_logit_probe_arguments(Index vocabulary_size, Index context) {
  std::vector<Index> tokens(std::min(kProbeTokenCount, context));
  for (Index i = 0; i < std::ssize(tokens); ++i) {
    tokens[i] = static_cast<Index>(generate_random_bits(0, i) % vocabulary_size);
  }
  return {fmt::format("--tokens={}", fmt::join(tokens, ",")), fmt::format("--prefill={}", tokens.size() / 2)};
}

double compute_max_logit_difference(const std::filesystem::path& first, const std::filesystem::path& second) {
  const std::vector<float> first_logits = read_logits(first);
  const std::vector<float> second_logits = read_logits(second);
  require(first_logits.size() == second_logits.size() && !first_logits.empty(), "{} is truncated", second.string());
  double max_difference = 0;
  for (std::size_t i = 0; i < first_logits.size(); ++i) {
    const double difference = std::abs(double{first_logits[i]} - second_logits[i]);
    require(std::isfinite(difference), "a logit is not finite; if the model overflows f16, use --dtype bf16");
    max_difference = std::max(max_difference, difference);
  }
  return max_difference;
}

}  // namespace rankwise::perf
