#include "engine/sampling/token_history.hpp"

#include <algorithm>
#include <limits>
#include <set>

namespace rankwise {
namespace {

/// The repetition penalty is clamped to [1 / this, this]. A more extreme value would select the same tokens in real
/// arithmetic, but in f32 it would saturate distinct logits to one value.
constexpr float kMaxRepetitionFactor = 0x1p100F;

}  // namespace

TokenHistory::TokenHistory(const SamplingParams& sampling, std::span<const Token> prompt)
    : penalty_{std::clamp(sampling.repetition_penalty, 1 / kMaxRepetitionFactor, kMaxRepetitionFactor),
               sampling.presence_penalty, sampling.frequency_penalty},
      has_penalties_(penalty_.repetition != 1 || penalty_.presence != 0 || penalty_.frequency != 0) {
  if (penalty_.repetition != 1) {
    for (const Token token : std::set(prompt.begin(), prompt.end())) records_.push_back({.token = token, .count = 0});
  }
  for (const auto& [token, bias] : sampling.biases) find_or_insert_record(token).bias = bias;
}

void TokenHistory::add_token(Token token) {
  if (!has_penalties_) return;
  TokenRecord& record = find_or_insert_record(token);
  record = record.increment_count();
}

void TokenHistory::suppress_token(Token token) {
  find_or_insert_record(token).bias = std::numeric_limits<float>::lowest();
}

TokenRecord& TokenHistory::find_or_insert_record(Token token) {
  const auto position = std::ranges::lower_bound(records_, token, {}, &TokenRecord::token);
  return position != records_.end() && position->token == token ? *position : *records_.insert(position, {token});
}

}  // namespace rankwise
