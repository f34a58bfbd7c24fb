#include "loader/export.hpp"

#include <fnmatch.h>

#include <algorithm>
#include <array>
#include <utility>
#include <vector>

#include "core/error.hpp"
#include "core/json.hpp"
#include "loader/shards/shard_file.hpp"
#include "loader/weight_files.hpp"

namespace rankwise {
namespace {

namespace fs = std::filesystem;

constexpr const char* kUnusedFile = "unused.safetensors";

Index get_total_bytes(const TensorInfos& tensors) {
  Index bytes = 0;
  for (const auto& [name, tensor] : tensors) bytes += tensor.byte_count;
  return bytes;
}

/// Sorts `ranges`, and merges those that overlap or are adjacent.
std::vector<Range> merge_ranges(std::vector<Range> ranges) {
  std::ranges::sort(ranges, {}, &Range::begin);
  std::vector<Range> result;
  for (const Range range : ranges) {
    if (result.empty() || result.back().end < range.begin) result.push_back(range);
    result.back().end = std::max(result.back().end, range.end);
  }
  return result;
}

/// Returns the ranges that no piece contains: all of an unused tensor, or the rows of pruned heads.
std::vector<Range> find_unassigned_ranges(const ShardedTensor& tensor) {
  if (tensor.pieces.empty()) return {tensor.get_extent()};
  std::vector<Range> assigned_ranges;
  for (const StoredPiece& piece : tensor.pieces) {
    assigned_ranges.insert(assigned_ranges.end(), piece.ranges.begin(), piece.ranges.end());
  }
  std::vector<Range> gaps{tensor.get_extent()};
  for (const Range range : merge_ranges(assigned_ranges)) {
    gaps.push_back({range.end, std::exchange(gaps.back().end, range.begin)});
  }
  std::erase_if(gaps, std::mem_fn(&Range::empty));
  return gaps;
}

/// Replaces a stack with its matrices, which may then be split differently.
void unstack_tensor(const std::string& name, Manifest& manifest) {
  if (manifest.stacks.contains(name)) return;
  const TensorInfo stack = manifest.tensors.extract(name).mapped().info;
  for (Index index = 0; index < stack.shape.front(); ++index) {
    const std::string matrix = get_matrix_name(name, index);
    require(manifest.tensors.emplace(matrix, ShardedTensor{get_matrix_info(stack)}).second,
            "a tensor may not be named {}", matrix);
  }
  manifest.stacks.emplace(name, stack);
}

/// Returns the entry of `manifest.tensors` that holds `stored`, a part of `segment`, and the range along its axis. Sets
/// that axis, and unstacks the tensor if `segment` is one of its matrices.
std::pair<std::string, Range> assign_stored_slice(const TensorSegment& segment, const StoredSlice& stored,
                                                  Manifest& manifest) {
  std::string name = stored.stored_name;
  // A 3D tensor that is not a stack of experts is a convolution's weight, which is too small to split.
  const bool is_convolution = segment.shape.size() == 3 && !segment.outer_index;
  if (!stored.slice || is_convolution) return {name, manifest.tensors.at(name).get_extent()};
  Range rows = stored.slice->rows;
  if (segment.outer_index) {
    unstack_tensor(name, manifest);
    const Index row_count = manifest.stacks.at(name).shape[1];
    name = get_matrix_name(name, rows.begin / row_count);
    rows = rows.shift_by(-rows.begin / row_count * row_count);
  }
  Axis& axis = manifest.tensors.at(name).axis;
  if (segment.sharding) axis = (segment.sharding->axis == Axis::rows) != stored.transposed ? Axis::rows : Axis::columns;
  return {name, axis == Axis::rows ? rows : stored.slice->columns};
}

void add_rank_file(const Checkpoint& source, std::span<const WeightSpec> weights, Shard shard, Manifest& manifest) {
  manifest.files.push_back({fmt::format("rank-{:05}-of-{:05}.safetensors", shard.rank, shard.size)});
  std::map<std::string, std::vector<Range>> local_ranges;
  // A block of scales, or a packed element, that spans ranks is stored in the file of each.
  const auto add_slice = [&](const TensorSegment& segment, const Slice2D& slice) {
    for (const StoredSlice& stored : source.list_stored_slices(segment, slice)) {
      const auto [name, range] = assign_stored_slice(segment, stored, manifest);
      local_ranges[name].push_back(range);
    }
  };
  for (const WeightSpec& weight : weights) {
    for (const TensorSegment& segment : weight.segments) add_slice(segment, {});  // Even if the rank's shard is empty.
    for (const SliceCopy& copy : plan_weight(weight, shard).copies) {
      add_slice(weight.get_segment(copy.tensor), copy.source);
    }
  }
  for (const auto& [name, ranges] : local_ranges) {
    manifest.tensors.at(name).pieces.push_back({shard.rank, merge_ranges(ranges)});
  }
}

/// Reads a region of `Manifest::tensors`' entry `name`, which may be a matrix of a stack.
void read_manifest_tensor(const TensorStore& source, const std::string& name, const Region& region, ByteRows target) {
  if (source.get_tensors().contains(name)) return source.read(name, region, target);
  const std::size_t bracket = name.rfind('[');
  const std::string stack = name.substr(0, bracket);
  const Index first_row = std::stoll(name.substr(bracket + 1)) * source.get_tensors().at(stack).shape[1];
  source.read(stack, {region.rows.shift_by(first_row), region.bytes}, target);
}

/// Returns the manifest, without checksums.
Manifest plan_shards(const Checkpoint& source, std::span<const WeightSpec> weights, int tp_size) {
  Manifest manifest{tp_size};
  for (const auto& [name, info] : source.get_store().get_tensors()) manifest.tensors.emplace(name, ShardedTensor{info});
  for (int rank = 0; rank < tp_size; ++rank) add_rank_file(source, weights, {rank, tp_size}, manifest);
  for (auto& [name, tensor] : manifest.tensors) {
    if (const std::vector<Range> ranges = find_unassigned_ranges(tensor); !ranges.empty()) {
      manifest.files.resize(tp_size + 1, {kUnusedFile});
      tensor.pieces.push_back({tp_size, ranges});
    }
  }
  return manifest;
}

/// Groups consecutive tensors into files of at most `max_file_bytes`.
std::vector<TensorInfos> group_into_files(const TensorInfos& tensors, Index max_file_bytes) {
  std::vector<TensorInfos> files(1);
  for (Index filled_bytes = 0; const auto& [name, tensor] : tensors) {
    if (filled_bytes > 0 && filled_bytes + tensor.byte_count > max_file_bytes) {
      files.emplace_back();
      filled_bytes = 0;
    }
    files.back().emplace(name, tensor);
    filled_bytes += tensor.byte_count;
  }
  return files;
}

bool is_auxiliary_file(const fs::path& file) {
  constexpr std::array kExtensions{".json", ".jinja", ".md", ".model", ".py", ".tiktoken", ".txt"};
  const std::string name = file.filename();
  if (name == kManifestFile || name.ends_with(".index.json")) return false;
  return name.starts_with("LICENSE") || name.starts_with("NOTICE") ||
         std::ranges::count(kExtensions, file.extension().string()) > 0;
}

void copy_auxiliary_directory(const fs::path& source, const fs::path& directory) {
  for (const fs::directory_entry& entry : fs::directory_iterator(source)) {
    if (entry.is_directory() || entry.is_other() || !is_auxiliary_file(entry)) continue;
    const InputFile original(entry);
    fs::create_directory(directory);
    OutputFile copy(directory / entry.path().filename(), false);
    for_each_chunk({{0, 1}, {0, original.size()}}, [&](const Region& chunk, std::span<std::byte> bytes) {
      original.read(chunk.bytes.begin, bytes);
      copy.write(bytes);
    });
    copy.commit();
  }
}

}  // namespace

void write_shards(const Checkpoint& source, std::span<const WeightSpec> weights, int tp_size, const fs::path& directory,
                  const ProgressCallback& on_progress) {
  source.validate_tensors(weights);
  Manifest manifest = plan_shards(source, weights, tp_size);
  Index total_bytes = 0;
  for (Index file = 0; file < std::ssize(manifest.files); ++file) {
    total_bytes += get_total_bytes(manifest.get_file_contents(file));
  }

  for (Index file = 0, written_bytes = 0; file < std::ssize(manifest.files); ++file) {
    ShardWriter writer(directory / manifest.files[file].name, manifest.get_file_contents(file));
    for (auto& [name, tensor] : manifest.tensors) {
      const auto piece = std::ranges::find(tensor.pieces, file, &StoredPiece::file);
      if (piece == tensor.pieces.end()) continue;
      const std::vector<RegionMapping> mappings = tensor.get_mappings(*piece);
      writer.begin_piece(name);
      for_each_chunk(tensor.get_piece_info(*piece).get_full_region(), [&, &name = name](const Region& chunk,
                                                                                        std::span<std::byte> bytes) {
        const ByteRows rows{bytes.data(), chunk.bytes.size()};
        for (const RegionMapping& mapping : mappings) {
          const RegionMapping part = mapping.clip_to_piece_region(chunk);
          if (part.in_piece.size() > 0) {
            read_manifest_tensor(source.get_store(), name, part.in_tensor, rows.locate_region(part.in_piece, chunk));
          }
        }
        writer.write(bytes);
        on_progress(written_bytes += chunk.size(), total_bytes);
      });
      piece->checksum = writer.finish_piece();
    }
    manifest.files[file].header_checksum = writer.commit();
  }
  write_text(directory / kManifestFile, serialize_manifest(manifest));
}

void write_tensors(const TensorInfos& tensors, const ReadTensor& read, const fs::path& directory,
                   const ProgressCallback& on_progress, Index max_file_bytes) {
  const std::vector<TensorInfos> files = group_into_files(tensors, max_file_bytes);
  const Index total_bytes = get_total_bytes(tensors);
  std::map<std::string, Json> weight_map;
  for (Index number = 1, written_bytes = 0; const TensorInfos& contents : files) {
    const std::string file_name =
        files.size() == 1 ? kWeightFile : fmt::format("model-{:05}-of-{:05}.safetensors", number++, files.size());
    const SafetensorsLayout layout(contents);
    OutputFile file(directory / file_name, false);
    file.write(layout.header);
    for (const auto& [name, tensor] : contents) {
      weight_map[name] = file_name;
      file.seek(layout.offsets.at(name));
      for_each_chunk(tensor.get_full_region(), [&, &name = name](const Region& chunk, std::span<std::byte> bytes) {
        read(name, chunk, {bytes.data(), chunk.bytes.size()});
        file.write(bytes);
        on_progress(written_bytes += chunk.size(), total_bytes);
      });
    }
    file.commit();
  }
  if (files.size() == 1) return;
  const Json index{{"metadata", {{"total_size", total_bytes}}}, {"weight_map", make_json_object(weight_map)}};
  write_text(directory / kWeightIndex, index.dump(2) + "\n");
}

void write_merged(const TensorStore& source, const fs::path& directory, const ProgressCallback& on_progress,
                  Index max_file_bytes) {
  write_tensors(source.get_tensors(), std::bind_front(&TensorStore::read, &source), directory, on_progress,
                max_file_bytes);
}

void copy_auxiliary_files(const fs::path& source, const fs::path& directory) {
  constexpr const char* kTemplateDirectory = "additional_chat_templates";
  copy_auxiliary_directory(source, directory);
  if (fs::is_directory(source / kTemplateDirectory)) {
    copy_auxiliary_directory(source / kTemplateDirectory, directory / kTemplateDirectory);
  }
}

bool is_replaced_weight_file(const fs::path& name, WeightLayout layout) {
  const auto matches = [&](const char* pattern) { return fnmatch(pattern, name.c_str(), 0) == 0; };
  if (name == kManifestFile || name == kUnusedFile || matches("rank-[0-9]*-of-[0-9]*.safetensors")) return true;
  return layout == WeightLayout::hugging_face &&
         (name == kWeightFile || name == kWeightIndex || matches("model-[0-9]*-of-[0-9]*.safetensors"));
}

void require_no_stale_model_files(const fs::path& directory, const fs::path& staging_directory, WeightLayout layout) {
  for (const char* name :
       {kWeightFile, kWeightIndex, "generation_config.json", "tokenizer.json", "tokenizer_config.json",
        "special_tokens_map.json", "added_tokens.json", "chat_template.jinja", "chat_template.json", "tiktoken.model",
        "additional_chat_templates/tool_use.jinja"}) {
    require(
        !fs::exists(directory / name) || fs::exists(staging_directory / name) || is_replaced_weight_file(name, layout),
        "{} is not part of the new model, but would be loaded with it; remove it, or name another directory",
        (directory / name).string());
  }
}

}  // namespace rankwise
