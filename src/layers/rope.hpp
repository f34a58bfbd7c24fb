#pragma once

#include <optional>
#include <span>
#include <vector>

#include "core/range.hpp"

namespace rankwise {

/// A layer's rotary position embedding. Its frequencies may depend on the length of the sequence.
struct Rope {
  std::vector<double> frequencies;  ///< One per rotated pair; empty for a layer without RoPE.
  double scale = 1;                 ///< Multiplies both the cosine and the sine.

  /// Longer sequences use `long_frequencies` (longrope), or are scaled by `dynamic_factor` (dynamic NTK).
  std::optional<Index> original_length;
  std::vector<double> long_frequencies;
  double dynamic_factor = 1;

  bool operator==(const Rope&) const = default;

  int get_rotary_size() const { return 2 * static_cast<int>(frequencies.size()); }
  bool is_dynamic() const { return original_length && long_frequencies.empty(); }
};

/// The distinct RoPEs of a model's layers. A sequence's table is their frequencies for its length, concatenated.
class RopeTables {
 public:
  RopeTables() = default;
  /// `ropes` may have duplicates. At most one distinct RoPE may depend on the sequence length.
  explicit RopeTables(std::span<const Rope> ropes);

  std::span<const Rope> get_ropes() const { return ropes_; }
  /// Returns the index of the first frequency of `rope` in a table.
  Index get_offset(const Rope& rope) const;
  Index get_table_size() const;

  /// Sequences with equal table ids have equal tables.
  Index get_table_id(Index sequence_length) const;
  std::vector<float> make_table(Index table_id) const;
  /// Returns true if cached keys must be recomputed when the table id changes. As in transformers, longrope recomputes
  /// them and dynamic scaling does not.
  bool requires_recompute() const { return requires_recompute_; }

 private:
  std::vector<Rope> ropes_;
  std::optional<Index> original_length_;  ///< Set if a RoPE depends on the sequence length.
  bool requires_recompute_ = false;
};

}  // namespace rankwise
