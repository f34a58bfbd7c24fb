#pragma once

#include <filesystem>
#include <map>
#include <memory>
#include <set>
#include <span>
#include <string>
#include <vector>

#include "loader/quantization/stored_tensor.hpp"
#include "loader/tensor_store.hpp"
#include "loader/weight_source.hpp"

namespace rankwise {

/// The ways in which a family's stored tensor names may differ from its declared ones.
struct NamingRules {
  std::string optional_prefix;               ///< One component, such as "transformer.", which checkpoints may omit.
  std::vector<std::string> unused_suffixes;  ///< Suffixes of stored tensors that the model ignores.
  /// Maps a tied tensor's alias to its declared name. A checkpoint may store either, or both with equal values.
  std::map<std::string, std::string> aliases;
  /// Maps a declared name to the tensor that is read instead if the checkpoint does not store it.
  std::map<std::string, std::string> fallbacks;
  std::vector<std::string> unused_prefixes;  ///< Of ignored tensors, after "model." and `optional_prefix` are removed.
};

/// The weights of a Hugging Face or sharded model directory, addressed by the names that a family declares.
class Checkpoint final : public WeightSource {
 public:
  /// Without `quantization`, a quantized checkpoint is rejected.
  Checkpoint(std::filesystem::path directory, NamingRules rules, std::optional<QuantizationConfig> quantization = {});

  /// Throws if a declared tensor is missing or has the wrong shape or dtype, or if a stored tensor is undeclared. If a
  /// tied tensor is stored twice, each rank compares its own partition of the rows.
  void validate_tensors(std::span<const WeightSpec> weights, Shard shard = {}) const;
  /// Call it before loading. Selects the rank's own file if the directory is sharded for `shard`'s partition.
  void select_shard(Shard shard) { store_->prepare_for_shard(shard); }

  bool has_tensor(const std::string& tensor) const { return stored_names_.contains(strip_prefixes(tensor)); }
  /// These throw if `tensor` is missing.
  const TensorInfo& get_tensor_info(const std::string& tensor) const {
    return store_->get_tensors().at(get_stored_name(tensor));
  }
  DType get_dtype(const std::string& tensor) const;
  const std::string& get_stored_name(const std::string& tensor) const;
  const TensorStore& get_store() const { return *store_; }
  /// Returns the number of bytes read from its files so far, including headers.
  Index get_bytes_read() const { return store_->get_bytes_read(); }
  /// Returns a hash that identifies the checkpoint, even if hosts store different files of one sharded directory.
  std::string compute_fingerprint() const { return to_hex(store_->compute_fingerprint()); }

  void require_tensor(const std::string& tensor, const Shape& shape) const override;
  void read(const std::string& tensor, const Slice2D& slice, const Matrix& target) const override;
  void read_segment(const TensorSegment& segment, const Slice2D& slice, const Matrix& target) const override;
  /// Returns the part of each stored tensor that `slice` of the tensor of `segment` is read from.
  std::vector<StoredSlice> list_stored_slices(const TensorSegment& segment, const Slice2D& slice) const;
  /// Returns nothing if the tensor of `segment` is stored quantized.
  std::optional<DType> find_dense_dtype(const TensorSegment& segment) const;

 private:
  std::shared_ptr<const QuantizedTensor> find_prequantized_tensor(const QuantizationConfig& /*config*/,
                                                                  const TensorRequest& request) const override {
    return find_stored_tensor(request.tensor, request.shape);
  }
  /// The stored tensors decide whether `tensor` is quantized, and the config gives only its scheme.
  std::shared_ptr<const StoredQuantizedTensor> find_stored_tensor(const std::string& tensor, const Shape& shape) const;
  /// Adds the names, without prefixes, of the stored tensors that represent the tensor of `segment`.
  void add_declared_names(const TensorSegment& segment, std::set<std::string>& names) const;
  /// Returns true for the all-zero bias that GPTQ may store for a module that has none.
  bool is_placeholder_bias(const std::string& tensor) const;
  void read_elements(const std::string& tensor, const Slice2D& slice, ByteRows target) const;
  std::string strip_prefixes(std::string_view tensor) const;
  /// Returns true if the two matrices are equal in `shard`'s partition of their rows.
  bool are_local_rows_equal(const std::string& first, const std::string& second, Shard shard) const;

  std::filesystem::path directory_;
  NamingRules rules_;
  std::unique_ptr<TensorStore> store_;
  std::map<std::string, std::string> stored_names_;  ///< Keyed by the name without prefixes.
};

}  // namespace rankwise
