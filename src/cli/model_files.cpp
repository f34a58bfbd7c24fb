#include "cli/model_files.hpp"

#include <algorithm>
#include <utility>

#include "cli/launcher.hpp"
#include "core/files.hpp"
#include "core/parsing.hpp"
#include "generation/draft_spec.hpp"
#include "text/tokenizer.hpp"

namespace rankwise {
namespace {

/// Returns `resolve()`, which the first rank of each host calls before the others, so that only it downloads.
std::filesystem::path resolve_on_each_host(const World& world, const std::function<std::filesystem::path()>& resolve) {
  std::filesystem::path directory;
  for (const bool first_on_host : {true, false}) {
    world.run_collectively([&] {
      if ((world.get_host_shard().rank == 0) == first_on_host) directory = resolve();
    });
  }
  return directory;
}

}  // namespace

std::filesystem::path find_model(const World& world, const Arguments& arguments, RequiredFiles required_files) {
  return resolve_on_each_host(world, [&] {
    require(!arguments.revision || !std::filesystem::is_directory(arguments.model),
            "--revision is for hub ids, but {} is a directory; remove it", arguments.model);
    return resolve_model(arguments.model, arguments.revision.value_or("main"), required_files,
                         world.is_root() && is_stderr_terminal());
  });
}

ModelFiles::ModelFiles(const World& world, const Arguments& arguments, RequiredFiles required_files)
    : world_(world), arguments_(arguments), directory_(find_model(world, arguments, required_files)) {
  world.run_collectively([&] {
    require(!arguments.draft_length || arguments.speculation != Speculation::off,
            "--num-speculative-tokens requires --speculate lookup or --speculate MODEL");
    spec_ = read_model_spec(directory_, arguments.spec);
  });
  if (arguments.speculation == Speculation::model) {
    draft_spec_ = read_draft_spec(world, find_draft_model(RequiredFiles::tokenizer), arguments.spec,
                                  {directory_, spec_.vocab_size});
  }
}

std::filesystem::path ModelFiles::find_draft_model(RequiredFiles required_files) const {
  return resolve_on_each_host(world_, [&] {
    try {
      return resolve_model(arguments_.draft_model, "main", required_files, world_.is_root() && is_stderr_terminal());
    } catch (const Error& error) {
      fail("--speculate takes off, lookup or a draft model: {}", error.what());
    }
  });
}

Index ModelFiles::get_context_length() const {
  return std::min(spec_.max_context_length, arguments_.max_context.value_or(spec_.max_context_length));
}

SamplingOverrides ModelFiles::get_default_sampling() const {
  return arguments_.use_model_defaults ? read_model_defaults(directory_) : SamplingOverrides{};
}

std::unique_ptr<TextProcessor> ModelFiles::make_text_processor() const {
  std::optional<std::string> source = arguments_.chat_template;
  if (source && !source->contains("{{") && !source->contains("{%")) source = read_text_file(*source);
  return std::make_unique<TextProcessor>(directory_, spec_.vocab_size, get_context_length(), source);
}

std::vector<BenchCase> ModelFiles::parse_bench_cases(const std::vector<std::string>& texts) const {
  std::vector<BenchCase> cases;
  for (const std::string& text : texts) {
    require(cases.emplace_back(text).lengths.back() <= get_context_length(), "{} exceeds the context of {} tokens",
            text, get_context_length());
  }
  return cases;
}

std::vector<Token> ModelFiles::encode_sample(std::string_view text, const std::filesystem::path& path) const {
  std::vector<Token> tokens = Tokenizer(directory_).encode(text);
  require(tokens.size() >= 2,
          "{} has {} token(s), but this command needs two or more; give a text, ideally of thousands of tokens",
          path.string(), tokens.size());
  return tokens;
}

LoadedModel ModelFiles::load_model(const LoadOptions& options) const {
  return {world_, options.random_weights ? directory_ : find_model(world_, arguments_, RequiredFiles::weights), spec_,
          options};
}

void ModelFiles::run_engine(EngineConfig config, const std::function<void(Engine&)>& use) const {
  const LoadedModel model = load_model(arguments_.load);
  config = world_.broadcast_value(config);
  if (const auto limit = arguments_.max_running_sequences) {
    config.max_running_sequences = std::min(config.max_running_sequences, *limit);
  }
  config.kv_memory = arguments_.kv_memory;
  config.use_cuda_graphs = arguments_.use_cuda_graphs;
  config.enable_prefix_caching &= arguments_.allows_prefix_caching;
  config.memory_utilization = arguments_.memory_utilization.value_or(config.memory_utilization);
  config.max_row_count = arguments_.max_step_token_count;
  config.speculation = arguments_.speculation;
  config.draft_length = arguments_.draft_length;
  std::optional<DraftModel> draft_model;
  if (draft_spec_) {
    draft_model.emplace(model, find_draft_model(RequiredFiles::weights), *draft_spec_, arguments_.load,
                        select_draft_placement(model, *draft_spec_));
  }
  Engine engine(model, config, draft_model ? &*draft_model : nullptr);
  use(engine);
}

void ModelFiles::run_requests(std::vector<Request> requests, Index max_batch_size) const {
  EngineConfig config{.context_length = get_context_length(),
                      .max_running_sequences = std::min(max_batch_size, std::ssize(requests))};
  world_.run_on_root([&] {
    for (const Request& request : requests) {
      request.validate(spec_.vocab_size, config.context_length);
      config.max_sequence_length =
          std::max(config.max_sequence_length, request.get_position_count(config.context_length));
      config.needs_all_logits |= request.needs_all_logits();
    }
  });
  run_engine(config, [&](Engine& engine) {
    engine.run([&] {
      for (Request& request : requests) engine.submit_request(std::move(request));
    });
  });
}

std::vector<Token> parse_tokens(std::string_view text) {
  constexpr std::string_view kSeparators = ", \t\r\n";
  std::vector<Token> tokens;
  for (auto start = text.find_first_not_of(kSeparators); start != std::string_view::npos;) {
    const std::string_view field = text.substr(start, text.find_first_of(kSeparators, start) - start);
    const std::optional<Token> token = parse_number<Token>(field);
    require(token.has_value(), "'{:.40}' is not a token id; write ids as 1,2,3", field);
    tokens.push_back(*token);
    start = text.find_first_not_of(kSeparators, start + field.size());
  }
  return tokens;
}

}  // namespace rankwise
