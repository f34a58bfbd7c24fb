#pragma once

#include "engine/engine.hpp"
#include "models/registry.hpp"
#include "models/variants.hpp"
#include "support/host_matrix.hpp"
#include "support/ranks.hpp"
#include "support/tiny_model.hpp"

namespace rankwise::testing {

inline LoadedModel load_model(const TinyModel& files, Device device, DType type = DType::f32) {
  return {get_world(),
          files.get_directory(),
          read_model_spec(files.get_directory()),
          {{.device = device, .thread_count = 1}, type}};
}

inline LoadedModel load_exact_model(const TinyModel& files, Device device) {
  ModelSpec spec = read_model_spec(files.get_directory());
  if (const auto budget = files.get_sparse_budget()) enable_sparse_attention(spec, *budget);
  return {get_world(), files.get_directory(), spec, {{.device = device, .thread_count = 1, .exact = true}, DType::f32}};
}

/// Returns the device's own policy, or with `async_scheduling` a GPU's, so that the CPU runs those code paths too.
inline DevicePolicy make_policy(const LoadedModel& model, bool async_scheduling = true) {
  DevicePolicy policy = get_device_policy(*model.get_rank().backend);
  if (!async_scheduling) return policy;
  policy.max_step = get_max_step_size(true);
  policy.async_scheduling = policy.supports_graphs = true;
  return policy;
}

inline std::vector<Token> make_random_tokens(Random& random, Index count) {
  std::vector<Token> tokens(count);
  for (Token& token : tokens) token = static_cast<Token>(sample_uniform_index(random, kTinyVocabSize));
  return tokens;
}

/// The results that a request's callbacks received.
struct RequestResult {
  std::vector<Token> tokens;
  std::vector<float> values;  ///< Logits or log-probabilities.
  std::vector<Logprobs> logprobs;
};

inline std::vector<double> flatten_logprobs(const RequestResult& result) {
  std::vector<double> values;
  for (const Logprobs& position : result.logprobs) {
    values.push_back(position.logprob);
    for (const auto& [token, logprob] : position.top_logprobs) values.insert(values.end(), {1.0 * token, logprob});
  }
  return values;
}

inline std::vector<RequestResult> run_requests(Engine& engine, std::vector<Request> requests) {
  std::vector<RequestResult> results(requests.size());
  engine.run([&] {
    for (auto result = results.begin(); Request& request : requests) {
      if (auto* generate = std::get_if<GenerateTask>(&request.task)) {
        generate->on_token = [result](Token token, FinishReason /*finish*/) { result->tokens.push_back(token); };
        if (generate->logprobs) {
          generate->logprobs->on_logprobs = [result](const Logprobs& logprobs) {
            result->logprobs.push_back(logprobs);
          };
        }
      } else if (auto* read = std::get_if<LogitsTask>(&request.task)) {
        read->on_row = [result](auto row) { std::ranges::copy(row, std::back_inserter(result->values)); };
      } else {
        request.task =
            PromptLogprobsTask{[result](double value) { result->values.push_back(static_cast<float>(value)); }};
      }
      engine.submit_request(std::move(request));
      ++result;
    }
  });
  return results;
}

}  // namespace rankwise::testing
