#include "rankwise/language_model.hpp"

#include <algorithm>
#include <array>
#include <ranges>

#include "api/options.hpp"
#include "engine/engine.hpp"
#include "generation/draft_spec.hpp"
#include "generation/engine_request.hpp"
#include "hub/hub.hpp"

namespace rankwise {
namespace {

LoadOptions make_load_options(const ModelOptions& options) {
  LoadOptions load_options = to_load_options(options.compute);
  load_options.rank.exact = options.exact;
  return load_options;
}

SpecOptions make_spec_options(const ModelOptions& options) {
  using enum WeightEncoding;
  constexpr std::array kEncodings{dense, fp8_e4m3, int8, int4};
  return {.online_encoding = kEncodings.at(static_cast<std::size_t>(options.quantize)),
          .splits_sequence = options.split_kv_by_sequence,
          .has_fp8_cache = options.fp8_kv_cache};
}

std::filesystem::path find_model(const World& world, const std::string& name, const std::string& revision) {
  return run_collectively(world, [&] { return resolve_model(name, revision, RequiredFiles::all, false); });
}

/// Returns null unless `options.speculate` names a model. `directory` is that of `target`.
std::unique_ptr<const DraftModel> load_draft_model(const LoadedModel& target, const std::filesystem::path& directory,
                                                   const ModelOptions& options) {
  if (parse_speculation(options.speculate) != Speculation::model) return nullptr;
  const std::filesystem::path draft_directory = find_model(target.get_world(), options.speculate, "main");
  const ModelSpec spec = read_draft_spec(target.get_world(), draft_directory, make_spec_options(options),
                                         {directory, target.get_spec().vocab_size});
  return std::make_unique<const DraftModel>(target, draft_directory, spec, make_load_options(options),
                                            select_draft_placement(target, spec));
}

EngineConfig make_engine_config(const ModelSpec& spec, const ModelOptions& options) {
  constexpr Index kMaxSequences = 256;
  require(options.context.value_or(1) > 0 && options.kv_memory.value_or(1) > 0,
          "ModelOptions::context and ModelOptions::kv_memory must be positive");
  const Index context = std::min(spec.max_context_length, options.context.value_or(spec.max_context_length));
  EngineConfig config = EngineConfig::make_serving_config(context, kMaxSequences, options.kv_memory);
  config.speculation = parse_speculation(options.speculate);
  return config;
}

GenerationRequest make_request(const std::vector<TokenIds>& prompts, const GenerationOptions& options) {
  require(options.max_tokens > 0, "max_tokens must be positive, not {}", options.max_tokens);
  require(options.samples > 0, "samples must be positive, not {}", options.samples);
  GenerationRequest request{.sample_count = options.samples,
                            .is_chat = options.is_chat,
                            .max_tokens = options.max_tokens,
                            .min_tokens = options.min_tokens,
                            .sampling = {.temperature = options.temperature,
                                         .top_k = options.top_k,
                                         .top_p = options.top_p,
                                         .seed = options.seed,
                                         .min_p = options.min_p,
                                         .repetition_penalty = options.repetition_penalty,
                                         .presence_penalty = options.presence_penalty,
                                         .frequency_penalty = options.frequency_penalty},
                            .logit_bias = options.logit_bias,
                            .stop_strings = options.stop,
                            .stop_tokens = options.stop_token_ids,
                            .ignore_eos = options.ignore_eos,
                            .includes_stop_text = options.include_stop_str_in_output,
                            .skips_special_tokens = options.skip_special_tokens,
                            .top_logprob_count = options.logprobs,
                            .prompt_top_logprob_count = options.prompt_logprobs};
  using enum OutputFormat::Kind;
  for (const OutputFormat& format : {OutputFormat{json_schema, options.json_schema, "json_schema"},
                                     {regex, options.regex, "regex"},
                                     {choice, options.choice, "choice"},
                                     {grammar, options.grammar, "grammar"}}) {
    const Json& definition = format.definition;
    if (definition.is_string() ? definition.get_ref<const std::string&>().empty() : definition.empty()) continue;
    require(!request.output_format, "set at most one of json_schema, regex, choice and grammar");
    request.output_format = format;
  }
  for (const TokenIds& prompt : prompts) request.prompts.push_back({prompt});
  return request;
}

/// Returns the root's `logprobs` on every rank, with at most `top_count` top tokens each.
std::vector<TokenLogprob> broadcast_logprobs(const World& world, std::vector<Logprobs> logprobs,
                                             std::optional<int> top_count) {
  if (!top_count) return {};
  logprobs.resize(world.broadcast_value(logprobs.size()));
  std::vector<TokenLogprob> results;
  for (auto& [logprob, top_logprobs] : logprobs) {
    TokenLogprob& result = results.emplace_back(world.broadcast_value(logprob));
    if (top_count > 0) world.broadcast_container(top_logprobs);
    for (const auto& top : top_logprobs | std::views::take(*top_count)) {
      result.top_logprobs.emplace_back(top.token, top.logprob);
    }
  }
  return results;
}

/// Returns the root's `output` on every rank.
Generation broadcast_generation(const World& world, ChoiceOutput output, const GenerationOptions& options) {
  world.broadcast_container(output.text);
  world.broadcast_container(output.tokens);
  world.broadcast_container(output.reasoning);
  return {.text = std::move(output.text),
          .tokens = std::move(output.tokens),
          .stopped = world.broadcast_value(output.finish) == FinishReason::stop_token,
          .reasoning = std::move(output.reasoning),
          .seed = world.broadcast_value(output.seed),
          .logprobs = broadcast_logprobs(world, output.get_logprobs(), options.logprobs),
          .prompt_logprobs = broadcast_logprobs(world, std::move(output.prompt_logprobs), options.prompt_logprobs)};
}

}  // namespace

struct LanguageModel::Impl {
  Impl(const World& world, const std::string& name, const ModelOptions& options)
      : directory(find_model(world, name, options.revision)),
        model(world, directory,
              run_collectively(world, [&] { return read_model_spec(directory, make_spec_options(options)); }),
              make_load_options(options)),
        draft_model(load_draft_model(model, directory, options)),
        engine(model, make_engine_config(model.get_spec(), options), draft_model.get()),
        processor(run_collectively(world, [&] {
          return std::make_unique<const TextProcessor>(directory, model.get_spec().vocab_size,
                                                       engine.get_limits().context_length);
        })) {}

  std::filesystem::path directory;
  LoadedModel model;
  std::unique_ptr<const DraftModel> draft_model;
  Engine engine;
  std::unique_ptr<const TextProcessor> processor;
};

LanguageModel::LanguageModel(const Job& job, const std::string& model, const ModelOptions& options)
    : impl_(std::make_unique<Impl>(job.world(), model, options)) {}
LanguageModel::LanguageModel(LanguageModel&&) noexcept = default;
LanguageModel& LanguageModel::operator=(LanguageModel&&) noexcept = default;
LanguageModel::~LanguageModel() = default;

/// Unlike a prompt, the result may exceed the context, so that a caller can count or truncate it.
TokenIds LanguageModel::encode(std::string_view text) const { return impl_->processor->get_tokenizer().encode(text); }

TokenIds LanguageModel::encode_chat(const std::vector<ChatMessage>& messages) const {
  Json list = Json::array();
  for (const auto& [role, content] : messages) list.push_back({{"role", role}, {"content", content}});
  return impl_->processor->get_chat_template().encode(impl_->processor->get_tokenizer(), list);
}

std::vector<Generation> LanguageModel::generate(const std::vector<TokenIds>& prompts,
                                                const GenerationOptions& options) {
  const auto request = std::make_shared<GenerationRequest>(make_request(prompts, options));
  std::vector<ChoiceOutput> outputs(request->get_choice_count());
  const std::vector<std::stop_source> cancellations(outputs.size());
  try {
    impl_->engine.run([&] {
      impl_->processor->prepare_request(*request);
      for (Index index = 0; index < std::ssize(outputs); ++index) {
        const auto on_output = [&, index](ChoiceOutput next) {
          if (options.on_text && !next.text.empty()) options.on_text(index, next.text);
          outputs[index].append(std::move(next));
        };
        impl_->engine.submit_request(
            make_engine_request(*impl_->processor, request, index, {on_output}, cancellations[index]));
      }
    });
  } catch (...) {
    // Otherwise the next call would run the rest of this one.
    for (const std::stop_source& cancellation : cancellations) cancellation.request_stop();
    throw;
  }

  std::vector<Generation> generations;
  generations.reserve(outputs.size());
  for (ChoiceOutput& output : outputs) {
    generations.push_back(broadcast_generation(impl_->model.get_world(), std::move(output), options));
  }
  return generations;
}

}  // namespace rankwise
