#pragma once

#include <memory>
#include <string>

#include "layers/sublayer.hpp"

namespace rankwise {

/// Returns the spec of a [vocab_size, hidden_size] table that is sharded by rows.
WeightSpec make_vocab_parallel(const std::string& module, Index vocab_size, Index hidden_size);

/// This rank's rows of a vocabulary-parallel table. Copies share the weight, which is how an LM head is tied.
struct VocabShard {
  VocabShard(WeightLoader& loader, WeightSpec spec, WeightUse use);

  std::shared_ptr<const Weight> weight;
  Token first_token;
};

class VocabParallelEmbedding {
 public:
  /// As in transformers, `scale` is rounded to the dtype of the table.
  VocabParallelEmbedding(const BuildContext& context, VocabShard table, float scale);

  /// Each token's row is its scaled embedding on the rank that owns the token, and zeros on the others.
  Partial forward(const StepInputs& step, const Workspace& workspace) const;

 private:
  Backend* backend_;
  VocabShard table_;
  float scale_;
};

class ParallelLmHead {
 public:
  /// A positive `softcap` bounds the logits.
  ParallelLmHead(const BuildContext& context, VocabShard table, float softcap = 0);

  /// Returns the logits of this rank's tokens.
  LogitSlice forward(const LinearInput& input, const Workspace& workspace) const;

 private:
  Backend* backend_;
  VocabShard table_;
  float softcap_;
  ScratchMatrix logits_;
};

}  // namespace rankwise
