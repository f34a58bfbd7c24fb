#pragma once

#include <filesystem>

#include "models/spec_options.hpp"
#include "parallel/world.hpp"

namespace rankwise {

struct ModelVocabulary {
  std::filesystem::path model_directory;
  Index size = 0;  ///< `vocab_size` in config.json.
};

/// Reads a draft model's config, with the quantization of the target model's `options`. Throws if it cannot draft for
/// that model. Collective.
ModelSpec read_draft_spec(const World& world, const std::filesystem::path& directory, const SpecOptions& options,
                          const ModelVocabulary& target);

}  // namespace rankwise
