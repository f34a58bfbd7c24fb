#include "chat/jinja/expression_parser.hpp"

#include <array>

namespace rankwise::jinja {

bool ExpressionParser::next_is(Symbols symbols, std::size_t lookahead) const {
  return std::ranges::count(symbols, peek(lookahead).source_text) > 0;
}

bool ExpressionParser::accept(std::string_view symbol) {
  const bool found = next_is({symbol});
  if (found) take();
  return found;
}

void ExpressionParser::expect(std::string_view symbol) {
  if (!accept(symbol)) throw_unexpected(fmt::format("`{}`", symbol));
}

std::string ExpressionParser::expect_name() {
  constexpr std::size_t kMaxNameLength = 100;  // Bounds the time of a variable lookup.
  if (peek().kind != Lexeme::Kind::word) throw_unexpected("a name");
  require(peek().source_text.size() <= kMaxNameLength, "a name has over {} characters", kMaxNameLength);
  return take().source_text;
}

void ExpressionParser::throw_unexpected(std::string_view expected) const {
  if (peek().kind == Lexeme::Kind::end) fail("expected {}, not the end", expected);
  fail("expected {}, not {:.40}", expected, next_is({""}) ? peek().value.describe() : "`" + peek().source_text + "`");
}

DepthGuard ExpressionParser::enter_nested() { return {depth_, 100}; }

Node ExpressionParser::make_constant(Value value) const { return {literal, peek().line, {}, {}, std::move(value)}; }

void ExpressionParser::add_child(Node& parent, Node child) {
  constexpr int kMaxHeight = 300;  // A chain such as `a + b + c` deepens the tree without parser recursion.
  require(child.height < kMaxHeight, "it is nested over {} deep", kMaxHeight);
  parent.height = std::max(parent.height, child.height + 1);
  parent.children.push_back(std::move(child));
}

Node ExpressionParser::parse_tuple(Node (ExpressionParser::*parse_item)()) {
  Node first = (this->*parse_item)();
  if (!next_is({","})) return first;
  Node node = make_node(tuple, "", std::move(first));
  while (accept(",") && !next_is({")", "}}", "%}", "in", "="})) add_child(node, (this->*parse_item)());
  return node;
}

Node ExpressionParser::parse_target() {
  const DepthGuard guard = enter_nested();
  if (accept("(")) {
    Node node = parse_tuple(&ExpressionParser::parse_target);
    expect(")");
    return node;
  }
  Node node = make_node(variable, expect_name());
  return accept(".") ? make_attribute(std::move(node), expect_name()) : std::move(node);
}

Node ExpressionParser::parse_expression() {
  const DepthGuard guard = enter_nested();
  Node node = parse_or();
  while (accept("if")) {
    node = make_node(conditional, "", std::move(node), parse_or());
    add_child(node, accept("else") ? parse_expression() : make_constant(Undefined{}));
  }
  return node;
}

Node ExpressionParser::parse_or() {
  Node node = parse_and();
  while (accept("or")) node = make_node(logic, "or", std::move(node), parse_and());
  return node;
}

Node ExpressionParser::parse_and() {
  Node node = parse_not();
  while (accept("and")) node = make_node(logic, "and", std::move(node), parse_not());
  return node;
}

Node ExpressionParser::parse_not() {
  if (!accept("not")) return parse_comparison();
  const DepthGuard guard = enter_nested();
  return make_node(negation, "", parse_not());
}

Node ExpressionParser::parse_comparison() {
  Node node = make_node(comparison, "", parse_arithmetic(0));
  while (next_is({"==", "!=", "<", "<=", ">", ">=", "in"}) || (next_is({"not"}) && next_is({"in"}, 1))) {
    std::string symbol = accept("not") ? "not " : "";
    symbol += take().source_text;
    add_child(node, make_node(named, symbol, parse_arithmetic(0)));
  }
  return std::move(node.children.size() == 1 ? node.children.front() : node);
}

Node ExpressionParser::parse_arithmetic(std::size_t level) {
  static const std::array<std::vector<std::string_view>, 4> kOperatorsByPrecedence{
      {{"+", "-"}, {"~"}, {"*", "/", "//", "%"}, {"**"}}};
  if (level == kOperatorsByPrecedence.size()) return parse_filters(parse_unary());
  Node node = parse_arithmetic(level + 1);
  while (std::ranges::count(kOperatorsByPrecedence[level], peek().source_text) > 0) {
    const std::string& symbol = take().source_text;
    node = make_node(arithmetic, symbol, std::move(node), parse_arithmetic(level + 1));
  }
  return node;
}

Node ExpressionParser::parse_unary() {
  if (!next_is({"-", "+"})) return parse_postfix(parse_primary());
  const DepthGuard guard = enter_nested();
  const std::string& symbol = take().source_text;
  return make_node(unary, symbol, parse_unary());
}

Node ExpressionParser::parse_filters(Node operand) {
  while (next_is({"|", "is"})) {
    operand = take().source_text == "|" ? parse_arguments(make_node(filter, expect_name(), std::move(operand)))
                                        : parse_test(std::move(operand));
  }
  return operand;
}

Node ExpressionParser::parse_test(Node operand) {
  const bool negated = accept("not");
  Node node = make_node(test, expect_name(), std::move(operand));
  const bool has_bare_argument =
      peek().kind == Lexeme::Kind::symbol ? next_is({"[", "{"}) : !next_is({"else", "or", "and", "is"});
  if (has_bare_argument) {
    add_child(node, parse_postfix(parse_primary()));
  } else {
    node = parse_arguments(std::move(node));
  }
  return negated ? make_node(negation, "", std::move(node)) : std::move(node);
}

Node ExpressionParser::parse_postfix(Node operand) {
  while (next_is({".", "[", "("})) {
    if (accept("[")) {
      operand = parse_subscript(std::move(operand));
    } else if (!accept(".")) {
      require(operand.kind == variable || operand.kind == attribute, "calling a computed function is not supported");
      operand.kind = operand.kind == variable ? function : method;
      operand = parse_arguments(std::move(operand));
    } else if (peek().value.is<Index>()) {
      operand = make_node(subscript, "", std::move(operand), make_constant(take().value));
    } else {
      operand = make_attribute(std::move(operand), expect_name());
    }
  }
  return operand;
}

Node ExpressionParser::parse_subscript(Node operand) {
  const auto parse_bound = [&] { return next_is({":", "]"}) ? make_constant(None{}) : parse_expression(); };
  Node node = make_node(subscript, "", std::move(operand), next_is({":"}) ? make_constant(None{}) : parse_expression());
  if (accept(":")) {
    node.kind = slice;
    add_child(node, parse_bound());
    add_child(node, accept(":") ? parse_bound() : make_constant(None{}));
  }
  expect("]");
  return node;
}

Node ExpressionParser::parse_primary() {
  if (next_is({"true", "True", "false", "False"})) return make_constant(take().source_text.ends_with("rue"));
  if (accept("none") || accept("None")) return make_constant(None{});
  if (peek().kind == Lexeme::Kind::word) return make_node(variable, expect_name());
  if (peek().kind == Lexeme::Kind::literal) {
    if (!peek().value.is<Text>()) return make_constant(take().value);
    Text joined;
    while (peek().kind == Lexeme::Kind::literal && peek().value.is<Text>()) joined += take().value.get_text();
    return make_constant(std::move(joined));
  }
  if (accept("{")) return parse_dict();
  if (accept("[")) {
    Node node = make_node(list);
    parse_items("]", [&] { add_child(node, parse_expression()); });
    return node;
  }
  if (!accept("(")) throw_unexpected("an expression");
  Node node = next_is({")"}) ? make_node(tuple) : parse_tuple();
  expect(")");
  return node;
}

Node ExpressionParser::parse_dict() {
  Node keys = make_node(list);
  Node values = make_node(list);
  parse_items("}", [&] {
    add_child(keys, parse_expression());
    expect(":");
    add_child(values, parse_expression());
  });
  return make_node(dict, "", std::move(keys), std::move(values));
}

Node ExpressionParser::make_attribute(Node object, const std::string& name) const {
  Node node = make_node(attribute, name, std::move(object));
  node.value = to_text(name);
  return node;
}

Node ExpressionParser::parse_arguments(Node call) {
  if (!accept("(")) return call;
  parse_items(")", [&] {
    require(!next_is({"*", "**"}), "unpacking arguments with {} is not supported", peek().source_text);
    if (!next_is({"="}, 1)) return add_child(call, parse_expression());
    const std::string name = expect_name();
    expect("=");
    add_child(call, make_node(named, name, parse_expression()));
  });
  return call;
}

}  // namespace rankwise::jinja
