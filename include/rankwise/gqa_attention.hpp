#pragma once

#include <filesystem>
#include <memory>
#include <vector>

#include "rankwise/gqa_types.hpp"
#include "rankwise/job.hpp"

namespace rankwise {

/// Both matrices are row-major, with the shapes that `GqaConfig` documents.
struct GqaWeights {
  std::vector<float> qkv;
  std::vector<float> output;
};

/// A standalone grouped-query attention layer, without RoPE or a KV cache, partitioned by heads over a job's ranks.
class [[gnu::visibility("default")]] GqaAttention {
 public:
  GqaAttention(const Job& job, const GqaConfig& config, GqaWeights weights, const ComputeOptions& options = {});
  /// Loads the weights from a directory of safetensors files. Each rank reads only its own heads.
  GqaAttention(const Job& job, const GqaConfig& config, const std::filesystem::path& directory,
               const ComputeOptions& options = {});
  GqaAttention(GqaAttention&&) noexcept;
  GqaAttention& operator=(GqaAttention&&) noexcept;
  ~GqaAttention();

  /// Self-attention, from [B, S, D] to [B, S, D]. A query whose keys are all masked yields zeros.
  std::vector<float> operator()(const Sequences& x, const GqaMask& mask = {}) const;
  /// Cross-attention, with keys and values projected from `context`, [B, T, D].
  std::vector<float> operator()(const Sequences& x, const Sequences& context, const GqaMask& mask = {}) const;

 private:
  struct Impl;

  std::unique_ptr<Impl> impl_;
};

}  // namespace rankwise
