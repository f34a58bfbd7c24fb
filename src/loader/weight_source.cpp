#include "loader/weight_source.hpp"

#include <fmt/ranges.h>

#include <algorithm>
#include <numeric>
#include <random>

#include "core/error.hpp"
#include "kernels/ops/sampling_math.hpp"
#include "loader/quantization/online_tensor.hpp"
#include "loader/quantization/random_tensor.hpp"

namespace rankwise {
namespace {

constexpr Index kPoolSize = 1 << 20;

template <class Element>
void transpose(const Matrix& source, const Matrix& target) {
  for (Index row = 0; row < target.row_count; ++row) {
    for (Index column = 0; column < target.column_count; ++column) {
      target.get_row<Element>(row)[column] = source.get_row<Element>(column)[row];
    }
  }
}

}  // namespace

std::shared_ptr<const QuantizedTensor> WeightSource::find_quantized_tensor(const TensorRequest& request) const {
  if (!quantization_) return nullptr;
  if (quantization_->online_encoding) return make_online_tensor(*this, *quantization_, request);
  return request.transposed ? nullptr : find_prequantized_tensor(*quantization_, request);
}

std::shared_ptr<const QuantizedTensor> WeightSource::find_prequantized_tensor(const QuantizationConfig& config,
                                                                              const TensorRequest& request) const {
  const QuantizationScheme* scheme = config.find_scheme(request.tensor, request.use == WeightUse::linear);
  // transformers gives every LM head this name, whatever a family's checkpoints call it.
  if (scheme == nullptr && request.use == WeightUse::lm_head) scheme = config.find_scheme("lm_head.weight", false);
  return scheme == nullptr ? nullptr : make_random_tensor(request.tensor, *scheme, request.shape.back());
}

void read_transposed(const std::function<void(const Matrix&)>& read, const Matrix& target) {
  std::vector<std::byte> memory(target.get_byte_count());
  const Matrix stored{memory.data(), target.type, target.column_count, target.row_count, target.row_count};
  read(stored);
  if (target.type == DType::f32) {
    transpose<std::uint32_t>(stored, target);
  } else {
    transpose<std::uint16_t>(stored, target);
  }
}

void require_shape(const std::string& tensor, const Shape& stored, const Shape& expected) {
  require(stored == expected, "tensor {} has shape {}, but the model's configuration requires shape {}", tensor, stored,
          expected);
}

void MemoryWeights::add(const std::string& tensor, Shape shape, std::vector<float> values) {
  require(std::reduce(shape.begin(), shape.end(), Index{1}, std::multiplies{}) == std::ssize(values),
          "tensor {} has shape {}, but {} values", tensor, shape, values.size());
  tensors_[tensor] = {std::move(shape), std::move(values)};
}

void MemoryWeights::require_tensor(const std::string& tensor, const Shape& shape) const {
  require(tensors_.contains(tensor), "tensor {} was not supplied", tensor);
  require_shape(tensor, tensors_.at(tensor).first, shape);
}

void MemoryWeights::read(const std::string& tensor, const Slice2D& slice, const Matrix& target) const {
  const auto& [shape, values] = tensors_.at(tensor);
  const Index width = std::ssize(values) / shape.front();
  for (Index row = 0; row < target.row_count; ++row) {
    const float* first = &values[(slice.rows.begin + row) * width + slice.columns.begin];
    convert_elements(first, DType::f32, target.get_row(row), target.type, target.column_count);
  }
}

RandomWeights::RandomWeights(DType type, std::optional<QuantizationConfig> quantization)
    : WeightSource(std::move(quantization)), type_(type), pool_(kPoolSize * get_element_size(type)) {
  std::vector<float> values(kPoolSize);
  std::mt19937 engine(kPoolSize);
  std::normal_distribution<float> normal(0, 0.02F);
  std::ranges::generate(values, [&] { return normal(engine); });
  convert_elements(values.data(), DType::f32, pool_.data(), type, kPoolSize);
}

void RandomWeights::read(const std::string& tensor, const Slice2D& slice, const Matrix& target) const {
  const std::uint64_t key = std::hash<std::string>{}(tensor);
  // Small norm weights would make activations underflow.
  const bool is_constant = target.column_count == 1 && !tensor.ends_with("bias");
  const std::vector<float> constants(is_constant ? target.column_count : 0, 1);
  for (Index row = 0; row < target.row_count; ++row) {
    if (is_constant) {
      convert_elements(constants.data(), DType::f32, target.get_row(row), target.type, target.column_count);
      continue;
    }
    const auto row_start = static_cast<Index>(generate_random_bits(key, slice.rows.begin + row) % kPoolSize);
    Index start = (row_start + slice.columns.begin) % kPoolSize;
    for (Index filled_count = 0; filled_count < target.column_count; start = 0) {
      const Index count = std::min(target.column_count - filled_count, kPoolSize - start);
      convert_elements(&pool_[start * get_element_size(type_)], type_,
                       target.get_row(row) + filled_count * get_element_size(target.type), target.type, count);
      filled_count += count;
    }
  }
}

}  // namespace rankwise
