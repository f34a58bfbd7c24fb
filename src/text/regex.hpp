#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <string_view>

namespace rankwise {

/// A compiled pattern whose matches are never empty. Thread-safe; copies share the compiled code.
class Regex {
 public:
  /// `pattern` has Oniguruma's syntax, as in tokenizer.json. Throws for syntax that PCRE2 interprets differently.
  explicit Regex(std::string_view pattern);
  static Regex make_literal(std::string_view text);

  /// Calls `visit(part, is_match)` for the matches in `text`, which is UTF-8, and the gaps around them, in order.
  template <class Visitor>
  void for_each_part(std::string_view text, const Visitor& visit) const {
    std::size_t offset = 0;
    while (const std::optional<Match> match = find(text, offset)) {
      if (offset < match->begin) visit(text.substr(offset, match->begin - offset), false);
      visit(text.substr(match->begin, match->end - match->begin), true);
      offset = match->end;
    }
    if (offset < text.size()) visit(text.substr(offset), false);
  }

  std::string replace(std::string_view text, std::string_view replacement) const;

 private:
  struct Match {
    std::size_t begin;
    std::size_t end;
  };

  Regex(std::string_view pattern, std::uint32_t options);
  static std::string translate(std::string_view pattern);
  std::optional<Match> find(std::string_view text, std::size_t start) const;

  std::shared_ptr<void> code_;
};

}  // namespace rankwise
