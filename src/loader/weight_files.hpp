#pragma once

// Identifies a model's weight files, in a local directory or on the hub.

#include <filesystem>
#include <functional>
#include <set>
#include <string>
#include <string_view>

namespace rankwise {

inline constexpr const char* kWeightFile = "model.safetensors";
inline constexpr const char* kWeightIndex = "model.safetensors.index.json";

/// Returns the files that the index at `path` lists. Throws if one is outside the index's directory.
std::set<std::string> list_indexed_files(const std::filesystem::path& path);

/// Returns the weight files of `model`, which has the index at `path`: the indexed files, or `kWeightFile` if the index
/// is stale. Throws if the model has both checkpoints. `has_file` tests for a file by name.
std::set<std::string> resolve_weight_index(const std::string& model, const std::filesystem::path& path,
                                           const std::function<bool(const std::string&)>& has_file);

/// Returns true if `directory` has a file whose name ends with `suffix`.
bool has_file_with_suffix(const std::filesystem::path& directory, std::string_view suffix);

/// Throws if `model`, which lacks config.json or weights, is a PEFT adapter. `has_file` tests for a file by name.
void reject_adapter(const std::string& model, const std::function<bool(const char*)>& has_file);

/// Throws the error for a model with neither a weight file nor an index. `has_file` tests for a file by name.
[[noreturn]] void throw_missing_weights(const std::string& model, const std::function<bool(const char*)>& has_file);

}  // namespace rankwise
