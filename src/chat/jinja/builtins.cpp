#include "chat/jinja/builtins.hpp"

#include <ctime>

#include "chat/jinja/operators.hpp"
#include "chat/jinja/printing.hpp"

namespace rankwise::jinja {
namespace {

Value make_range(const Call& call) {
  constexpr Index kMaxItemCount = 100'000;  // As in Jinja2's sandbox.
  const auto [first, second, third] = call.bind_parameters("start", "stop", "step");
  const Index stop = second.or_else(first).get_integer();
  const Index step = third.or_else(Index{1}).get_integer();
  require(step != 0, "a range's step cannot be zero");
  Values items;
  for (__int128 i = second.is<Undefined>() ? 0 : first.get_integer(); step > 0 ? i < stop : i > stop; i += step) {
    require(std::ssize(items) < kMaxItemCount, "a range has over {} items", kMaxItemCount);
    items.emplace_back(static_cast<Index>(i));
  }
  return {std::move(items), Shape::view};
}

Value call_dict(const Call& call) {
  require(call.positional.size() <= 1, "`{}` has too many arguments", call.name);
  Collection entries = call.positional.empty() ? Collection{Shape::dict} : call.positional.front().get_dict();
  for (const auto& [name, value] : call.named) {
    entries.items.emplace_back(to_text(name));
    entries.values.push_back(value);
  }
  return make_dict(entries.items, entries.values);
}

Value format_now(const Call& call) {
  const Text format = call.bind_parameters("format")[0].get_text();
  const std::time_t now = std::time(nullptr);
  std::tm local{};
  localtime_r(&now, &local);
  std::array<char, 256> text{};
  Budget::charge(std::ssize(text));
  const std::size_t length = std::strftime(text.data(), text.size(), to_string(format).c_str(), &local);
  require(length > 0 || format.empty(), "`strftime_now` gives over {} bytes", text.size());
  // Quoted characters have the top bit set, so the maximum is quoted if any character is.
  return to_text({text.data(), length}, format.empty() ? Origin::trusted : get_origin(std::ranges::max(format)));
}

Value raise_exception(const Call& call) { fail("{:.1000}", to_string(print(call.bind_parameters("message")[0]))); }

const auto& get_functions() {
  static const std::map<std::string_view, Value (*)(const Call&)> kFunctions{{"dict", call_dict},
                                                                             {"namespace", call_dict},
                                                                             {"raise_exception", raise_exception},
                                                                             {"range", make_range},
                                                                             {"strftime_now", format_now}};
  return kFunctions;
}

}  // namespace

void Call::bind(std::span<const std::string_view> parameters, std::span<Value> values) const {
  require(positional.size() <= parameters.size(), "`{}` supports {} argument(s), not {}", name, parameters.size(),
          positional.size());
  Budget::charge(1 + std::ssize(named), std::ssize(parameters));
  std::ranges::copy(positional, values.begin());
  for (const auto& [parameter, value] : named) {
    const auto found = std::find(parameters.begin() + std::ssize(positional), parameters.end(), parameter);
    require(found != parameters.end(), "the argument `{}` of `{}` is not supported, or is given twice", parameter,
            name);
    values[found - parameters.begin()] = value;
  }
}

bool is_builtin_function(std::string_view name) { return get_functions().contains(name); }

Value apply_function(const Call& call) {
  require(is_builtin_function(call.name), "the function `{}` is not supported", call.name);
  return get_functions().at(call.name)(call);
}

}  // namespace rankwise::jinja
