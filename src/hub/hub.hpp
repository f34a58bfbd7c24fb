#pragma once

#include <cstdint>
#include <filesystem>
#include <string>

namespace rankwise {

/// The files that a command reads, as bit flags. Apart from config.json and the weights, a model may lack them.
enum class RequiredFiles : std::uint8_t {
  config = 0,                     ///< config.json, which is always fetched
  tokenizer = 1,                  ///< the tokenizer's files and generation_config.json
  chat_template = 2 | tokenizer,  ///< also the chat templates
  weights = 4 | tokenizer,        ///< also the safetensors weights
  all = chat_template | weights,
};

/// Returns `model` if it is a directory. Otherwise returns that hub id's snapshot in the Hugging Face cache, after
/// downloading missing files. Processes may call it concurrently: one downloads while the others wait.
std::filesystem::path resolve_model(const std::string& model, const std::string& revision, RequiredFiles required_files,
                                    bool progress_bar);

}  // namespace rankwise
