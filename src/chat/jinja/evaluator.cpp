#include "chat/jinja/evaluator.hpp"

#include <deque>

#include "chat/jinja/builtins.hpp"
#include "chat/jinja/operators.hpp"
#include "chat/jinja/printing.hpp"

namespace rankwise::jinja {
namespace {

/// The local variables of a loop iteration, a macro call or a captured block.
struct Scope {
  const Scope* outer = nullptr;
  Variables variables;

  Value find(const std::string& name) const {
    Budget::charge(2);
    if (const auto found = variables.find(name); found != variables.end()) return found->second;
    if (outer != nullptr) return outer->find(name);
    return is_builtin_function(name) ? Value(Function{name}) : Value(Undefined{name});
  }
};

/// Returns the value of the variable `loop`.
Value make_loop_variable(const Values& names, const Values& items, Index index) {
  const Index length = std::ssize(items);
  const auto item = [&](Index i) { return Range{0, length}.contains(i) ? items[i] : Value(); };
  return {names,
          {index + 1, index, length - index, length - index - 1, index == 0, index == length - 1, length,
           item(index - 1), item(index + 1)}};
}

class Evaluator {
 public:
  explicit Evaluator(Variables variables) : globals_{nullptr, std::move(variables)} {
    for (const char* name :
         {"index", "index0", "revindex", "revindex0", "first", "last", "length", "previtem", "nextitem"}) {
      loop_names_.emplace_back(to_text(name));
    }
  }

  Text run(const Node& root) try {
    execute(root, globals_);
    return std::move(output_);
  } catch (const Error& error) {
    fail_at_line(line_, error);
  }

 private:
  using Kind = Node::Kind;
  enum class ControlFlow : std::uint8_t { normal, continue_loop, break_loop };

  DepthGuard enter_node(const Node& node) {
    line_ = node.line;
    Budget::charge(Budget::kStepCost);
    return {depth_, 400};
  }

  ControlFlow execute(const Node& node, Scope& scope) {
    const DepthGuard guard = enter_node(node);
    const std::vector<Node>& children = node.children;
    switch (node.kind) {
      case Kind::block:
        for (const Node& statement : children) {
          if (const ControlFlow flow = execute(statement, scope); flow != ControlFlow::normal) return flow;
        }
        break;
      case Kind::branch:
        for (std::size_t i = 0; i < children.size(); i += 2) {
          if (evaluate(children[i], scope).is_true()) return execute(children[i + 1], scope);
        }
        break;
      case Kind::loop: return execute_loop(node, scope);
      case Kind::jump: return node.name == "break" ? ControlFlow::break_loop : ControlFlow::continue_loop;
      case Kind::assignment: assign(children[0], evaluate(children[1], scope), scope); break;
      case Kind::macro: scope.variables[node.name] = Function{node.name, &node}; break;
      default: append(output_, print(evaluate(children[0], scope)));
    }
    return ControlFlow::normal;
  }

  ControlFlow execute_loop(const Node& node, const Scope& scope) {
    const Node& target = node.children[0];
    Values items = evaluate(node.children[1], scope).get_items();
    std::erase_if(items, [&](const Value& item) {
      Scope iteration_scope{&scope};
      assign(target, item, iteration_scope);
      return !evaluate(node.children[2], iteration_scope).is_true();
    });
    bool has_completed_iteration = false;  // Jinja2 runs `else` unless an iteration reached the end of the body.
    for (Index i = 0; i < std::ssize(items); ++i) {
      Scope iteration_scope{&scope, {{"loop", make_loop_variable(loop_names_, items, i)}}};
      assign(target, items[i], iteration_scope);
      const ControlFlow flow = execute(node.children[3], iteration_scope);
      if (flow == ControlFlow::break_loop) break;
      has_completed_iteration |= flow == ControlFlow::normal;
    }
    Scope else_scope{&scope};
    return has_completed_iteration ? ControlFlow::normal : execute(node.children[4], else_scope);
  }

  void assign(const Node& target, const Value& value, Scope& scope) {
    const DepthGuard guard = enter_node(target);
    if (target.kind == Kind::variable) {
      scope.variables[target.name] = value;
    } else if (target.kind == Kind::attribute) {
      const Value object = evaluate(target.children[0], scope);
      if (!object.is<Namespace>()) object.throw_type_error("a namespace");
      (**object.as<Namespace>())[target.name] = value;
    } else {
      const Values items = value.get_items();
      require(items.size() == target.children.size(), "cannot unpack {} value(s) into {} names", items.size(),
              target.children.size());
      for (std::size_t i = 0; i < items.size(); ++i) assign(target.children[i], items[i], scope);
    }
  }

  Value evaluate(const Node& node, const Scope& scope) {
    const DepthGuard guard = enter_node(node);
    const auto child = [&](std::size_t i) { return evaluate(node.children[i], scope); };
    switch (node.kind) {
      case Kind::literal: return node.value;
      case Kind::variable: return scope.find(node.name);
      case Kind::attribute: return get_attribute(child(0), node.value).or_else(Undefined{node.name});
      case Kind::negation: return !child(0).is_true();
      case Kind::conditional: return child(child(1).is_true() ? 0 : 2);
      case Kind::logic: {
        const Value left = child(0);
        return left.is_true() == (node.name == "or") ? left : child(1);
      }
      case Kind::comparison: return evaluate_comparison(node, scope);
      case Kind::capture: return capture_output(node.children[0], scope);
      default: return evaluate_eagerly(node, scope);
    }
  }

  /// Evaluates the node kinds that need the values of all their children.
  Value evaluate_eagerly(const Node& node, const Scope& scope) {
    Call call{node.name};
    Values& values = call.positional;
    for (const Node& child : node.children) {
      if (child.kind == Kind::named) {
        call.named.emplace_back(child.name, evaluate(child.children[0], scope));
      } else {
        values.push_back(evaluate(child, scope));
      }
    }
    switch (node.kind) {
      case Kind::list: return values;
      case Kind::tuple: return {values, Shape::tuple};
      case Kind::dict: return make_dict(values[0].get_items(), values[1].get_items());
      case Kind::subscript: return get_subscript(values[0], values[1]);
      case Kind::slice: return get_slice(values[0], values[1], values[2], values[3]);
      case Kind::arithmetic: return calculate(node.name, values[0], values[1]);
      case Kind::unary:
        if (!values[0].is_number()) values[0].throw_type_error("a number");
        return calculate("*", values[0], Index{node.name == "-" ? -1 : 1});
      case Kind::function: return invoke(scope.find(node.name), call);
      default: break;
    }
    const Value object = values.front();
    values.erase(values.begin());
    if (node.kind == Kind::test) return apply_test(object, call);
    return node.kind == Kind::filter ? apply_filter(object, call) : apply_method(object, call);
  }

  bool evaluate_comparison(const Node& node, const Scope& scope) {
    Value left = evaluate(node.children[0], scope);
    return std::ranges::all_of(std::span(node.children).subspan(1), [&](const Node& link) {
      const Value right = evaluate(link.children[0], scope);
      return compare(link.name, std::exchange(left, right), right);
    });
  }

  Text capture_output(const Node& block, const Scope& scope) {
    Text outer = std::exchange(output_, {});
    Scope inner{&scope};
    execute(block, inner);
    return std::exchange(output_, std::move(outer));
  }

  Value invoke(const Value& callee, Call& call) {
    if (const auto* function = callee.as<Function>()) {
      if (function->definition != nullptr) return invoke_macro(*function->definition, call);
      call.name = function->name;
    } else if (!callee.is<Undefined>()) {
      callee.throw_type_error("a function");
    }
    const Value result = apply_function(call);
    return call.name == "namespace" ? make_namespace(result.get_dict()) : result;
  }

  Value make_namespace(const Collection& members) {
    Variables& variables = namespaces_.emplace_back();
    for (std::size_t i = 0; i < members.items.size(); ++i) {
      variables[to_string(members.items[i].get_text())] = members.values[i];
    }
    return &variables;
  }

  Value invoke_macro(const Node& macro, const Call& call) {
    const auto parameters = std::span(macro.children).first(macro.children.size() - 1);
    std::vector<std::string_view> names;
    for (const Node& parameter : parameters) names.emplace_back(parameter.name);
    Values values(names.size());
    call.bind(names, values);
    Scope scope{&globals_};
    for (std::size_t i = 0; i < names.size(); ++i) {
      Budget::charge(Budget::kStepCost);
      const bool is_given = i < call.positional.size() || !values[i].is<Undefined>();
      scope.variables[parameters[i].name] = is_given ? values[i] : evaluate(parameters[i].children[0], scope);
    }
    return evaluate(macro.children.back(), scope);
  }

  Scope globals_;
  std::deque<Variables> namespaces_;
  Values loop_names_;
  Text output_;
  int line_ = 1;
  int depth_ = 0;
};

}  // namespace

Text render(const Node& root, Variables variables) { return Evaluator(std::move(variables)).run(root); }

}  // namespace rankwise::jinja
