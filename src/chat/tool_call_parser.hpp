#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "chat/tool_arguments.hpp"
#include "chat/tool_format.hpp"
#include "core/json.hpp"

namespace rankwise {

/// A tool call, or a consecutive part of one. Only the first part has `id` and `name`.
struct ToolCall {
  Index index = 0;  ///< Among the reply's calls.
  std::string id;
  std::string name;
  std::string arguments;  ///< JSON text, as the model wrote it.
};

/// Appends `next`, whose first element may continue the last one of `calls`.
void append_tool_calls(std::vector<ToolCall>& calls, std::vector<ToolCall> next);

/// Returns OpenAI's object, without "index".
Json serialize_tool_call(const ToolCall& call);

/// Incrementally separates a reply's tool calls from its text. The result does not depend on how the input is chunked.
///
/// A call is reported as soon as its function's name is known, and its arguments follow as they arrive. Text that does
/// not turn out to be a call of one of the tools is content.
class ToolCallParser {
 public:
  struct Parts {
    std::string content;
    std::string reasoning;
    std::vector<ToolCall> calls;
  };

  /// `tools` is null, or a valid list in OpenAI's format. It and `format` must outlive the parser. With
  /// `continues_content`, the reply continues a message, so it starts in its content.
  ToolCallParser(const ToolFormat& format, const Json& tools, bool allows_parallel_calls,
                 bool continues_content = false);

  /// Returns the output that `text` determines. Special tokens in it must be preceded by `kSpecialTokenPrefix`.
  Parts push(std::string_view text);
  /// Returns the buffered output. If `is_truncated`, an unfinished call's arguments are left incomplete.
  Parts finish(bool is_truncated);

  bool is_in_content() const { return state_ == State::content || state_ == State::start; }
  /// Returns true once a call is complete and no other is allowed. Further input is ignored.
  bool is_done() const { return !allows_parallel_calls_ && call_count_ > 0 && function_ == nullptr; }

 private:
  using State = ToolFormat::State;

  /// Tracks the nesting of JSON text.
  struct JsonScanner {
    int depth = 0;
    bool is_in_string = false;
    bool is_escaped = false;

    void push(char byte);
  };

  void parse_buffer(bool is_final);
  void consume_character(std::string_view character);
  void consume_content(std::string_view text);
  void consume_json_arguments(std::string_view character);
  void consume_call_object(std::string_view character);
  void change_state(State next);
  bool is_in_string_value() const;

  /// Returns false if `name` is not one of the tools.
  bool begin_call(const std::string& name);
  void begin_argument(const std::string& key);
  void append_arguments(std::string_view text);
  void end_call();
  /// Emits the text of what appeared to be a call as content, and returns to that state.
  void abandon_call();

  const ToolFormat& format_;
  const Json& tools_;
  bool allows_parallel_calls_;

  State state_;
  Parts output_;
  std::string buffer_;              ///< Input that may be the start of a marker.
  std::string pending_whitespace_;  ///< Trailing content, which is dropped if the reply has calls.
  std::string markup_;              ///< The input since the last content or call.
  bool follows_call_ = false;       ///< There has been a call since the last content.
  std::string field_;               ///< The current state's text, if it is interpreted as a whole.
  JsonScanner scanner_;
  bool has_nested_object_ = false;  ///< The `call_object` has had one.
  bool streams_arguments_ = false;  ///< The `call_object` is inside its arguments.

  Index call_count_ = 0;
  const Json* function_ = nullptr;  ///< The open call's definition.
  bool has_arguments_ = false;
  bool needs_closing_brace_ = false;
  ArgumentSchema value_schema_;
};

}  // namespace rankwise
