#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "loader/quantization/quantized_tensor.hpp"
#include "parallel/weight_plan.hpp"

namespace rankwise {

class WeightSource;

/// Reads one rank's shard of a weight whose segments are all quantized. Thread-safe.
class QuantizedWeightReader {
 public:
  /// Returns nothing if the weight must be dense: its use does not accept its scheme, or its tensors cannot share one
  /// `WeightFormat`. That does not depend on `shard`. `source` must outlive the result.
  static std::optional<QuantizedWeightReader> try_create(const WeightSource& source, const WeightSpec& spec,
                                                         Shard shard);

  /// Returns the shard's format. A contiguous group starts at each copy of its plan, and at each block boundary.
  WeightFormat make_format() const;
  /// Reads `rows` of the shard, and writes them to the rows `targets` of `weight`, which has `make_format()`. `codes`
  /// is scratch memory of one byte for each element.
  void load_rows(Range rows, std::span<std::byte> codes, Weight& weight, std::span<const std::int32_t> targets) const;

 private:
  struct Tensor {
    std::shared_ptr<const QuantizedTensor> values;
    Index first_group = 0;  ///< With activation order, the index in the shard of this tensor's group 0.
  };

  std::vector<std::int32_t> make_column_groups() const;

  WeightPlan plan_;  ///< As [outputs, inputs].
  std::map<std::string, Tensor> tensors_;
  bool has_activation_order_ = false;
};

}  // namespace rankwise
