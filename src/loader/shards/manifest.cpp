#include "loader/shards/manifest.hpp"

#include <fmt/ranges.h>

#include <algorithm>
#include <utility>

#include "core/error.hpp"
#include "core/json.hpp"

namespace rankwise {
namespace {

constexpr const char* kFormat = "rankwise-shards";
/// Version 2 adds stacks. A manifest without any is written as version 1, which more releases read.
constexpr int kMaxVersion = 2;

/// Returns the intersection of `from` and `region`, and the corresponding part of `to`.
std::pair<Region, Region> clip_regions(const Region& from, const Region& to, const Region& region) {
  const Region part{from.rows.intersect(region.rows), from.bytes.intersect(region.bytes)};
  return {
      part,
      {part.rows.shift_by(to.rows.begin - from.rows.begin), part.bytes.shift_by(to.bytes.begin - from.bytes.begin)}};
}

Range Region::* get_axis_member(Axis axis) { return axis == Axis::rows ? &Region::rows : &Region::bytes; }

const Json::array_t& get_array(const Json& entry, const char* key) {
  return entry.at(key).get_ref<const Json::array_t&>();
}

Checksum get_checksum(const Json& entry, const char* key) { return parse_checksum(entry.at(key).get<std::string>()); }

std::vector<Range> parse_ranges(const Json& piece, Range extent) {
  std::vector<Range> ranges;
  for (const Json& pair : get_array(piece, "ranges")) {
    const Range range = to_range(pair);
    require(!range.empty() && range.end <= extent.end && (ranges.empty() || ranges.back().end <= range.begin),
            "the range [{}, {}] is empty, out of order or outside its tensor", range.begin, range.end);
    ranges.push_back(range);
  }
  require(!ranges.empty(), "a piece has no ranges");
  return ranges;
}

ShardedTensor parse_tensor(const Json& entry, Index file_count) {
  ShardedTensor tensor{TensorInfo::from_json(entry)};
  const bool is_split = entry.contains("axis");
  if (is_split) {
    const Index axis = to_index(entry.at("axis"));
    require(tensor.info.is_weight() && axis < std::ssize(tensor.info.shape), "it cannot be split on axis {}", axis);
    tensor.axis = axis == 0 ? Axis::rows : Axis::columns;
  }
  for (const Json& piece : get_array(entry, "pieces")) {
    const Index file = to_index(piece.at("file"));
    require(file < file_count && (tensor.pieces.empty() || tensor.pieces.back().file < file),
            "file {} is out of order or not listed", file);
    require(is_split || !piece.contains("ranges"), "it has ranges but no axis");
    tensor.pieces.push_back({file,
                             is_split ? parse_ranges(piece, tensor.get_extent()) : std::vector{tensor.get_extent()},
                             get_checksum(piece, "checksum")});
  }
  tensor.compute_tiling();
  return tensor;
}

void parse_stacks(const Json& stacks, Manifest& manifest) {
  for (const auto& [name, entry] : stacks.get_ref<const Json::object_t&>()) {
    const TensorInfo stack = TensorInfo::from_json(entry);
    require(stack.is_stack() && !manifest.tensors.contains(name), "stack {} is not a 3D weight, or is a tensor too",
            name);
    for (Index index = 0; index < stack.shape.front(); ++index) {
      const auto matrix = manifest.tensors.find(get_matrix_name(name, index));
      require(matrix != manifest.tensors.end() && matrix->second.info == get_matrix_info(stack),
              "matrix {} of stack {} is missing, or has another dtype or shape", index, name);
    }
    manifest.stacks.emplace(name, stack);
  }
}

Manifest parse_manifest(const Json& json) {
  Manifest manifest{to_index(json.at("tp_size"))};
  for (const Json& file : get_array(json, "files")) {
    const std::string name = file.at("name");
    require(is_safe_relative_path(name), "{:?} is not a file inside the model directory", name);
    manifest.files.push_back({name, get_checksum(file, "header_checksum")});
  }
  require(1 <= manifest.tp_size && manifest.tp_size <= std::ssize(manifest.files), "it lists {} files for {} ranks",
          manifest.files.size(), manifest.tp_size);
  for (const auto& [name, entry] : json.at("tensors").get_ref<const Json::object_t&>()) {
    try {
      manifest.tensors.emplace(name, parse_tensor(entry, std::ssize(manifest.files)));
    } catch (const std::exception& error) {
      fail("tensor {}: {}", name, error.what());
    }
  }
  if (json.at("version") == 2) parse_stacks(json.at("stacks"), manifest);
  return manifest;
}

Json serialize_tensor(const ShardedTensor& tensor) {
  const auto is_unsplit = [&](const StoredPiece& piece) { return piece.ranges == std::vector{tensor.get_extent()}; };
  const bool is_split = !std::ranges::all_of(tensor.pieces, is_unsplit);
  Json entry{{"dtype", tensor.info.type_name}, {"shape", tensor.info.shape}};
  if (is_split) entry["axis"] = tensor.axis == Axis::rows ? 0 : 1;
  for (const StoredPiece& piece : tensor.pieces) {
    Json& item = entry["pieces"].emplace_back(Json{{"file", piece.file}, {"checksum", to_hex(piece.checksum)}});
    if (!is_split) continue;
    for (const Range range : piece.ranges) item["ranges"].push_back({range.begin, range.end});
  }
  return entry;
}

}  // namespace

RegionMapping RegionMapping::clip_to_tensor_region(const Region& region) const {
  const auto [tensor_region, piece_region] = clip_regions(in_tensor, in_piece, region);
  return {piece, tensor_region, piece_region};
}

RegionMapping RegionMapping::clip_to_piece_region(const Region& region) const {
  const auto [piece_region, tensor_region] = clip_regions(in_piece, in_tensor, region);
  return {piece, tensor_region, piece_region};
}

Range ShardedTensor::get_extent() const {
  return axis == Axis::rows ? info.get_full_region().rows : Range{0, info.shape.back()};
}

TensorInfo ShardedTensor::get_piece_info(const StoredPiece& piece) const {
  if (!info.is_weight()) return info;
  Shape shape = info.shape;
  Index& piece_extent = axis == Axis::rows ? shape.front() : shape.back();
  piece_extent = 0;
  for (const Range range : piece.ranges) piece_extent += range.size();
  return {info.type_name, shape};
}

std::vector<RegionMapping> ShardedTensor::get_mappings(const StoredPiece& piece) const {
  const auto axis_member = get_axis_member(axis);
  const Index unit = axis == Axis::rows ? 1 : info.get_element_size();
  std::vector<RegionMapping> mappings;
  for (Index piece_offset = 0; const Range range : piece.ranges) {
    RegionMapping& mapping =
        mappings.emplace_back(RegionMapping{&piece, info.get_full_region(), info.get_full_region()});
    mapping.in_tensor.*axis_member = {range.begin * unit, range.end * unit};
    mapping.in_piece.*axis_member = {piece_offset * unit, (piece_offset + range.size()) * unit};
    piece_offset += range.size();
  }
  return mappings;
}

const StoredPiece* ShardedTensor::find_piece(Index file) const {
  const auto found = std::ranges::lower_bound(pieces, file, {}, &StoredPiece::file);
  return found != pieces.end() && found->file == file ? &*found : nullptr;
}

Tiling ShardedTensor::compute_tiling() const {
  const auto axis_member = get_axis_member(axis);
  std::multimap<Index, RegionMapping> sorted_mappings;
  for (const StoredPiece& piece : pieces) {
    for (const RegionMapping& mapping : get_mappings(piece)) {
      sorted_mappings.emplace((mapping.in_tensor.*axis_member).begin, mapping);
    }
  }
  Tiling tiling;
  Region covered = info.get_full_region();
  Region uncovered = info.get_full_region();
  (covered.*axis_member).end = 0;
  for (const auto& [begin, mapping] : sorted_mappings) {
    if (begin > (covered.*axis_member).end) break;
    const auto append_if_not_empty = [](const RegionMapping& part, std::vector<RegionMapping>& list) {
      if (part.in_tensor.size() > 0) list.push_back(part);
    };
    append_if_not_empty(mapping.clip_to_tensor_region(covered), tiling.replicas);
    append_if_not_empty(mapping.clip_to_tensor_region(uncovered), tiling.originals);
    (covered.*axis_member).end = (uncovered.*axis_member).begin =
        std::max((covered.*axis_member).end, (mapping.in_tensor.*axis_member).end);
  }
  require((uncovered.*axis_member).empty(), "its pieces leave a gap");
  return tiling;
}

TensorInfos Manifest::get_file_contents(Index file) const {
  TensorInfos contents;
  for (const auto& [name, tensor] : tensors) {
    if (const StoredPiece* piece = tensor.find_piece(file)) contents.emplace(name, tensor.get_piece_info(*piece));
  }
  return contents;
}

std::string get_matrix_name(const std::string& stack, Index index) { return fmt::format("{}[{}]", stack, index); }

TensorInfo get_matrix_info(const TensorInfo& stack) {
  return {stack.type_name, {stack.shape[1], stack.get_full_region().bytes.size() / stack.get_element_size()}};
}

Manifest read_manifest(const std::filesystem::path& path) {
  const Json json = read_json(path);
  const Json version = json.value("version", Json());
  require(json.value("format", Json()) == kFormat && version.is_number_unsigned(),
          "{} is not a manifest of shards; copy it again, or shard the model again", path.string());
  require(version >= 1 && version <= kMaxVersion,
          "{} is of version {}, but this rankwise reads versions 1 to {}; use a newer rankwise", path.string(),
          version.dump(), kMaxVersion);
  try {
    return parse_manifest(json);
  } catch (const std::exception& error) {
    fail("{} is corrupt ({}); copy it again, or shard the model again", path.string(), error.what());
  }
}

std::string serialize_manifest(const Manifest& manifest) {
  std::vector<std::string> files;
  files.reserve(manifest.files.size());
  for (const Manifest::File& file : manifest.files) {
    files.push_back(Json{{"name", file.name}, {"header_checksum", to_hex(file.header_checksum)}}.dump());
  }
  std::vector<std::string> tensors;
  tensors.reserve(manifest.tensors.size());
  for (const auto& [name, tensor] : manifest.tensors) {
    tensors.push_back(Json(name).dump() + ": " + serialize_sorted_json(serialize_tensor(tensor)));
  }
  Json stacks;
  for (const auto& [name, stack] : manifest.stacks) stacks[name] = {{"dtype", stack.type_name}, {"shape", stack.shape}};
  const std::string stacks_line = stacks.empty() ? "" : fmt::format("\n  \"stacks\": {},", stacks.dump());
  constexpr std::string_view kTemplate = R"({{
  "format": "{}",
  "version": {},
  "tp_size": {},
  "files": [
    {}
  ],{}
  "tensors": {{
    {}
  }}
}}
)";
  return fmt::format(kTemplate, kFormat, stacks.empty() ? 1 : 2, manifest.tp_size, fmt::join(files, ",\n    "),
                     stacks_line, fmt::join(tensors, ",\n    "));
}

}  // namespace rankwise
