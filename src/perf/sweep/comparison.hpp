#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "perf/sweep/cluster_launcher.hpp"
#include "perf/sweep/comparison_variants.hpp"
#include "perf/sweep/measurement_kind.hpp"

namespace rankwise::perf {

/// The workload and texts on which every variant is evaluated.
struct ComparisonConfig {
  CommandLine model_arguments;
  CommandLine flags;
  int tp_size = 1;
  Index batch_size = 1;
  Index context = 1;  ///< The context length of the timed cases and of the perplexity windows.
  std::string text;
  Index text_token_count = 0;
  std::optional<std::string> calibration;
  std::filesystem::path scratch_directory;  ///< The parent of temporary directories.
};

struct VariantResult {
  std::string name;
  MeasurementKind kind = MeasurementKind::failed;
  std::optional<double> decode_tokens_per_second;  ///< At the configured batch size.
  std::optional<double> prefill_tokens_per_second;
  std::optional<double> kv_bytes;  ///< The total over ranks in the decode case.
  std::optional<double> perplexity;
  std::string note;  ///< Why a value is missing, or a caveat about it.
};

/// Evaluates each variant, keeping at most one converted model on disk. Throws if the first variant fails.
std::vector<VariantResult> run_comparison(const ComparisonConfig& config,
                                          const std::vector<ComparisonVariant>& variants,
                                          const ClusterLauncher& launcher);

std::string format_comparison(const ComparisonConfig& config, const std::vector<VariantResult>& results);
/// Returns one JSON line for each variant.
std::string serialize_comparison(const ComparisonConfig& config, const std::vector<VariantResult>& results);
std::string render_comparison_chart(const ComparisonConfig& config, const std::vector<VariantResult>& results);

}  // namespace rankwise::perf
