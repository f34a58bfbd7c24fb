#include "engine/loaded_model.hpp"

#include <chrono>
#include <future>
#include <set>
#include <utility>

#include "core/json.hpp"
#include "core/log.hpp"
#include "loader/quantization/online_tensor.hpp"
#include "models/fp8_cache.hpp"

namespace rankwise {
namespace {

constexpr std::string_view kSameFilesHint = "give every host the same files, or the same --revision";

void require_same_config(const World& world, const std::filesystem::path& directory) {
  if (world.get_shard().size == 1) return;
  std::set<std::string> settings;
  world.run_collectively([&] {
    const Json config = read_json(directory / "config.json");
    for (const auto& [key, value] : config.items()) {
      settings.insert(fmt::format("{}: {}", key, serialize_sorted_json(value)));
    }
  });
  world.require_same_on_all_ranks("configs", settings, kSameFilesHint);
}

void log_read_bandwidth(const World& world, Index bytes, Seconds time) {
  const std::string local_message =
      fmt::format("rank {} read {} in {:.3f} s, at {:.2f} GB/s", world.get_shard().rank, format_bytes(bytes),
                  time.count(), static_cast<double>(bytes) / time.count() / 1e9);
  for (const std::string& line : world.all_gather(local_message)) log_startup_stage(line);
}

}  // namespace

LoadedModel::LoadedModel(const World& world, const std::filesystem::path& directory, ModelSpec spec,
                         const LoadOptions& options)
    : world_(world), spec_(std::move(spec)) {
  log_startup_stage("found the model, and read the input");
  require_same_config(world, directory);
  RankOptions rank_options = options.rank;
  std::unique_ptr<Checkpoint> checkpoint;
  std::string fingerprint = "random weights";
  world.run_collectively([&] {
    rank_options.dtype = options.dtype.value_or(spec_.dtype);
    if (options.random_weights) return;
    checkpoint = spec_.open_checkpoint(directory);
    checkpoint->validate_tensors(spec_.list_weights(), world.get_shard());
    const std::optional<DType> stored_dtype = checkpoint->find_dense_dtype(spec_.embedding.segments.front());
    rank_options.dtype = options.dtype.value_or(stored_dtype.value_or(spec_.dtype));
    if (has_fp8_cache(spec_)) read_fp8_cache_scales(Config(directory / "config.json"), *checkpoint, spec_);
    if (world.get_shard().size > 1) fingerprint = checkpoint->compute_fingerprint();
  });
  world.require_same_on_all_ranks("checkpoints", {fingerprint}, kSameFilesHint);
  world.require_same_on_all_ranks("dtypes", {std::string(get_dtype_name(rank_options.dtype))},
                                  "give every rank the same --dtype");
  const auto online_encoding = spec_.quantization.and_then(&QuantizationConfig::online_encoding);
  world.require_same_on_all_ranks("weight types",
                                  {std::string(get_encoding_name(online_encoding.value_or(WeightEncoding::dense)))},
                                  "give every rank the same --quantize");
  log_startup_stage("opened the checkpoint");

  rank_ = options.existing_rank ? *options.existing_rank : create_rank(world, rank_options);
  log_startup_stage(fmt::format("started the device, with {} thread(s)", rank_.thread_count));
  if (checkpoint) {
    world.run_collectively([&] { checkpoint->select_shard(rank_.shard); });
    std::vector<LoadedWeight> weights;
    const Seconds time = load_weights(*checkpoint, options.allows_weight_updates ? &weights : nullptr);
    log_read_bandwidth(world, checkpoint->get_bytes_read(), time);
    if (options.allows_weight_updates) {
      world.run_collectively(
          [&] { updater_ = std::make_unique<WeightUpdater>(directory, std::move(checkpoint), std::move(weights)); });
    }
  } else {
    load_weights(RandomWeights(rank_options.dtype, spec_.quantization));
    log_startup_stage("made random weights");
  }
  verify_connection(world, rank_);
  if (world.get_shard().size > 1) log_startup_stage("connected the ranks, and verified an all-reduce");
}

std::expected<void, std::string> LoadedModel::update_weights(const std::filesystem::path& directory) const {
  if (!updater_) return std::unexpected("the model was not loaded from a checkpoint with allows_weight_updates");
  return updater_->update_weights(world_, rank_, spec_, directory);
}

Seconds LoadedModel::load_weights(const WeightSource& source, std::vector<LoadedWeight>* loaded_weights) {
  Backend& backend = *rank_.backend;
  world_.run_collectively([&] {
    const Index required_bytes = spec_.get_weight_bytes(rank_.shard, backend.get_dtype());
    const Index available_bytes = backend.get_free_memory() / rank_.ranks_per_device;
    require(required_bytes <= available_bytes,
            "too little memory: a rank's weights take {}, but {} is free for it; spread the model over more GPUs or "
            "hosts, or use a 16-bit --dtype or --quantize",
            format_bytes(required_bytes), format_bytes(available_bytes));
  });
  Seconds time{};
  world_.run_collectively([&] {
    const auto start = std::chrono::steady_clock::now();
    // In 16 bits, only steps of many rows need cuBLAS, so it is loaded lazily.
    std::future<void> gemm_warm_up;
    if (backend.get_dtype() == DType::f32) {
      gemm_warm_up = std::async(std::launch::async, &Backend::load_gemm_library, &backend);
    }
    WeightLoader loader(source, rank_);
    loader.load_batched([&] {
      transformer_ = std::make_unique<Transformer>(spec_, loader);
      log_startup_stage("allocated the weights");
    });
    backend.synchronize();
    time = std::chrono::steady_clock::now() - start;
    if (loaded_weights != nullptr) *loaded_weights = loader.get_loaded_weights();
    if (gemm_warm_up.valid()) gemm_warm_up.get();
  });
  return time;
}

}  // namespace rankwise
