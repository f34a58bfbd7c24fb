#pragma once

#include <span>
#include <vector>

#include "engine/sampling/sampling_params.hpp"
#include "kernels/ops/sampling_math.hpp"

namespace rankwise {

/// The tokens whose logits a sequence's biases and penalties change. It is empty if the sequence has neither.
class TokenHistory {
 public:
  TokenHistory() = default;
  TokenHistory(const SamplingParams& sampling, std::span<const Token> prompt);

  /// Counts a token of the completion.
  void add_token(Token token);

  /// Gives `token` the lowest finite logit.
  void suppress_token(Token token);

  bool changes_logits() const { return has_penalties_ || !records_.empty(); }
  /// Returns the penalties, without the location of the records.
  const Penalty& get_penalty() const { return penalty_; }
  std::span<const TokenRecord> get_records() const { return records_; }

 private:
  TokenRecord& find_or_insert_record(Token token);

  Penalty penalty_;
  bool has_penalties_ = false;
  std::vector<TokenRecord> records_;  ///< Sorted by token.
};

}  // namespace rankwise
