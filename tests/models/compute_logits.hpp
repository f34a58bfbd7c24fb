#pragma once

// Runs a tiny model in this process, which may be one of several ranks.

#include "engine/tiny_engine.hpp"
#include "models/variants.hpp"

namespace rankwise::testing {

using Logits = std::vector<float>;

/// Returns the logits of the prompt for each prefill length in `prefills`, computed in one batch.
/// Ranks other than the root return an empty vector.
inline std::vector<Logits> compute_logits(const TinyModel& files, const LoadOptions& options,
                                          std::optional<Index> sparse_budget, const std::vector<Index>& prefills) {
  ModelSpec spec = read_model_spec(files.get_directory());
  if (sparse_budget) enable_sparse_attention(spec, *sparse_budget);
  const LoadedModel model(get_world(), files.get_directory(), std::move(spec), options);
  const Index length = std::ssize(files.get_prompt());
  Engine engine(model, {.context_length = length,
                        .max_running_sequences = std::ssize(prefills),
                        .max_sequence_length = length,
                        .needs_all_logits = true});

  std::vector<Request> requests;
  requests.reserve(prefills.size());
  for (const Index prefill : prefills) requests.push_back({files.get_prompt(), LogitsTask{}, prefill});
  std::vector<Logits> logits;
  for (RequestResult& result : run_requests(engine, std::move(requests))) {
    if (get_world().is_root()) logits.push_back(std::move(result.values));
  }
  return logits;
}

}  // namespace rankwise::testing
