#pragma once

// The manifest of a sharded model directory, which maps tensors to files. The shard format's page in docs/ defines it.

#include <filesystem>
#include <map>
#include <string>
#include <vector>

#include "loader/safetensors.hpp"

namespace rankwise {

inline constexpr const char* kManifestFile = "rankwise-shards.json";

/// One file's part of a tensor: ascending ranges along the tensor's axis, concatenated.
struct StoredPiece {
  Index file = 0;
  std::vector<Range> ranges;
  Checksum checksum = 0;  ///< The checksum of its block checksums.
};

/// Maps a region of a tensor to the region of a piece that stores the same bytes.
struct RegionMapping {
  const StoredPiece* piece = nullptr;
  Region in_tensor;
  Region in_piece;

  /// Restrict the mapping to `region` of the tensor, or of the piece. The result may be empty.
  RegionMapping clip_to_tensor_region(const Region& region) const;
  RegionMapping clip_to_piece_region(const Region& region) const;
};

/// Each byte of a tensor is in exactly one of `originals`. All other stored copies are `replicas`.
struct Tiling {
  std::vector<RegionMapping> originals;
  std::vector<RegionMapping> replicas;
};

struct ShardedTensor {
  TensorInfo info;
  Axis axis = Axis::rows;
  std::vector<StoredPiece> pieces;  ///< Sorted by file index.

  /// Returns the tensor's full range along `axis`.
  Range get_extent() const;
  TensorInfo get_piece_info(const StoredPiece& piece) const;
  std::vector<RegionMapping> get_mappings(const StoredPiece& piece) const;
  /// Returns null if `file` has no piece of this tensor.
  const StoredPiece* find_piece(Index file) const;
  /// Throws if the pieces leave a gap.
  Tiling compute_tiling() const;
};

struct Manifest {
  struct File {
    std::string name;
    Checksum header_checksum = 0;
  };

  Index tp_size = 1;
  std::vector<File> files;  ///< One for each rank, followed by any that no rank loads.
  std::map<std::string, ShardedTensor> tensors;
  /// The 3D tensors whose matrices are split separately. `tensors` has those matrices instead.
  TensorInfos stacks;

  /// Returns the name and shape of each piece in `file`.
  TensorInfos get_file_contents(Index file) const;
};

/// Returns the name in `Manifest::tensors` of one matrix of a stack.
std::string get_matrix_name(const std::string& stack, Index index);
TensorInfo get_matrix_info(const TensorInfo& stack);

Manifest read_manifest(const std::filesystem::path& path);
std::string serialize_manifest(const Manifest& manifest);

}  // namespace rankwise
