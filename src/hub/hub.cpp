#include "hub/hub.hpp"

#include <functional>
#include <utility>

#include "core/error.hpp"
#include "core/files.hpp"
#include "hub/names.hpp"
#include "hub/snapshot.hpp"
#include "loader/weight_files.hpp"

namespace rankwise {
namespace {

namespace fs = std::filesystem;

bool includes_files(RequiredFiles files, RequiredFiles subset) {
  return (std::to_underlying(files) & std::to_underlying(subset)) == std::to_underlying(subset);
}

void fetch_tokenizer_files(Snapshot& snapshot) {
  for (const char* name : {"tokenizer.json", "generation_config.json", "tokenizer_config.json"}) {
    snapshot.fetch_optional(name);
  }
  for (const char* name : {"special_tokens_map.json", "added_tokens.json"}) snapshot.fetch_optional_if_online(name);
  if (!snapshot.is_cached("tokenizer.json")) snapshot.fetch_optional_if_online("tiktoken.model");
}

void fetch_weights(Snapshot& snapshot, const std::string& model) {
  snapshot.fetch_optional_if_online(kWeightIndex);
  if (snapshot.is_cached(kWeightIndex)) {
    const auto has_file = std::bind_front(&Snapshot::has_file_if_online, &snapshot);
    for (const std::string& name : resolve_weight_index(model, snapshot.get_path() / kWeightIndex, has_file)) {
      require(snapshot.fetch(name), "{} lacks {}, which its index names; try another --revision", model, name);
    }
  } else if (!snapshot.fetch(kWeightFile)) {
    const auto has_file = std::bind_front(&Snapshot::has_file, &snapshot);
    reject_adapter(model, has_file);
    throw_missing_weights(model, has_file);
  }
}

void fetch_chat_templates(Snapshot& snapshot) {
  snapshot.fetch_optional_if_online("chat_template.jinja");
  // This file is fetched or marked absent last, so that its state shows whether the directory is complete.
  const std::string tool_template = "additional_chat_templates/tool_use.jinja";
  if (snapshot.needs_request(tool_template)) {
    if (!snapshot.is_cached("chat_template.jinja")) snapshot.fetch_optional_if_online("chat_template.json");
    for (const std::string& name : snapshot.list_siblings(tool_template)) {
      if (name.ends_with(".jinja")) snapshot.fetch(name);
    }
  }
  snapshot.fetch_optional_if_online(tool_template);
}

void validate_model_directory(const fs::path& directory) {
  if (fs::exists(directory / "config.json")) return;
  reject_adapter(directory, [&](const char* name) { return fs::exists(directory / name); });
}

}  // namespace

fs::path resolve_model(const std::string& model, const std::string& revision, RequiredFiles required_files,
                       bool progress_bar) try {
  fs::path path = model;
  const bool is_directory = fs::is_directory(path);
  const bool is_gguf = is_directory ? !fs::exists(path / "config.json") && has_file_with_suffix(path, ".gguf")
                                    : path.extension() == ".gguf" && fs::exists(path);
  require(!is_gguf, "{} is a GGUF model, which is not supported; use the model's safetensors release", model);
  if (is_directory) {
    validate_model_directory(path);
    return path;
  }
  require(!fs::exists(path), "{} is a file; give the directory that contains config.json", model);
  require(is_hub_id(model), "there is no directory {:?}, and it is not a hub id such as openai-community/gpt2", model);
  require(is_safe_relative_path(revision), "the revision {:?} is not a branch, tag or commit", revision);

  Snapshot snapshot(read_hub_settings(), model, revision, progress_bar);
  require(!fs::is_directory(path.parent_path()) || snapshot.is_cached("config.json"),
          "there is no directory {}; if you mean a hub id, run this where there is no directory {}", model,
          path.parent_path().string());
  if (!snapshot.fetch("config.json")) {
    reject_adapter(model, [&](const char* name) { return snapshot.has_file(name); });
    fail(
        "{} is not a directory, and the hub has no config.json for it at revision {}; check the name, and that it is "
        "a transformers model, not a GGUF one",
        model, revision);
  }
  if (includes_files(required_files, RequiredFiles::tokenizer)) fetch_tokenizer_files(snapshot);
  if (includes_files(required_files, RequiredFiles::weights)) fetch_weights(snapshot, model);
  if (includes_files(required_files, RequiredFiles::chat_template)) fetch_chat_templates(snapshot);
  return snapshot.get_path();
} catch (const fs::filesystem_error& error) {
  fail("cannot use {}: {}; if that is the model cache, HF_HOME moves it", error.path1().string(),
       error.code().message());
}

}  // namespace rankwise
