#include "chat/jinja/parser.hpp"

#include "chat/jinja/expression_parser.hpp"

namespace rankwise::jinja {
namespace {

class StatementParser : ExpressionParser {
 public:
  using ExpressionParser::ExpressionParser;

  Node run() try { return parse_statements({}, BlockContext::top); } catch (const Error& error) {
    fail_at_line(peek().line, error);
  }

 private:
  /// Macros are valid only at the top level, and `break` and `continue` only in a loop. An `if` inherits its context.
  enum class BlockContext : std::uint8_t { top, loop, other };

  /// Parses up to a tag that starts with one of `end_tags`, or to the end of the template if there are none.
  Node parse_statements(Symbols end_tags, BlockContext context) {
    const DepthGuard guard = enter_nested();
    Node node = make_node(block);
    while (peek().kind != Lexeme::Kind::end) {
      if (peek().kind == Lexeme::Kind::text) {
        add_child(node, make_node(output, "", make_constant(take().value)));
      } else if (accept("{{")) {
        add_child(node, make_node(output, "", parse_tuple()));
        expect("}}");
      } else {
        expect("{%");
        if (next_is(end_tags)) return node;
        add_child(node, parse_tag(context));
        expect("%}");
      }
    }
    if (!std::empty(end_tags)) throw_unexpected(fmt::format("`{}`", *end_tags.begin()));
    return node;
  }

  /// Like `parse_statements`, starting at the `%}` of the tag that opens the block.
  Node parse_body(Symbols end_tags, BlockContext context) {
    expect("%}");
    return parse_statements(end_tags, context);
  }

  Node parse_enclosed(std::string_view end_tag, BlockContext context = BlockContext::other) {
    Node node = parse_body({end_tag}, context);
    expect(end_tag);
    return node;
  }

  Node parse_tag(BlockContext context) {
    const std::string tag = expect_name();
    if (tag == "if") return parse_branch(context);
    if (tag == "for") return parse_loop(context);
    if (tag == "set") return parse_assignment();
    if (tag == "generation") return make_node(output, "", make_node(capture, "", parse_enclosed("endgeneration")));
    if (tag == "macro") {
      require(context == BlockContext::top, "a macro inside a loop or another block is not supported");
      return parse_macro();
    }
    if (tag == "break" || tag == "continue") {
      require(context == BlockContext::loop, "`{}` is outside a loop", tag);
      return make_node(jump, tag);
    }
    require(!tag.starts_with("end") && !tag.starts_with("el"), "`{}` has no matching opening tag", tag);
    fail("the tag `{}` is not supported", tag);
  }

  Node parse_branch(BlockContext context) {
    Node node = make_node(branch);
    do {
      add_child(node, parse_tuple());
      add_child(node, parse_body({"endif", "elif", "else"}, context));
    } while (accept("elif"));
    if (accept("else")) {
      add_child(node, make_constant(true));
      add_child(node, parse_body({"endif"}, context));
    }
    expect("endif");
    return node;
  }

  Node parse_loop(BlockContext context) {
    Node node = make_node(loop, "", parse_tuple(&ExpressionParser::parse_target));
    expect("in");
    add_child(node, parse_tuple(&ExpressionParser::parse_or));
    add_child(node, accept("if") ? parse_expression() : make_constant(true));
    require(!next_is({"recursive"}), "a recursive loop is not supported");
    add_child(node, parse_body({"endfor", "else"}, BlockContext::loop));
    add_child(node, accept("else")
                        ? parse_body({"endfor"}, context == BlockContext::top ? BlockContext::other : context)
                        : make_node(block));
    expect("endfor");
    return node;
  }

  Node parse_assignment() {
    Node node = make_node(assignment, "", parse_tuple(&ExpressionParser::parse_target));
    require(!next_is({"|"}), "a filter on a `set` block is not supported");
    add_child(node, accept("=") ? parse_tuple() : make_node(capture, "", parse_enclosed("endset")));
    return node;
  }

  Node parse_macro() {
    Node node = make_node(macro, expect_name());
    expect("(");
    parse_items(")", [&] {
      const std::string name = expect_name();
      add_child(node,
                make_node(named, name, accept("=") ? parse_expression() : make_constant(Undefined{"a parameter"})));
    });
    add_child(node, make_node(capture, "", parse_enclosed("endmacro")));
    return node;
  }
};

}  // namespace

Node parse(std::string_view source) {
  constexpr std::size_t kMaxBytes = 1 << 18;
  require(source.size() <= kMaxBytes, "the chat template has {} bytes; the limit is {}", source.size(), kMaxBytes);
  const Budget budget;
  return StatementParser(lex(source)).run();
}

}  // namespace rankwise::jinja
