#include "layers/rope.hpp"

#include <algorithm>
#include <cmath>

#include "core/error.hpp"

namespace rankwise {
namespace {

double compute_frequency(const Rope& rope, std::size_t pair, Index table_id) {
  if (table_id == 0 || !rope.original_length) return rope.frequencies[pair];
  if (!rope.is_dynamic()) return rope.long_frequencies[pair];
  if (pair == 0) return rope.frequencies[pair];
  // Scaling theta divides the lowest frequency by `scaling_factor`, and leaves the highest unchanged.
  const double scaling_factor =
      1 + rope.dynamic_factor * static_cast<double>(table_id) / static_cast<double>(*rope.original_length);
  const double exponent = static_cast<double>(pair) / static_cast<double>(rope.frequencies.size() - 1);
  return rope.frequencies[pair] / std::pow(scaling_factor, exponent);
}

Index count_frequencies(std::span<const Rope> ropes) {
  Index frequency_count = 0;
  for (const Rope& rope : ropes) frequency_count += std::ssize(rope.frequencies);
  return frequency_count;
}

}  // namespace

RopeTables::RopeTables(std::span<const Rope> ropes) {
  for (const Rope& rope : ropes) {
    if (std::ranges::contains(ropes_, rope)) continue;
    ropes_.push_back(rope);
    if (!rope.original_length) continue;
    require(!original_length_, "only one layer type may use dynamic or longrope RoPE scaling, but two do");
    original_length_ = rope.original_length;
    requires_recompute_ = !rope.is_dynamic();
  }
}

Index RopeTables::get_offset(const Rope& rope) const {
  return count_frequencies({ropes_.begin(), std::ranges::find(ropes_, rope)});
}

Index RopeTables::get_table_size() const { return count_frequencies(ropes_); }

Index RopeTables::get_table_id(Index sequence_length) const {
  if (!original_length_ || sequence_length <= *original_length_) return 0;
  return requires_recompute_ ? 1 : sequence_length - *original_length_;
}

std::vector<float> RopeTables::make_table(Index table_id) const {
  std::vector<float> table;
  table.reserve(get_table_size());
  for (const Rope& rope : ropes_) {
    for (std::size_t pair = 0; pair < rope.frequencies.size(); ++pair) {
      table.push_back(static_cast<float>(compute_frequency(rope, pair, table_id)));
    }
  }
  return table;
}

}  // namespace rankwise
