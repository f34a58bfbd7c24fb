#pragma once

#include <cstddef>
#include <filesystem>
#include <functional>
#include <memory>
#include <span>
#include <string>

#include "loader/safetensors.hpp"

namespace rankwise {

/// A non-owning view of strided rows of bytes.
struct ByteRows {
  std::byte* data = nullptr;
  Index stride = 0;

  /// Returns the view that starts at `part`, given that this view starts at `enclosing`.
  ByteRows locate_region(const Region& part, const Region& enclosing) const {
    return {data + (part.rows.begin - enclosing.rows.begin) * stride + part.bytes.begin - enclosing.bytes.begin,
            stride};
  }
};

/// Copies `region.rows.size()` rows of `region.bytes.size()` bytes.
void copy_rows(ByteRows source, const Region& region, ByteRows target);

/// The raw tensors of a model directory, under their stored names, independent of the file layout. Thread-safe.
class TensorStore {
 public:
  TensorStore() = default;
  TensorStore(const TensorStore&) = delete;
  TensorStore& operator=(const TensorStore&) = delete;
  virtual ~TensorStore() = default;

  virtual const TensorInfos& get_tensors() const = 0;
  virtual void read(const std::string& tensor, const Region& region, ByteRows target) const = 0;

  /// Declares, before the first read, which rank of the tensor-parallel group this process loads.
  virtual void prepare_for_shard(Shard /*shard*/) {}
  /// Returns true if the `shard` command validated the tensor and stored it in a file that ranks need not have.
  virtual bool is_in_unused_file(const std::string& /*tensor*/) const { return false; }

  virtual Index get_bytes_read() const = 0;
  virtual Checksum compute_fingerprint() const = 0;
};

/// Opens a Hugging Face directory, or one that the `shard` command wrote.
std::unique_ptr<TensorStore> open_tensor_store(const std::filesystem::path& directory);

/// Calls `visit` for each chunk of `region` in order, with a scratch buffer of the chunk's size (a few megabytes).
void for_each_chunk(const Region& region, const std::function<void(const Region&, std::span<std::byte>)>& visit);

}  // namespace rankwise
