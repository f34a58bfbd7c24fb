#pragma once

#include <filesystem>
#include <optional>
#include <string_view>
#include <vector>

#include "cli/arguments.hpp"
#include "engine/engine.hpp"
#include "generation/text_processor.hpp"
#include "hub/hub.hpp"
#include "perf/model/bench_case.hpp"

namespace rankwise {

/// Returns MODEL's directory on this host. Collective: one rank on each host downloads.
std::filesystem::path find_model(const World& world, const Arguments& arguments, RequiredFiles required_files);

/// A model whose config has been read, so that a command can validate its input before weights are fetched or loaded.
class ModelFiles {
 public:
  /// Collective.
  ModelFiles(const World& world, const Arguments& arguments, RequiredFiles required_files);

  const std::filesystem::path& get_directory() const { return directory_; }
  const ModelSpec& get_spec() const { return spec_; }
  /// Returns the model's context length, limited by --max-context.
  Index get_context_length() const;
  /// Returns the settings of generation_config.json, or none with --no-model-defaults.
  SamplingOverrides get_default_sampling() const;

  /// Applies --chat-template.
  std::unique_ptr<TextProcessor> make_text_processor() const;

  /// Throws if a case exceeds the context length.
  std::vector<BenchCase> parse_bench_cases(const std::vector<std::string>& texts) const;
  /// Throws if `text` has fewer than two tokens. `path` is used in the error message.
  std::vector<Token> encode_sample(std::string_view text, const std::filesystem::path& path) const;

  LoadedModel load_model(const LoadOptions& options) const;
  /// Collective. Loads the model, and calls `use` on every rank with an engine for the root's `config` and the flags.
  void run_engine(EngineConfig config, const std::function<void(Engine&)>& use) const;
  /// Loads the model and runs the root's requests, at most `max_batch_size` at a time.
  void run_requests(std::vector<Request> requests, Index max_batch_size) const;

 private:
  /// Collective.
  std::filesystem::path find_draft_model(RequiredFiles required_files) const;

  const World& world_;
  const Arguments& arguments_;
  std::filesystem::path directory_;
  ModelSpec spec_;
  std::optional<ModelSpec> draft_spec_;
};

/// Parses token ids such as "1,2,3".
std::vector<Token> parse_tokens(std::string_view text);

}  // namespace rankwise
