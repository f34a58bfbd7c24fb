#include <algorithm>
#include <array>
#include <map>
#include <utility>
#include <vector>

#include "core/error.hpp"
#include "core/json.hpp"

namespace rankwise {
namespace {

constexpr std::array<std::string_view, 3> kPythonNumbers{"Infinity", "-Infinity", "NaN"};

/// Returns the length, including quotes, of the string literal at the start of `text`.
std::size_t get_string_literal_length(std::string_view text) {
  std::size_t end = 1;
  while (end < text.size() && text[end] != '"') end += text[end] == '\\' ? 2 : 1;
  return std::min(end + 1, text.size());
}

/// Quotes Python's `Infinity`, `-Infinity` and `NaN`. Throws if the nesting exceeds `kMaxJsonDepth`.
std::string to_standard_json(std::string_view text) {
  std::string standard;
  for (Index depth = 0; !text.empty();) {
    const auto* number = std::ranges::find_if(kPythonNumbers, [&](auto literal) { return text.starts_with(literal); });
    if (number != kPythonNumbers.end()) {
      standard += fmt::format("\"{}\"", *number);
      text.remove_prefix(number->size());
      continue;
    }
    const char character = text.front();
    if (character == '[' || character == '{') {
      require(++depth <= kMaxJsonDepth, "it is nested over {} levels deep", kMaxJsonDepth);
    }
    if (character == ']' || character == '}') --depth;
    const std::size_t length = character == '"' ? get_string_literal_length(text) : 1;
    standard += text.substr(0, length);
    text.remove_prefix(length);
  }
  return standard;
}

/// A SAX handler that builds a `Json` without its linear key lookup.
class JsonBuilder {
 public:
  Json take_result() { return std::move(stack_.front().values.front()); }

  bool null() { return add_value(nullptr); }
  bool boolean(bool value) { return add_value(value); }
  bool number_integer(std::int64_t value) { return add_value(value); }
  bool number_unsigned(std::uint64_t value) { return add_value(value); }
  bool number_float(double value, const std::string& /*text*/) { return add_value(value); }
  bool string(std::string& value) { return add_value(std::move(value)); }
  bool binary(Json::binary_t& value) { return add_value(std::move(value)); }

  bool start_array(std::size_t /*size*/) {
    stack_.emplace_back();
    return true;
  }
  bool end_array() { return add_value(pop_container().values); }

  bool start_object(std::size_t size) { return start_array(size); }
  /// As in Python, a repeated key keeps its first position and takes its last value.
  bool key(std::string& name) {
    Container& object = stack_.back();
    object.next_index = object.key_indices.try_emplace(std::move(name), object.values.size()).first->second;
    return true;
  }
  bool end_object() {
    Container container = pop_container();
    std::vector<const std::string*> keys(container.values.size());
    for (const auto& [name, index] : container.key_indices) keys[index] = &name;
    Json::object_t object;
    object.reserve(keys.size());  // Reallocation would copy every value, because the keys are const.
    for (std::size_t i = 0; i < keys.size(); ++i) object.emplace_back(*keys[i], std::move(container.values[i]));
    return add_value(std::move(object));
  }

  static bool parse_error(std::size_t /*offset*/, const std::string& /*token*/, const std::exception& error) {
    throw Error(error.what());
  }

 private:
  struct Container {
    Json::array_t values;
    std::map<std::string, std::size_t> key_indices;  ///< Indices into `values`; empty for an array.
    std::size_t next_index = 0;
  };

  bool add_value(Json value) {
    Container& container = stack_.back();
    if (container.next_index == container.values.size()) container.values.emplace_back();
    container.values[container.next_index] = std::move(value);
    container.next_index = container.values.size();
    return true;
  }

  Container pop_container() {
    Container container = std::move(stack_.back());
    stack_.pop_back();
    return container;
  }

  std::vector<Container> stack_ = std::vector<Container>(1);  ///< The first container receives the top-level value.
};

}  // namespace

Json parse_json(std::string_view text) {
  JsonBuilder builder;
  Json::sax_parse(to_standard_json(text), &builder);
  return builder.take_result();
}

}  // namespace rankwise
