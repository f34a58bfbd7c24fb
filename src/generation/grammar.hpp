#pragma once

// Constrained decoding, with xgrammar.

#include <functional>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "engine/request.hpp"

namespace rankwise {

/// A language, compiled for a vocabulary.
struct Grammar;

/// Compiles grammars on the calling thread, and caches them. Thread-safe.
class GrammarCompiler {
 public:
  /// `list_token_bytes` returns the bytes of each token, or an empty string for one that no grammar may produce. The
  /// first compilation calls it.
  explicit GrammarCompiler(std::function<std::vector<std::string>()> list_token_bytes);
  GrammarCompiler(const GrammarCompiler&) = delete;
  GrammarCompiler& operator=(const GrammarCompiler&) = delete;
  ~GrammarCompiler();

  /// Throws if `structural_tag` is invalid, exceeds a limit, or has a constraint that would not be enforced.
  std::shared_ptr<const Grammar> compile_grammar(const std::string& structural_tag) const;

 private:
  struct Impl;

  std::unique_ptr<Impl> impl_;
};

/// Returns the masks of one sequence, which allow `stop_tokens` only where the text is complete. The function throws if
/// no token can continue the text, or if the grammar is too slow to match.
MaskFunction make_mask_function(const Grammar& grammar, std::span<const Token> stop_tokens);

}  // namespace rankwise
