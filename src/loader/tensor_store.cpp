#include "loader/tensor_store.hpp"

#include <algorithm>
#include <cstring>
#include <deque>
#include <set>
#include <vector>

#include "core/error.hpp"
#include "loader/shards/sharded_store.hpp"
#include "loader/weight_files.hpp"

namespace rankwise {
namespace {

namespace fs = std::filesystem;

/// Returns true for a broken symbolic link too, so that opening it reports the cause.
bool has_directory_entry(const fs::path& file) { return fs::exists(fs::symlink_status(file)); }

std::set<std::string> list_weight_files(const fs::path& directory) {
  const auto has_file = [&](const fs::path& name) { return has_directory_entry(directory / name); };
  if (has_file(kWeightIndex)) return resolve_weight_index(directory, directory / kWeightIndex, has_file);
  if (has_file(kWeightFile)) return {kWeightFile};
  reject_adapter(directory, has_file);
  require(!has_file_with_suffix(directory, ".safetensors"),
          "{} has safetensors files, but neither {} nor an index; copy the model's {} or {} into it",
          directory.string(), kWeightFile, kWeightIndex, kManifestFile);
  throw_missing_weights(directory, has_file);
}

/// Unsharded tensors, in one safetensors file or in several with an index.
class SafetensorsStore final : public TensorStore {
 public:
  explicit SafetensorsStore(const fs::path& directory) {
    for (const std::string& name : list_weight_files(directory)) {
      const SafetensorsFile& file = files_.emplace_back(directory / name);
      for (const auto& [tensor, info] : file.tensors) {
        require(tensors_.emplace(tensor, info).second, "{} contains tensor {} twice", directory.string(), tensor);
        tensor_files_.emplace(tensor, &file);
      }
    }
  }

  const TensorInfos& get_tensors() const override { return tensors_; }

  void read(const std::string& tensor, const Region& region, ByteRows target) const override {
    const SafetensorsFile& weight_file = *tensor_files_.at(tensor);
    const Index width = tensors_.at(tensor).get_full_region().bytes.size();
    const Index start = weight_file.offsets.at(tensor) + region.rows.begin * width + region.bytes.begin;
    // Full rows are one contiguous byte range; a column slice needs one read for each row.
    if (region.bytes.size() == width && target.stride == width) {
      return weight_file.file.read(start, std::span(target.data, region.size()));
    }
    for (Index row = 0; row < region.rows.size(); ++row) {
      weight_file.file.read(start + row * width, std::span(target.data + row * target.stride, region.bytes.size()));
    }
  }

  Index get_bytes_read() const override {
    Index bytes = 0;
    for (const SafetensorsFile& weight_file : files_) bytes += weight_file.file.get_bytes_read();
    return bytes;
  }

  /// Hashes the headers and the first, middle and last bytes of every tensor. Hashing all bytes would make each rank
  /// read the entire checkpoint.
  Checksum compute_fingerprint() const override {
    constexpr Index kSampleBytes = 512;
    Checksum checksum = 0;
    for (const SafetensorsFile& weight_file : files_) {
      checksum = combine_checksums(checksum, weight_file.header_checksum);
    }
    for (const auto& [name, tensor] : tensors_) {
      std::vector<std::byte> sample(std::min(tensor.byte_count, kSampleBytes));
      const SafetensorsFile& weight_file = *tensor_files_.at(name);
      const Index last_offset = tensor.byte_count - std::ssize(sample);
      for (const Index offset : std::set<Index>{0, last_offset / 2, last_offset}) {
        weight_file.file.read(weight_file.offsets.at(name) + offset, sample);
        checksum = combine_checksums(checksum, compute_checksum(sample));
      }
    }
    return checksum;
  }

 private:
  std::deque<SafetensorsFile> files_;
  TensorInfos tensors_;
  std::map<std::string, const SafetensorsFile*> tensor_files_;
};

}  // namespace

void copy_rows(ByteRows source, const Region& region, ByteRows target) {
  for (Index row = 0; row < region.rows.size(); ++row) {
    std::memcpy(target.data + row * target.stride, source.data + row * source.stride, region.bytes.size());
  }
}

std::unique_ptr<TensorStore> open_tensor_store(const fs::path& directory) {
  if (has_directory_entry(directory / kManifestFile)) return open_sharded_store(directory);
  return std::make_unique<SafetensorsStore>(directory);
}

void for_each_chunk(const Region& region, const std::function<void(const Region&, std::span<std::byte>)>& visit) {
  constexpr Index kMaxChunkBytes = 4 << 20;
  if (region.size() == 0) return;
  const Index width = std::min(region.bytes.size(), kMaxChunkBytes);
  const Index height = std::min(region.rows.size(), kMaxChunkBytes / width);
  const auto memory = std::make_unique_for_overwrite<std::byte[]>(height * width);
  for (Index row = region.rows.begin; row < region.rows.end; row += height) {
    for (Index byte = region.bytes.begin; byte < region.bytes.end; byte += width) {
      const Region chunk{region.rows.intersect({row, row + height}), region.bytes.intersect({byte, byte + width})};
      visit(chunk, std::span(memory.get(), chunk.size()));
    }
  }
}

}  // namespace rankwise
