#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "text/tokenizer.hpp"

namespace rankwise {

/// Precedes a special token's text in markers and in the parser's input. This byte never occurs in UTF-8, so ordinary
/// tokens that spell a special token, such as a quotation of a user's text, do not match a marker.
inline constexpr char kSpecialTokenPrefix = '\xFF';

/// The syntax in which a model family writes tool calls, as a state machine for `ToolCallParser`.
struct ToolFormat {
  /// Determines how the text up to the next marker is interpreted.
  enum class State : std::uint8_t {
    start,              ///< Skips leading whitespace; any other text continues in `content`.
    content,            ///< The reply's text.
    reasoning,          ///< The reply's reasoning.
    between_calls,      ///< Skipped.
    call_object,        ///< The rest of a JSON object with "name" and "arguments"; continues in `between_calls`.
    name,               ///< The function's name.
    header,             ///< Skipped, inside a call.
    json_arguments,     ///< A JSON object; continues in `between_calls`.
    relaxed_arguments,  ///< The rest of a JSON object that has bare keys, and `string_delimiter` around strings.
    between_arguments,  ///< Skipped.
    key,                ///< An argument's name.
    value,              ///< An argument's unquoted value, whose type follows from the function's schema.
    string_value,       ///< An argument's unquoted string value.
  };

  struct Transition {
    State from;
    std::string marker;
    State to;
  };

  /// The one spelling that a grammar allows, which is the template's:
  ///
  ///     calls = trigger list_begin_pattern call (separator call)* list_end
  ///     call  = call_begin NAME name_end ARGUMENTS call_end
  struct Syntax {
    std::string_view trigger;
    std::string_view list_begin_pattern;  ///< A regular expression.
    std::string_view call_begin;
    std::string_view name_end;
    std::string_view argument_style = "json";  ///< xgrammar's name for the syntax of the arguments.
    std::string_view call_end;
    std::string_view separator;
    std::string_view list_end;
    bool has_single_call = false;
    // With `has_channels`: reply = (reasoning_begin TEXT reasoning_end message_begin)? (content_begin TEXT | calls)
    std::string_view reasoning_begin;
    std::string_view reasoning_end;
    std::string_view message_begin;
    std::string_view content_begin;
  };

  std::string_view name;
  /// A chat template uses the format if its source contains all of these.
  std::vector<std::string_view> signatures;
  /// The earliest marker in the text matches. Among markers at one offset, the first in this list does.
  std::vector<Transition> transitions;
  Syntax syntax;
  State initial_state = State::content;
  /// Every reply consists of messages with headers, so replies are parsed even if the request has no tools.
  bool has_channels = false;
  std::string string_delimiter = {};

  /// Returns a copy in which each of `tokenizer`'s special tokens is preceded by `kSpecialTokenPrefix`. With
  /// `only_in_content`, other markers match in any spelling, as they do in a grammar.
  ToolFormat mark_special_tokens(const Tokenizer& tokenizer, bool only_in_content = false) const;
  /// Returns true if a marker or the syntax contains `text`.
  bool contains_text(std::string_view text) const;
};

struct SpecialTokenSpan {
  Token token = 0;
  std::size_t begin = 0;
  std::size_t end = 0;
};

/// Returns the special tokens in `text`, in order.
std::vector<SpecialTokenSpan> find_special_tokens(std::string_view text, const Tokenizer& tokenizer);

/// Returns every known format, in order of detection.
const std::vector<ToolFormat>& get_tool_formats();

/// Returns the format that a chat template writes, or null if it has none of the known ones.
const ToolFormat* find_tool_format(std::string_view template_source);

}  // namespace rankwise
