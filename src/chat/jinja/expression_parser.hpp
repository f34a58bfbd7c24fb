#pragma once

#include <initializer_list>
#include <string>
#include <string_view>
#include <vector>

#include "chat/jinja/lexer.hpp"
#include "chat/jinja/parser.hpp"

namespace rankwise::jinja {

/// A recursive-descent parser for Jinja expressions. The statement parser shares its cursor.
class ExpressionParser {
 public:
  using enum Node::Kind;
  using Symbols = std::initializer_list<std::string_view>;

  explicit ExpressionParser(std::vector<Lexeme> lexemes) : lexemes_(std::move(lexemes)) {}

  const Lexeme& peek(std::size_t lookahead = 0) const {
    return lexemes_[std::min(next_ + lookahead, lexemes_.size() - 1)];
  }
  const Lexeme& take() { return lexemes_[std::min(next_++, lexemes_.size() - 1)]; }
  bool next_is(Symbols symbols, std::size_t lookahead = 0) const;
  bool accept(std::string_view symbol);
  void expect(std::string_view symbol);
  std::string expect_name();
  [[noreturn]] void throw_unexpected(std::string_view expected) const;
  DepthGuard enter_nested();

  template <class... Children>
  Node make_node(Node::Kind kind, std::string name = {}, Children... children) const {
    Node node{kind, peek().line, std::move(name)};
    (add_child(node, std::move(children)), ...);
    return node;
  }
  Node make_constant(Value value) const;
  static void add_child(Node& parent, Node child);

  /// Calls `parse_item` for each element of a comma-separated list, and consumes `closing`.
  void parse_items(std::string_view closing, const auto& parse_item) {
    while (!accept(closing)) {
      parse_item();
      if (!next_is({closing})) expect(",");
    }
  }
  /// Parses one item, or several comma-separated items as a tuple.
  Node parse_tuple(Node (ExpressionParser::*parse_item)() = &ExpressionParser::parse_expression);
  Node parse_expression();
  /// Parses an expression without a conditional (`if` and `else`).
  Node parse_or();
  /// Parses an assignment target: a name, a namespace's attribute, or a tuple.
  Node parse_target();

 private:
  Node parse_and();
  Node parse_not();
  Node parse_comparison();
  Node parse_arithmetic(std::size_t level);
  Node parse_unary();
  Node parse_filters(Node operand);
  Node parse_test(Node operand);
  Node parse_postfix(Node operand);
  Node parse_subscript(Node operand);
  Node parse_primary();
  Node parse_dict();
  Node make_attribute(Node object, const std::string& name) const;
  /// Parses an optional parenthesized argument list into the children of `call`.
  Node parse_arguments(Node call);

  std::vector<Lexeme> lexemes_;
  std::size_t next_ = 0;
  int depth_ = 0;
};

}  // namespace rankwise::jinja
