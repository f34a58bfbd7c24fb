#pragma once

// One file of a sharded model directory: tensor pieces, and a table with a checksum for each block of each piece.

#include <filesystem>
#include <map>
#include <mutex>
#include <string>
#include <vector>

#include "loader/shards/manifest.hpp"
#include "loader/tensor_store.hpp"

namespace rankwise {

/// Reads pieces, and verifies every block against its checksum. Thread-safe.
class ShardReader {
 public:
  /// Throws if the file does not match the manifest.
  ShardReader(const std::filesystem::path& directory, const Manifest& manifest, Index file);

  /// Reads `region` of a piece, and verifies the blocks that it overlaps.
  void read(const std::string& tensor, const Region& region, ByteRows target) const;
  /// Like `read`, for a caller that reads the entire piece about once. Blocks are row-major, so a piece that is read
  /// in column slices is buffered in memory until its last slice.
  void read_buffered(const std::string& tensor, const Region& region, ByteRows target) const;
  Index get_bytes_read() const { return stored_.file.get_bytes_read(); }

 private:
  struct Entry {
    std::string tensor;
    Region full_region;
    Index offset = 0;
    Index table_offset = 0;
    Checksum checksum = 0;

    std::mutex table_mutex;
    bool is_table_verified = false;
    std::mutex buffer_mutex;
    std::vector<std::byte> buffer;
    Index requested_bytes = 0;  ///< `buffer` is freed when this reaches the size of the piece.
  };

  std::vector<Checksum> read_table(const Entry& entry, Range blocks) const;
  void verify_table(Entry& entry) const;
  void read_bytes(const Entry& entry, Index start, std::span<std::byte> target) const;
  void require_checksum_match(bool matches, const Entry& entry) const;

  SafetensorsFile stored_;
  mutable std::map<std::string, Entry> entries_;
};

class ShardWriter {
 public:
  ShardWriter(const std::filesystem::path& path, const TensorInfos& pieces);

  /// For each piece, call `begin_piece`, `write` its bytes in order, and `finish_piece`, which returns its checksum.
  void begin_piece(const std::string& tensor);
  void write(std::span<const std::byte> bytes);
  Checksum finish_piece();
  /// Publishes the file, and returns the header's checksum.
  Checksum commit();

 private:
  OutputFile file_;
  SafetensorsLayout layout_;
  std::map<std::string, Index> table_offsets_;
  Index table_offset_ = 0;
  std::vector<Checksum> table_;
  std::vector<std::byte> pending_block_;
};

}  // namespace rankwise
