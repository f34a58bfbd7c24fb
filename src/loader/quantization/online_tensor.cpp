#include "loader/quantization/online_tensor.hpp"

#include <algorithm>
#include <numeric>
#include <utility>

#include "core/error.hpp"
#include "loader/quantization/quantizer.hpp"

namespace rankwise {
namespace {

class OnlineTensor final : public QuantizedTensor {
 public:
  OnlineTensor(const WeightSource& source, TensorRequest request, const QuantizationScheme& scheme)
      : QuantizedTensor(scheme, request.shape.back()), source_(source), request_(std::move(request)) {}

  /// Reads complete groups, even where `slice` has only a part of one.
  GroupScales read(const Slice2D& slice, Range groups, ByteRows codes) const override {
    constexpr Index kBatchValueCount = 1 << 16;  // They stay in the L2 cache.
    constexpr Index kTransposedBatchRowCount = 128;
    const Range columns = get_columns(groups);
    const Index width = columns.size();
    const Index batch_size = request_.transposed ? kTransposedBatchRowCount : ceil_div(kBatchValueCount, width);
    std::vector<float> values(std::min(batch_size, slice.rows.size()) * width);
    std::vector<std::byte> batch_codes(values.size());
    GroupScales result{.scales = std::vector<float>(slice.rows.size() * groups.size())};
    for (Index first = 0; first < slice.rows.size(); first += batch_size) {
      const Index row_count = std::min(batch_size, slice.rows.size() - first);
      read_values({Range{first, first + row_count}.shift_by(slice.rows.begin), columns},
                  {values.data(), DType::f32, row_count, width, width});
      require(quantize_groups(get_scheme().encoding, std::span(values).first(row_count * width), get_group_size(),
                              batch_codes.data(), &result.scales[first * groups.size()]),
              "tensor {} contains a NaN or an infinity, so it cannot be quantized; download the model again",
              request_.tensor);
      copy_rows({&batch_codes[slice.columns.begin - columns.begin], width}, {{0, row_count}, {0, slice.columns.size()}},
                {codes.data + first * codes.stride, codes.stride});
    }
    return result;
  }

 private:
  void read_values(const Slice2D& slice, const Matrix& target) const {
    if (!request_.transposed) return source_.read(request_.tensor, slice, target);
    const Index output_size = request_.shape.end()[-2];
    const Index matrix = slice.rows.begin / output_size;
    const Slice2D stored{slice.columns.shift_by(matrix * get_column_count()),
                         slice.rows.shift_by(-matrix * output_size)};
    read_transposed([&](const Matrix& buffer) { source_.read(request_.tensor, stored, buffer); }, target);
  }

  const WeightSource& source_;
  TensorRequest request_;
};

QuantizationScheme select_online_scheme(WeightEncoding encoding, const TensorRequest& request) {
  const QuantizationScheme int8_scheme{WeightEncoding::int8, {1, kFullExtent}};
  if (request.use != WeightUse::linear || encoding == WeightEncoding::int8) return int8_scheme;
  if (encoding == WeightEncoding::fp8_e4m3) {
    return {.encoding = encoding, .block = {1, kFullExtent}, .allows_quantized_input = true};
  }
  // compressed-tensors, which `convert` writes, requires the group size to divide the input size.
  const Index group_size = std::gcd(request.shape.back(), kMaxInt4GroupSize);
  return group_size < kMinInt4GroupSize ? int8_scheme : QuantizationScheme{encoding, {1, group_size}, ScaleType::bf16};
}

}  // namespace

std::string_view get_encoding_name(WeightEncoding encoding) {
  switch (encoding) {
    case WeightEncoding::dense: return "none";
    case WeightEncoding::fp8_e4m3: return "fp8";
    case WeightEncoding::int8: return "int8";
    case WeightEncoding::int4: return "int4";
    case WeightEncoding::fp4_e2m1: return "fp4";
  }
  std::unreachable();
}

QuantizationConfig make_online_config(WeightEncoding encoding) {
  QuantizationConfig config{.online_encoding = encoding};
  config.ignored.add_routers();
  return config;
}

std::shared_ptr<const QuantizedTensor> make_online_tensor(const WeightSource& source, const QuantizationConfig& config,
                                                          const TensorRequest& request) {
  if (request.use == WeightUse::embedding || config.ignored.matches(request.tensor)) return nullptr;
  return std::make_shared<OnlineTensor>(source, request, select_online_scheme(config.online_encoding.value(), request));
}

}  // namespace rankwise
