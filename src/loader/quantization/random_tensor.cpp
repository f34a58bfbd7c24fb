#include "loader/quantization/random_tensor.hpp"

#include <functional>

#include "kernels/ops/sampling_math.hpp"

namespace rankwise {
namespace {

class RandomTensor final : public QuantizedTensor {
 public:
  RandomTensor(const std::string& name, const QuantizationScheme& scheme, Index column_count)
      : QuantizedTensor(scheme, column_count), key_(std::hash<std::string>{}(name)) {}

  std::vector<std::int32_t> read_column_groups() const override {
    if (!get_scheme().has_activation_order) return {};
    std::vector<std::int32_t> groups(get_column_count());
    for (Index column = 0; column < get_column_count(); ++column) {
      groups[column] = static_cast<std::int32_t>(column % get_all_groups().size());
    }
    return groups;
  }

  GroupScales read(const Slice2D& slice, Range groups, ByteRows codes) const override {
    constexpr Index kCodesPerWord = sizeof(std::uint64_t);
    const bool is_byte = get_code_bits(get_scheme().encoding) == 8;
    const auto mask = static_cast<std::byte>(is_byte ? 0xF7 : 0x0F);  // Without that exponent bit, no code is a NaN.
    for (Index row = 0; row < slice.rows.size(); ++row) {
      const std::uint64_t row_key = generate_random_bits(key_, slice.rows.begin + row);
      std::uint64_t word = 0;
      for (Index i = 0; i < slice.columns.size(); ++i) {
        const Index column = slice.columns.begin + i;
        if (i == 0 || column % kCodesPerWord == 0) word = generate_random_bits(row_key, column / kCodesPerWord);
        codes.data[row * codes.stride + i] = static_cast<std::byte>(word >> column % kCodesPerWord * 8) & mask;
      }
    }
    // The scales give the codes about the deviation of `RandomWeights`. Every `ScaleType` represents 2^-8.
    const Index count = slice.rows.size() * groups.size();
    return {std::vector(count, is_byte ? 3e-4F : 0x1p-8F),
            std::vector<std::uint8_t>(get_scheme().has_zero_points ? count : 0, kSymmetricZeroPoint)};
  }

 private:
  std::uint64_t key_;
};

}  // namespace

std::shared_ptr<const QuantizedTensor> make_random_tensor(const std::string& name, const QuantizationScheme& scheme,
                                                          Index column_count) {
  return std::make_shared<RandomTensor>(name, scheme, column_count);
}

}  // namespace rankwise
