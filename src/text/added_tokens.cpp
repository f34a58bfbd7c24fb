#include "text/added_tokens.hpp"

#include <algorithm>
#include <utility>

#include "text/unicode.hpp"

namespace rankwise {
namespace {

std::size_t get_edge_key(std::size_t node, unsigned char byte) { return 256 * node + byte; }

bool is_adjacent_to_word(std::string_view before, std::string_view after) {
  return (!before.empty() && is_word_character(get_last_character(before))) ||
         (!after.empty() && is_word_character(get_first_character(after)));
}

std::string_view trim_left(std::string_view text) {
  while (!text.empty() && is_space(get_first_character(text))) text.remove_prefix(get_first_character(text).size());
  return text;
}

}  // namespace

std::string_view trim_right(std::string_view text) {
  while (!text.empty() && is_space(get_last_character(text))) text.remove_suffix(get_last_character(text).size());
  return text;
}

void AddedTokens::add(AddedToken token) {
  if (token.content.empty()) return;
  has_special_ |= token.special;
  first_bytes_.set(get_edge_key(0, token.content.front()));
  std::size_t node = 0;
  for (const char byte : token.content) {
    const auto [child, is_new] = children_.try_emplace(get_edge_key(node, byte), nodes_.size());
    if (is_new) nodes_.emplace_back();
    node = child->second;
  }
  nodes_[node] = std::move(token);
}

const AddedToken* AddedTokens::find_longest_match(std::string_view text, QuotedMask quoted, std::size_t start) const {
  if (!first_bytes_[get_edge_key(0, text[start])]) return nullptr;
  const AddedToken* longest = nullptr;
  std::size_t node = 0;
  bool is_quoted = false;
  for (std::size_t i = start; i < text.size(); ++i) {
    const auto child = children_.find(get_edge_key(node, text[i]));
    if (child == children_.end()) break;
    node = child->second;
    is_quoted |= !quoted.empty() && quoted[i] != 0;
    if (const std::optional<AddedToken>& token = nodes_[node]; token && !(token->special && is_quoted)) {
      longest = &*token;
    }
  }
  return longest;
}

void AddedTokens::split(std::string_view text, QuotedMask quoted, const std::function<void(Token)>& on_token,
                        const std::function<void(std::string_view)>& on_text) const {
  std::size_t emitted_end = 0;  // May exceed `position` after `strip_right`: tokens in stripped whitespace still match.
  for (std::size_t position = 0; position < text.size();) {
    const std::size_t start = position;
    const AddedToken* match = find_longest_match(text, quoted, start);
    position += match == nullptr ? 1 : match->content.size();
    if (match == nullptr) continue;
    if (match->single_word && is_adjacent_to_word(text.substr(0, start), text.substr(position))) continue;

    std::string_view before = text.substr(emitted_end, start - std::min(start, emitted_end));
    if (match->strip_left) before = trim_right(before);
    if (!before.empty()) on_text(before);
    on_token(match->token);
    emitted_end =
        match->strip_right ? text.size() - trim_left(text.substr(std::max(position, emitted_end))).size() : position;
  }
  if (emitted_end < text.size()) on_text(text.substr(emitted_end));
}

}  // namespace rankwise
