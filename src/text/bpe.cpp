#include "text/bpe.hpp"

#include <algorithm>
#include <functional>
#include <utility>

#include "core/error.hpp"
#include "text/unicode.hpp"

namespace rankwise {
namespace {

std::uint64_t pack_pair(std::uint32_t high, std::uint32_t low) { return std::uint64_t{high} << 32 | low; }

auto& find_merge(auto& merges, Token left, Token right) {
  return merges.find(pack_pair(left, right),
                     [=](const auto& merge) { return merge.left == left && merge.right == right; });
}

}  // namespace

Bpe::Bpe(Vocabulary vocabulary, std::span<const std::string> merges, const Options& options)
    : vocabulary_(std::move(vocabulary)),
      merges_(merges.size() / 2),
      fuse_unknown_(options.fuse_unknown),
      ignore_merges_(options.ignore_merges) {
  const auto get_token_id = [&](std::string_view token_text, std::string_view role) {
    const Token token = vocabulary_.find(token_text);
    require(token != kNoToken, "{} {:?}, which is not in the vocabulary", role, token_text);
    return token;
  };
  for (std::size_t i = 0; i < merges.size(); i += 2) {
    const Token left = get_token_id(merges[i], "a merge has the operand");
    const Token right = get_token_id(merges[i + 1], "a merge has the operand");
    const Token result = get_token_id(merges[i] + merges[i + 1], "a merge has the result");
    find_merge(merges_, left, right) = {left, right, result,
                                        options.ranks_by_result ? result : static_cast<std::int32_t>(i / 2)};
    mergeable_boundaries_.set(get_boundary_key(left, right));
    max_merged_length_ = std::max(max_merged_length_, merges[i].size() + merges[i + 1].size());
  }
  for (std::size_t byte = 0; byte < byte_tokens_.size(); ++byte) {
    byte_tokens_[byte] = options.byte_fallback ? vocabulary_.find(fmt::format("<0x{:02X}>", byte)) : kNoToken;
  }
  if (options.unknown_token) unknown_token_ = get_token_id(*options.unknown_token, "unk_token is");
}

bool Bpe::encode(std::string_view word, std::size_t max_token_count, std::vector<Token>& tokens,
                 Scratch& scratch) const {
  if (const Token word_token = ignore_merges_ ? vocabulary_.find(word) : kNoToken; word_token != kNoToken) {
    tokens.push_back(word_token);
    return tokens.size() <= max_token_count;
  }
  std::size_t output_end = tokens.size();
  append_characters(word, tokens);
  // SentencePiece treats a whole text as one word. Splitting it where no merge can cross keeps the heap small.
  for (std::size_t begin = output_end, end = begin + 1; end <= tokens.size(); ++end) {
    if (end < tokens.size() && mergeable_boundaries_[get_boundary_key(tokens[end - 1], tokens[end])]) continue;
    if (output_end + (end - begin) / max_merged_length_ > max_token_count) return false;
    apply_merges(std::span(tokens).subspan(begin, end - begin), scratch);
    for (std::int32_t i = 0; i != kNone; i = scratch.symbols_[i].next) tokens[output_end++] = scratch.symbols_[i].token;
    begin = end;
  }
  tokens.resize(output_end);
  return output_end <= max_token_count;
}

void Bpe::append_characters(std::string_view word, std::vector<Token>& tokens) const {
  const auto get_byte_token = [&](unsigned char byte) { return byte_tokens_[byte]; };
  bool after_unknown = false;
  while (!word.empty()) {
    const std::string_view character = get_first_character(word);
    word.remove_prefix(character.size());
    const bool fused = std::exchange(after_unknown, false) && fuse_unknown_;
    if (const Token token = vocabulary_.find(character); token != kNoToken) {
      tokens.push_back(token);
    } else if (std::ranges::count(character, kNoToken, get_byte_token) == 0) {
      std::ranges::transform(character, std::back_inserter(tokens), get_byte_token);
    } else if (unknown_token_ != kNoToken) {
      if (!fused) tokens.push_back(unknown_token_);
      after_unknown = true;
    }
  }
}

/// Stores the result in `scratch.symbols_`, as a linked list that starts at index 0.
void Bpe::apply_merges(std::span<const Token> tokens, Scratch& scratch) const {
  auto& symbols = scratch.symbols_;
  auto& queue = scratch.queue_;
  const auto enqueue_pair = [&](std::int32_t position) {
    Scratch::Symbol& left = symbols[position];
    const Merge merge = left.next == kNone ? Merge{} : find_merge(merges_, left.token, symbols[left.next].token);
    left.rank = merge.rank;
    left.merged = merge.result;
    if (merge.empty()) return;
    queue.push_back(pack_pair(merge.rank, position));
    std::ranges::push_heap(queue, std::greater{});
  };

  const auto count = static_cast<std::int32_t>(tokens.size());
  symbols.resize(count);
  for (std::int32_t i = 0; i < count; ++i) {
    symbols[i] = {tokens[i], i - 1, i + 1 < count ? i + 1 : kNone, kNone, kNoToken};
  }
  for (std::int32_t i = 0; i + 1 < count; ++i) enqueue_pair(i);

  while (!queue.empty()) {
    std::ranges::pop_heap(queue, std::greater{});
    const std::uint64_t best = queue.back();
    queue.pop_back();
    const auto position = static_cast<std::int32_t>(best);
    Scratch::Symbol& left = symbols[position];
    if (pack_pair(left.rank, position) != best) continue;  // Stale entry: one of its symbols has been merged.
    Scratch::Symbol& right = symbols[left.next];
    left.token = left.merged;
    left.next = right.next;
    right.rank = kNone;
    if (left.next != kNone) symbols[left.next].previous = position;
    if (left.previous != kNone) enqueue_pair(left.previous);
    enqueue_pair(position);
  }
}

std::size_t Bpe::get_boundary_key(Token left, Token right) const {
  return static_cast<unsigned char>(vocabulary_.get_token_text(left).back()) << 8 |
         static_cast<unsigned char>(vocabulary_.get_token_text(right).front());
}

}  // namespace rankwise
