#include "loader/weight_files.hpp"

#include <algorithm>

#include "core/error.hpp"
#include "core/files.hpp"
#include "core/json.hpp"

namespace rankwise {

std::set<std::string> list_indexed_files(const std::filesystem::path& path) {
  const Json index = read_json(path);
  require(index.contains("weight_map"), "{} lacks \"weight_map\"", path.string());
  std::set<std::string> names;
  for (const Json& entry : index.at("weight_map")) {
    const auto name = std::filesystem::path(entry.is_string() ? entry.get<std::string>() : "").lexically_normal();
    require(is_safe_relative_path(name), "{} names {}, which is not a file inside the model directory", path.string(),
            entry.dump());
    names.insert(name);
  }
  return names;
}

std::set<std::string> resolve_weight_index(const std::string& model, const std::filesystem::path& path,
                                           const std::function<bool(const std::string&)>& has_file) {
  std::set<std::string> indexed_files = list_indexed_files(path);
  if (indexed_files.contains(kWeightFile) || !has_file(kWeightFile)) return indexed_files;
  // An index whose files are all missing is stale, and does not describe a second checkpoint.
  require(std::ranges::none_of(indexed_files, has_file),
          "{} contains two checkpoints: {}, and the files that {} lists; remove whichever of these two files is stale, "
          "in a local copy if the model is on the hub",
          model, kWeightFile, kWeightIndex);
  return {kWeightFile};
}

bool has_file_with_suffix(const std::filesystem::path& directory, std::string_view suffix) {
  return std::ranges::any_of(std::filesystem::directory_iterator(directory),
                             [&](const std::filesystem::path& file) { return file.native().ends_with(suffix); });
}

void reject_adapter(const std::string& model, const std::function<bool(const char*)>& has_file) {
  require(!has_file("adapter_config.json") && !has_file("adapter_model.safetensors"),
          "{} is a LoRA (PEFT) adapter, not a complete model; merge it into its base model with PEFT's "
          "merge_and_unload, and call save_pretrained",
          model);
}

void throw_missing_weights(const std::string& model, const std::function<bool(const char*)>& has_file) {
  require(!has_file("pytorch_model.bin") && !has_file("pytorch_model.bin.index.json"),
          "{} has only pickled .bin weights; load it with transformers and call save_pretrained to get safetensors",
          model);
  fail("{} has neither {} nor {}; use the model's safetensors release, since GGUF and other formats are not read",
       model, kWeightFile, kWeightIndex);
}

}  // namespace rankwise
