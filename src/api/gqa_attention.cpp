#include "rankwise/gqa_attention.hpp"

#include "api/options.hpp"
#include "layers/gqa_layer.hpp"
#include "loader/checkpoint.hpp"

namespace rankwise {

/// Destroying `rank` aborts its NCCL communicator, which fails a peer that is still in an all-reduce. So every call
/// that runs a collective ends with a barrier.
struct GqaAttention::Impl {
  Impl(const Job& job, const ComputeOptions& options)
      : world(job.world()), rank(start_rank(world, to_load_options(options).rank)) {}

  const World& world;
  Rank rank;
  std::optional<GqaLayer> layer;
};

GqaAttention::GqaAttention(const Job& job, const GqaConfig& config, GqaWeights weights, const ComputeOptions& options)
    : impl_(std::make_unique<Impl>(job, options)) {
  job.world().run_collectively([&] {
    const Index head_count = config.heads;
    const Index qkv_row_count =
        (head_count + config.kv_heads) * config.key_size + Index{config.kv_heads} * config.value_size;
    MemoryWeights source;
    source.add(config.qkv_module + ".weight", {qkv_row_count, config.hidden}, std::move(weights.qkv));
    source.add(config.output_module + ".weight", {config.hidden, head_count * config.value_size},
               std::move(weights.output));
    impl_->layer.emplace(impl_->rank, config, source);
  });
}

GqaAttention::GqaAttention(const Job& job, const GqaConfig& config, const std::filesystem::path& directory,
                           const ComputeOptions& options)
    : impl_(std::make_unique<Impl>(job, options)) {
  job.world().run_collectively([&] { impl_->layer.emplace(impl_->rank, config, Checkpoint(directory, {})); });
}

GqaAttention::GqaAttention(GqaAttention&&) noexcept = default;
GqaAttention& GqaAttention::operator=(GqaAttention&&) noexcept = default;
GqaAttention::~GqaAttention() = default;

std::vector<float> GqaAttention::operator()(const Sequences& x, const GqaMask& mask) const {
  return run_collectively(impl_->world, [&] { return (*impl_->layer)(x, mask); });
}

std::vector<float> GqaAttention::operator()(const Sequences& x, const Sequences& context, const GqaMask& mask) const {
  return run_collectively(impl_->world, [&] { return (*impl_->layer)(x, context, mask); });
}

}  // namespace rankwise
