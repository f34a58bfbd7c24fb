#pragma once

#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "core/matrix.hpp"
#include "loader/quantization/quantization_config.hpp"
#include "loader/quantization/quantized_tensor.hpp"
#include "loader/tensor_store.hpp"
#include "parallel/weight_plan.hpp"

namespace rankwise {

/// A matrix, or a stack of matrices, that may be quantized.
struct TensorRequest {
  std::string tensor;
  Shape shape;  ///< As [outputs, inputs], even if it is stored `transposed`.
  WeightUse use = WeightUse::linear;
  bool transposed = false;
};

/// Named tensors that are read in 2D slices. Reads are thread-safe.
class WeightSource {
 public:
  explicit WeightSource(std::optional<QuantizationConfig> quantization = {}) : quantization_(std::move(quantization)) {}
  WeightSource(const WeightSource&) = delete;
  WeightSource& operator=(const WeightSource&) = delete;
  virtual ~WeightSource() = default;

  /// If false, weights are allocated but never filled.
  virtual bool has_values() const { return true; }
  /// Throws unless `tensor` exists and has `shape`.
  virtual void require_tensor(const std::string& tensor, const Shape& shape) const = 0;
  /// Reads `slice` into `target`, a host matrix of the same shape, and converts it to `target.type`.
  virtual void read(const std::string& tensor, const Slice2D& slice, const Matrix& target) const = 0;
  /// Like `read`, and dequantizes a tensor that is stored quantized.
  virtual void read_segment(const TensorSegment& segment, const Slice2D& slice, const Matrix& target) const {
    read(segment.tensor, slice, target);
  }
  /// Returns null if the tensor is neither stored quantized nor quantized while it loads.
  std::shared_ptr<const QuantizedTensor> find_quantized_tensor(const TensorRequest& request) const;

 protected:
  /// By default, the rules of `config` decide, and the codes are random.
  virtual std::shared_ptr<const QuantizedTensor> find_prequantized_tensor(const QuantizationConfig& config,
                                                                          const TensorRequest& request) const;
  const std::optional<QuantizationConfig>& get_quantization() const { return quantization_; }

 private:
  std::optional<QuantizationConfig> quantization_;
};

/// Calls `read` with a buffer of the transposed shape of the host matrix `target`, and transposes that into `target`.
void read_transposed(const std::function<void(const Matrix&)>& read, const Matrix& target);

/// Throws unless `stored` equals `expected`.
void require_shape(const std::string& tensor, const Shape& stored, const Shape& expected);

/// Row-major f32 tensors that the caller supplies.
class MemoryWeights final : public WeightSource {
 public:
  void add(const std::string& tensor, Shape shape, std::vector<float> values);

  void require_tensor(const std::string& tensor, const Shape& shape) const override;
  void read(const std::string& tensor, const Slice2D& slice, const Matrix& target) const override;

 private:
  std::map<std::string, std::pair<Shape, std::vector<float>>> tensors_;
};

/// Generates any requested tensor from small random values, for benchmarks. Values do not depend on the partition.
class RandomWeights final : public WeightSource {
 public:
  explicit RandomWeights(DType type, std::optional<QuantizationConfig> quantization = {});

  void require_tensor(const std::string& /*tensor*/, const Shape& /*shape*/) const override {}
  void read(const std::string& tensor, const Slice2D& slice, const Matrix& target) const override;

 private:
  DType type_;
  std::vector<std::byte> pool_;  ///< Each row is a range of this pool, at a pseudo-random offset.
};

}  // namespace rankwise
