#pragma once

#include <filesystem>
#include <vector>

#include "generation/text_processor.hpp"

namespace rankwise {

struct PromptRow {
  GenerationRequest request;
  Json id;            ///< Null if the row has none.
  std::string error;  ///< If it is not empty, the row is invalid.
};

/// Reads and validates the requests of `generate --prompts`: JSONL rows, or else a prompt on each line. `defaults`
/// holds the command's flags, which a row's own parameters override. Throws if no row is valid.
std::vector<PromptRow> read_prompt_file(const std::filesystem::path& path, const TextProcessor& processor,
                                        const GenerationRequest& defaults);

}  // namespace rankwise
