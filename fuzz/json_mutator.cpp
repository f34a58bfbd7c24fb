// Mutating bytes almost always breaks JSON's syntax, so most mutations change one value of the parsed input instead.

#include <algorithm>
#include <random>
#include <vector>

#include "core/error.hpp"
#include "core/json.hpp"

// NOLINTNEXTLINE(readability-identifier-naming)
extern "C" std::size_t LLVMFuzzerMutate(char* data, std::size_t size, std::size_t max_size);

namespace rankwise {
namespace {

constexpr std::string_view kBoundaryValues = R"([null, true, false, "", [], {}, 0, 1, -1, 2, 3, 8, 17, 64, 0.5, 1000,
  65536, 2147483647, 4294967296, 9223372036854775807, -9223372036854775808, 1e-320, 1e39, 1e308, -1e308])";

void list_values(Json& value, std::vector<Json*>& values) {
  values.push_back(&value);
  if (!value.is_structured()) return;
  for (Json& element : value) list_values(element, values);
}

std::string mutate_string(std::string text) {
  const std::size_t size = text.size();
  text.resize(2 * size + 16);
  text.resize(LLVMFuzzerMutate(text.data(), size, text.size()));
  return text;
}

void mutate_value(Json& root, std::minstd_rand& random) {
  static const Json boundary_values = parse_json(kBoundaryValues);
  std::vector<Json*> values;
  list_values(root, values);
  Json& target = *values[random() % values.size()];
  const Json source = *values[random() % values.size()];
  const auto select_element = [&](auto& value) { return std::next(value.begin(), random() % value.size()); };
  if (random() % 4 == 0 || target.is_number()) {
    target = random() % 3 == 0 ? source : *select_element(boundary_values);
  } else if (target.is_string()) {
    target = mutate_string(target);
  } else if (target.is_structured() && !target.empty() && random() % 3 == 0) {
    target.erase(select_element(target));
  } else if (target.is_array()) {
    target.push_back(source);
  } else if (target.is_object() && source.is_object() && !source.empty()) {
    const auto member = select_element(source);
    target[random() % 3 == 0 ? mutate_string(member.key()) : member.key()] = member.value();
  }
}

}  // namespace
}  // namespace rankwise

// NOLINTNEXTLINE(readability-identifier-naming)
extern "C" std::size_t LLVMFuzzerCustomMutator(char* data, std::size_t size, std::size_t max_size, unsigned seed) try {
  std::minstd_rand random(seed);
  if (random() % 8 == 0) return LLVMFuzzerMutate(data, size, max_size);
  rankwise::Json json = rankwise::parse_json({data, size});
  rankwise::mutate_value(json, random);
  const std::string text = rankwise::serialize_json(json);
  return text.size() <= max_size ? text.copy(data, max_size) : size;
} catch (const rankwise::Error&) {
  return LLVMFuzzerMutate(data, size, max_size);
}
