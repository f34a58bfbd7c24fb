#include "loader/shards/shard_file.hpp"

#include <algorithm>
#include <array>
#include <cstring>

#include "core/error.hpp"

namespace rankwise {
namespace {

constexpr Index kBlockBytes = 4096;
constexpr Index kChecksumBytes = sizeof(Checksum);
constexpr const char* kChecksumTable = "__checksums__";

Index get_block_count(Index bytes) { return ceil_div(bytes, kBlockBytes); }

TensorInfos add_checksum_table(TensorInfos pieces) {
  Index block_count = 0;
  for (const auto& [name, piece] : pieces) {
    require(!__builtin_add_overflow(block_count, get_block_count(piece.byte_count), &block_count),
            "tensor {} is too large", name);
  }
  require(pieces.emplace(kChecksumTable, TensorInfo("U64", {block_count})).second, "a tensor may not be named {}",
          kChecksumTable);
  return pieces;
}

/// Returns the file offset of each piece's block checksums, for a checksum table that starts at `offset`.
std::map<std::string, Index> get_table_offsets(const TensorInfos& pieces, Index offset) {
  std::map<std::string, Index> offsets;
  for (const auto& [name, piece] : pieces) {
    offsets.emplace(name, offset);
    offset += get_block_count(piece.byte_count) * kChecksumBytes;
  }
  return offsets;
}

}  // namespace

ShardReader::ShardReader(const std::filesystem::path& directory, const Manifest& manifest, Index file)
    : stored_(directory / manifest.files[file].name) {
  const TensorInfos pieces = manifest.get_file_contents(file);
  require(
      stored_.header_checksum == manifest.files[file].header_checksum && stored_.tensors == add_checksum_table(pieces),
      "{} is corrupt, or from another sharding: its header does not match the checksum and shapes in {}; copy both "
      "again",
      stored_.file.get_path().string(), kManifestFile);
  for (const auto& [name, table_offset] : get_table_offsets(pieces, stored_.offsets.at(kChecksumTable))) {
    Entry& entry = entries_[name];
    entry.tensor = name;
    entry.full_region = pieces.at(name).get_full_region();
    entry.offset = stored_.offsets.at(name);
    entry.table_offset = table_offset;
    entry.checksum = manifest.tensors.at(name).find_piece(file)->checksum;
  }
}

void ShardReader::read(const std::string& tensor, const Region& region, ByteRows target) const {
  Entry& entry = entries_.at(tensor);
  verify_table(entry);
  const Index width = entry.full_region.bytes.size();
  const auto read_contiguous = [&](const Region& part, std::byte* memory) {
    const Index size = (part.rows.size() - 1) * width + part.bytes.size();
    read_bytes(entry, part.rows.begin * width + part.bytes.begin, std::span(memory, size));
  };
  if (region.bytes.size() == width && target.stride == width) return read_contiguous(region, target.data);

  if (width - region.bytes.size() > kBlockBytes) {  // Reading row by row then skips blocks.
    for (Index row = region.rows.begin; row < region.rows.end; ++row) {
      const Region part{{row, row + 1}, region.bytes};
      read_contiguous(part, target.locate_region(part, region).data);
    }
    return;
  }
  for_each_chunk({region.rows, entry.full_region.bytes}, [&](const Region& chunk, std::span<std::byte> memory) {
    const Region part{chunk.rows, chunk.bytes.intersect(region.bytes)};
    if (part.size() == 0) return;
    read_contiguous(part, memory.data());
    copy_rows({memory.data(), width}, part, target.locate_region(part, region));
  });
}

void ShardReader::read_buffered(const std::string& tensor, const Region& region, ByteRows target) const {
  Entry& entry = entries_.at(tensor);
  if (region.bytes == entry.full_region.bytes) return read(tensor, region, target);
  const Index width = entry.full_region.bytes.size();
  const std::scoped_lock lock(entry.buffer_mutex);
  // Slices of packed codes may overlap, so a few can follow the release of the buffer.
  if (entry.requested_bytes >= entry.full_region.size()) return read(tensor, region, target);
  if (entry.requested_bytes == 0) {
    entry.buffer.resize(entry.full_region.size());
    read(tensor, entry.full_region, {entry.buffer.data(), width});
  }
  copy_rows(ByteRows{entry.buffer.data(), width}.locate_region(region, entry.full_region), region, target);
  entry.requested_bytes += region.size();
  if (entry.requested_bytes >= entry.full_region.size()) entry.buffer = std::vector<std::byte>();
}

std::vector<Checksum> ShardReader::read_table(const Entry& entry, Range blocks) const {
  std::vector<Checksum> table(blocks.size());
  stored_.file.read(entry.table_offset + blocks.begin * kChecksumBytes, std::as_writable_bytes(std::span(table)));
  return table;
}

/// The table is not cached, because its size is proportional to the model's.
void ShardReader::verify_table(Entry& entry) const {
  const std::scoped_lock lock(entry.table_mutex);
  if (entry.is_table_verified) return;
  const std::vector<Checksum> table = read_table(entry, {0, get_block_count(entry.full_region.size())});
  require_checksum_match(compute_checksum(std::as_bytes(std::span(table))) == entry.checksum, entry);
  entry.is_table_verified = true;
}

void ShardReader::read_bytes(const Entry& entry, Index start, std::span<std::byte> target) const {
  const Range requested{start, start + std::ssize(target)};
  const Range blocks{requested.begin / kBlockBytes, get_block_count(requested.end)};
  const std::vector<Checksum> table = read_table(entry, blocks);
  const auto read_blocks = [&](Range range, std::span<std::byte> memory) {
    stored_.file.read(entry.offset + range.begin, memory);
    for (Index offset = 0; offset < range.size(); offset += kBlockBytes) {
      const Checksum actual = compute_checksum(memory.subspan(offset, std::min(kBlockBytes, range.size() - offset)));
      require_checksum_match(actual == table[(range.begin + offset) / kBlockBytes - blocks.begin], entry);
    }
  };

  // Full blocks are read directly into `target`, in runs small enough to be hashed while they are in the CPU cache.
  constexpr Index kRunBytes = 64 * kBlockBytes;
  for (Index offset = requested.begin; offset < requested.end;) {
    const Index run =
        offset % kBlockBytes == 0 ? std::min(kRunBytes, (requested.end - offset) / kBlockBytes * kBlockBytes) : 0;
    if (run > 0) {
      read_blocks({offset, offset + run}, target.subspan(offset - start, run));
      offset += run;
      continue;
    }
    std::array<std::byte, kBlockBytes> partial_block;
    const Index first = offset - offset % kBlockBytes;
    const Range block{first, std::min(first + kBlockBytes, entry.full_region.size())};
    read_blocks(block, std::span(partial_block).first(block.size()));
    const Index count = block.intersect(requested).size();
    std::memcpy(&target[offset - start], &partial_block[offset - first], count);
    offset += count;
  }
}

void ShardReader::require_checksum_match(bool matches, const Entry& entry) const {
  if (matches) return;
  fail("{} is corrupt, or from another model: tensor {} does not match its checksum; copy the file again",
       stored_.file.get_path().string(), entry.tensor);
}

ShardWriter::ShardWriter(const std::filesystem::path& path, const TensorInfos& pieces)
    : file_(path, false),
      layout_(add_checksum_table(pieces)),
      table_offsets_(get_table_offsets(pieces, layout_.offsets.at(kChecksumTable))) {
  file_.write(layout_.header);
}

void ShardWriter::begin_piece(const std::string& tensor) {
  file_.seek(layout_.offsets.at(tensor));
  table_offset_ = table_offsets_.at(tensor);
  table_.clear();
}

void ShardWriter::write(std::span<const std::byte> bytes) {
  file_.write(bytes);
  while (!bytes.empty()) {
    const auto chunk = bytes.first(std::min(bytes.size(), kBlockBytes - pending_block_.size()));
    pending_block_.insert(pending_block_.end(), chunk.begin(), chunk.end());
    bytes = bytes.subspan(chunk.size());
    if (pending_block_.size() < kBlockBytes) return;
    table_.push_back(compute_checksum(pending_block_));
    pending_block_.clear();
  }
}

Checksum ShardWriter::finish_piece() {
  if (!pending_block_.empty()) table_.push_back(compute_checksum(pending_block_));
  pending_block_.clear();
  file_.seek(table_offset_);
  file_.write(std::as_bytes(std::span(table_)));
  return compute_checksum(std::as_bytes(std::span(table_)));
}

Checksum ShardWriter::commit() {
  file_.commit();
  return compute_checksum(layout_.header);
}

}  // namespace rankwise
