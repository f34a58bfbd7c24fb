#pragma once

// Writes a checkpoint's tensors to a directory in chunks of a few megabytes, preserving names, dtypes and bits.

#include <filesystem>
#include <functional>
#include <span>
#include <string>
#include <string_view>

#include "loader/checkpoint.hpp"

namespace rankwise {

/// Receives the number of tensor bytes written so far, and the total. It may throw to cancel the write.
using ProgressCallback = std::function<void(Index written_bytes, Index total_bytes)>;

/// The callbacks of a long-running export. Each may throw to cancel it.
struct ProgressCallbacks {
  std::function<void()> check_interruption;           ///< Prints nothing.
  std::function<void(std::string_view)> log_message;  ///< Call it only before `update_progress`.
  ProgressCallback update_progress;
};

using ReadTensor = std::function<void(const std::string& tensor, const Region& region, ByteRows target)>;

inline constexpr Index kMaxWeightFileBytes = 5'000'000'000;

/// Writes one file for each rank with its slices of `weights`, one for any unused tensors, and the manifest.
void write_shards(const Checkpoint& source, std::span<const WeightSpec> weights, int tp_size,
                  const std::filesystem::path& directory, const ProgressCallback& on_progress);

/// Writes Hugging Face's layout: one file, or several with an index. A file exceeds `max_file_bytes` only if it has a
/// single tensor. Tensors are read in name order.
void write_tensors(const TensorInfos& tensors, const ReadTensor& read, const std::filesystem::path& directory,
                   const ProgressCallback& on_progress, Index max_file_bytes = kMaxWeightFileBytes);
/// Calls `write_tensors` for all tensors of `source`.
void write_merged(const TensorStore& source, const std::filesystem::path& directory,
                  const ProgressCallback& on_progress, Index max_file_bytes = kMaxWeightFileBytes);

/// Copies the auxiliary files: config, tokenizer, chat templates, model card and license.
void copy_auxiliary_files(const std::filesystem::path& source, const std::filesystem::path& directory);

enum class WeightLayout : std::uint8_t { hugging_face, sharded };

/// Returns true if writing weights in `layout` supersedes the file `name`: a file of `write_shards`, or one that this
/// layout writes.
bool is_replaced_weight_file(const std::filesystem::path& name, WeightLayout layout);

/// Throws if `directory` has a file that would be loaded with the new model but not replaced by it.
/// `staging_directory` holds the new model's auxiliary files.
void require_no_stale_model_files(const std::filesystem::path& directory,
                                  const std::filesystem::path& staging_directory, WeightLayout layout);

}  // namespace rankwise
