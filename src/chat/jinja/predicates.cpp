// Jinja's built-in tests, as used after `is` and in `select`.

#include "chat/jinja/builtins.hpp"
#include "chat/jinja/operators.hpp"

namespace rankwise::jinja {
namespace {

bool has_remainder(const Value& number, const Value& divisor, Index remainder) {
  return are_equal(calculate("%", number, divisor), remainder);
}

bool is_iterable(const Value& value) { return value.is<Text>() || value.is<Collection>() || value.is<Undefined>(); }

const auto& get_properties() {
  static const std::map<std::string_view, bool (*)(const Value&)> kProperties{
      {"boolean", [](const Value& value) { return value.is<bool>(); }},
      {"callable", [](const Value& value) { return value.is<Function>() || value.is<Undefined>(); }},
      {"defined", [](const Value& value) { return !value.is<Undefined>(); }},
      {"even", [](const Value& value) { return has_remainder(value, Index{2}, 0); }},
      {"false", [](const Value& value) { return value.is<bool>() && !value.is_true(); }},
      {"float", [](const Value& value) { return value.is<double>(); }},
      {"integer", [](const Value& value) { return value.is<Index>(); }},
      {"iterable", is_iterable},
      {"mapping", [](const Value& value) { return value.is(Shape::dict); }},
      {"none", [](const Value& value) { return value.is<None>(); }},
      {"number", [](const Value& value) { return value.is_number(); }},
      {"odd", [](const Value& value) { return has_remainder(value, Index{2}, 1); }},
      {"sequence", [](const Value& value) { return is_iterable(value) && !value.is(Shape::generator); }},
      {"string", [](const Value& value) { return value.is<Text>(); }},
      {"true", [](const Value& value) { return value.is<bool>() && value.is_true(); }},
      {"undefined", [](const Value& value) { return value.is<Undefined>(); }},
  };
  return kProperties;
}

const auto& get_comparisons() {
  static const std::map<std::string_view, std::string_view> kComparisons{
      {"==", "=="}, {"eq", "=="}, {"equalto", "=="}, {"!=", "!="},         {"ne", "!="}, {"in", "in"},
      {"<", "<"},   {"lt", "<"},  {"lessthan", "<"}, {"<=", "<="},         {"le", "<="}, {">", ">"},
      {"gt", ">"},  {">=", ">="}, {"ge", ">="},      {"greaterthan", ">"},
  };
  return kComparisons;
}

}  // namespace

bool apply_test(const Value& object, const Call& call) {
  Budget::charge(Budget::kStepCost);
  if (const auto property = get_properties().find(call.name); property != get_properties().end()) {
    call.bind_parameters();
    return property->second(object);
  }
  const auto comparison = get_comparisons().find(call.name);
  require(comparison != get_comparisons().end() || call.name == "divisibleby" || call.name == "sameas",
          "the test `{:.40}` is not supported", call.name);
  const auto [other] = call.bind_parameters("other");
  if (call.name == "divisibleby") return has_remainder(object, other, 0);
  if (call.name != "sameas") return compare(comparison->second, object, other);
  require(other.is<bool>() || other.is<None>(), "the test `sameas` is supported only for true, false and none");
  return object.is<bool>() == other.is<bool>() && are_equal(object, other);
}

}  // namespace rankwise::jinja
