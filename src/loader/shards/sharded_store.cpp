#include "loader/shards/sharded_store.hpp"

#include <mutex>
#include <optional>
#include <utility>

#include "core/error.hpp"
#include "loader/shards/shard_file.hpp"

namespace rankwise {
namespace {

class ShardedStore final : public TensorStore {
 public:
  explicit ShardedStore(std::filesystem::path directory)
      : directory_(std::move(directory)),
        manifest_(read_manifest(directory_ / kManifestFile)),
        manifest_bytes_(static_cast<Index>(std::filesystem::file_size(directory_ / kManifestFile))) {
    for (const auto& [name, tensor] : manifest_.tensors) {
      tensors_.emplace(name, tensor.info);
      tilings_.emplace(name, tensor.compute_tiling());
    }
    for (const auto& [name, stack] : manifest_.stacks) {
      for (Index index = 0; index < stack.shape.front(); ++index) tensors_.erase(get_matrix_name(name, index));
      tensors_.emplace(name, stack);
    }
  }

  const TensorInfos& get_tensors() const override { return tensors_; }

  void read(const std::string& tensor, const Region& region, ByteRows target) const override {
    if (manifest_.stacks.contains(tensor)) return read_stack(tensor, region, target);
    const std::vector<RegionMapping> local_mappings = find_local_mappings(tensor, region);
    for (const RegionMapping& part : local_mappings) {
      get_reader(part.piece->file).read_buffered(tensor, part.in_piece, target.locate_region(part.in_tensor, region));
    }
    if (!local_mappings.empty()) return;
    for (const RegionMapping& part : clip_mappings(tilings_.at(tensor).originals, region)) {
      get_reader(part.piece->file).read(tensor, part.in_piece, target.locate_region(part.in_tensor, region));
    }
  }

  /// At the manifest's tp_size, a rank reads all of its own file. At any other size or split, the ranks load every
  /// original, and divide the verification of the replicas here. In both cases, every byte of every rank file is
  /// verified.
  void prepare_for_shard(Shard shard) override {
    if (shard.size == manifest_.tp_size && shard.split.is_default()) {
      local_file_ = shard.rank;
      get_reader(shard.rank);
      return;
    }
    const Range files = partition_units(shard, manifest_.tp_size);
    for (Index file = files.begin; file < files.end; ++file) get_reader(file);
    for (const auto& [name, tiling] : tilings_) {
      for (const RegionMapping& replica : tiling.replicas) {
        if (files.contains(replica.piece->file)) verify_checksums(name, replica);
      }
    }
  }

  bool is_in_unused_file(const std::string& tensor) const override {
    return !manifest_.stacks.contains(tensor) && manifest_.tensors.at(tensor).pieces.front().file >= manifest_.tp_size;
  }

  Index get_bytes_read() const override {
    const std::scoped_lock lock(mutex_);
    Index bytes = manifest_bytes_;
    for (const auto& [file, reader] : readers_) bytes += reader.get_bytes_read();
    return bytes;
  }

  Checksum compute_fingerprint() const override {
    Checksum checksum = 0;
    for (const Manifest::File& file : manifest_.files) checksum = combine_checksums(checksum, file.header_checksum);
    for (const auto& [name, tensor] : manifest_.tensors) {
      for (const StoredPiece& piece : tensor.pieces) checksum = combine_checksums(checksum, piece.checksum);
    }
    return checksum;
  }

 private:
  void read_stack(const std::string& stack, const Region& region, ByteRows target) const {
    const Index row_count = manifest_.stacks.at(stack).shape[1];
    for (Index index = region.rows.begin / row_count; index * row_count < region.rows.end; ++index) {
      const Range rows = region.rows.intersect({index * row_count, (index + 1) * row_count});
      read(get_matrix_name(stack, index), {rows.shift_by(-index * row_count), region.bytes},
           target.locate_region({rows, region.bytes}, region));
    }
  }

  static std::vector<RegionMapping> clip_mappings(const std::vector<RegionMapping>& mappings, const Region& region) {
    std::vector<RegionMapping> parts;
    for (const RegionMapping& mapping : mappings) {
      if (const RegionMapping part = mapping.clip_to_tensor_region(region); part.in_tensor.size() > 0) {
        parts.push_back(part);
      }
    }
    return parts;
  }

  /// Returns an empty vector unless this rank's own file contains all of `region`.
  std::vector<RegionMapping> find_local_mappings(const std::string& name, const Region& region) const {
    const ShardedTensor& tensor = manifest_.tensors.at(name);
    const StoredPiece* piece = local_file_ ? tensor.find_piece(*local_file_) : nullptr;
    if (piece == nullptr) return {};
    std::vector<RegionMapping> parts = clip_mappings(tensor.get_mappings(*piece), region);
    Index covered_bytes = 0;
    for (const RegionMapping& part : parts) covered_bytes += part.in_tensor.size();
    if (covered_bytes < region.size()) parts.clear();
    return parts;
  }

  void verify_checksums(const std::string& tensor, const RegionMapping& mapping) const {
    for_each_chunk(mapping.in_piece, [&](const Region& chunk, std::span<std::byte> memory) {
      get_reader(mapping.piece->file).read(tensor, chunk, {memory.data(), chunk.bytes.size()});
    });
  }

  const ShardReader& get_reader(Index file) const {
    const std::scoped_lock lock(mutex_);
    if (!readers_.contains(file)) {
      const std::filesystem::path path = directory_ / manifest_.files[file].name;
      std::error_code ignored;
      require(std::filesystem::exists(std::filesystem::symlink_status(path, ignored)),
              "{} is missing; copy it here. With {} ranks a host needs only its own ranks' files, and otherwise all",
              path.string(), manifest_.tp_size);
    }
    return readers_.try_emplace(file, directory_, manifest_, file).first->second;
  }

  std::filesystem::path directory_;
  Manifest manifest_;
  Index manifest_bytes_;
  TensorInfos tensors_;
  std::map<std::string, Tiling> tilings_;
  std::optional<Index> local_file_;
  mutable std::mutex mutex_;
  mutable std::map<Index, ShardReader> readers_;
};

}  // namespace

std::unique_ptr<TensorStore> open_sharded_store(const std::filesystem::path& directory) {
  return std::make_unique<ShardedStore>(directory);
}

}  // namespace rankwise
