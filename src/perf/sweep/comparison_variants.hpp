#pragma once

// The attention variants that `compare` evaluates.

#include <filesystem>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "models/model_spec.hpp"
#include "perf/sweep/quoting.hpp"

namespace rankwise::perf {

struct ComparisonVariant {
  std::string name;
  CommandLine model_arguments;  ///< An already converted model; empty for the original model.
  CommandLine convert_flags;    ///< The `convert` flags that produce it, if any.
  bool uses_calibration = false;
  std::optional<Index> sparse_budget;
  std::string unsupported_reason;  ///< Why the model does not support this variant.
};

/// Returns the original model followed by the variants in `names`, such as "gqa:2", "mqa", "low-rank:64", "sparse:512"
/// or "linear". A name without a number expands to defaults that suit `spec` and `context`.
std::vector<ComparisonVariant> select_variants(std::span<const std::string> names, const ModelSpec& spec,
                                               Index context);

/// Throws if one text contains the other, or if they share a passage of 200 bytes.
void require_disjoint_texts(std::string_view scored, std::string_view calibration);

}  // namespace rankwise::perf
