#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "chat/jinja/value.hpp"

namespace rankwise::jinja {

/// A node of the syntax tree. Each kind's comment lists its children.
struct Node {
  enum class Kind : std::uint8_t {
    literal,
    variable,
    list,         ///< items…
    tuple,        ///< items…
    dict,         ///< a list of keys, a list of values
    attribute,    ///< object
    subscript,    ///< object, key
    slice,        ///< object, start, stop, step
    function,     ///< arguments…
    method,       ///< object, arguments…
    filter,       ///< object, arguments…
    test,         ///< object, arguments…
    named,        ///< value: an argument `name=value`, a parameter's default, or a comparison's operator and operand
    negation,     ///< operand
    unary,        ///< operand: `-`, `+`
    logic,        ///< left, right: `and`, `or`
    arithmetic,   ///< left, right
    comparison,   ///< first operand, named…
    conditional,  ///< if true, condition, if false
    capture,      ///< block, whose output is the value

    block,       ///< statements…
    output,      ///< value
    branch,      ///< pairs of a condition and a block
    loop,        ///< target, items, condition, block, block for no items
    assignment,  ///< target, value
    macro,       ///< named…, capture
    jump,        ///< `break` or `continue`
  };

  Kind kind;
  int line;
  std::string name;  ///< An identifier, or an operator's symbol.
  std::vector<Node> children;
  Value value;  ///< A literal's value, or an attribute's name.
  int height = 1;
};

/// Throws an error with the name and line of any syntax that it does not implement.
Node parse(std::string_view source);

}  // namespace rankwise::jinja
