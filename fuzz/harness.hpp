#pragma once

// Each target parses the fuzzer's bytes as a model's file, a request or a reply. An `Error` means that the input was
// rejected correctly. Any other exception is a bug, as is a crash, a leak, a hang or undefined behavior.

#include <filesystem>
#include <string_view>

#include "loader/tensor_store.hpp"

namespace rankwise {

/// Writes `bytes` to the file `name` in a per-process temporary directory, and returns that directory.
const std::filesystem::path& write_input_file(const std::filesystem::path& name, std::string_view bytes);
/// Reads each tensor in full, then its last quadrant.
void read_every_tensor(const TensorStore& store);
/// Loads the tokenizer in `directory`, and encodes and decodes with it.
void exercise_tokenizer(const std::filesystem::path& directory);

void fuzz_config(std::string_view bytes);
void fuzz_manifest(std::string_view bytes);
void fuzz_quantization(std::string_view bytes);
void fuzz_reply(std::string_view bytes);
void fuzz_request(std::string_view bytes);
void fuzz_safetensors(std::string_view bytes);
void fuzz_template(std::string_view bytes);
void fuzz_tiktoken(std::string_view bytes);
void fuzz_tokenizer(std::string_view bytes);

}  // namespace rankwise
