#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "engine/loaded_model.hpp"
#include "engine/request.hpp"
#include "engine/speculation/drafter.hpp"
#include "models/spec_options.hpp"

namespace rankwise {

/// The flags that several commands have in common. Each command registers and reads a subset.
struct Arguments {
  std::string model;
  std::optional<std::string> revision;
  std::optional<int> tp_size;
  LoadOptions load;
  std::optional<Index> max_context;
  std::optional<Index> kv_memory;
  SpecOptions spec;
  std::optional<double> memory_utilization;
  std::optional<Index> max_running_sequences;
  std::optional<Index> max_step_token_count;
  bool allows_prefix_caching = true;
  Speculation speculation = Speculation::off;
  std::string draft_model;  ///< With `Speculation::model`: a directory or a hub id.
  std::optional<Index> draft_length;
  bool use_cuda_graphs = true;
  bool verbose = false;
  std::optional<std::filesystem::path> trace;
  std::optional<double> timeout;  ///< The timeout for an unresponsive rank, in seconds; 0 disables it.

  bool json = false;
  std::optional<std::filesystem::path> output;
  bool force = false;

  std::optional<std::string> prompt;
  std::optional<std::string> tokens;
  std::optional<std::filesystem::path> file;  ///< The prompt file, or the text file to score.
  std::optional<Index> prefill;

  SamplingOverrides sampling_overrides;
  bool use_model_defaults = true;
  std::optional<std::string> chat_template;  ///< A path, or the template itself.

  /// Applies the sampling flags over `model_defaults`. Decoding is greedy unless either enables sampling. Without
  /// --seed, each call generates a new seed.
  SamplingParams get_sampling_params(const SamplingOverrides& model_defaults = {}) const;
};

}  // namespace rankwise
