#include "rankwise/job.hpp"

#include <array>

#include "api/options.hpp"

namespace rankwise {

Job::Job() : world_(std::make_unique<World>()) {}
Job::~Job() = default;

int Job::rank() const { return world_->get_shard().rank; }
int Job::size() const { return world_->get_shard().size; }

LoadOptions to_load_options(const ComputeOptions& options) {
  constexpr std::array kDevices{Device::automatic, Device::cpu, Device::cuda};
  constexpr std::array<std::optional<DType>, 4> kTypes{std::nullopt, DType::f32, DType::f16, DType::bf16};
  require(options.threads.value_or(1) > 0, "ComputeOptions::threads must be positive");
  LoadOptions load_options{.dtype = kTypes.at(static_cast<std::size_t>(options.precision))};
  load_options.rank.device = kDevices.at(static_cast<std::size_t>(options.hardware));
  load_options.rank.dtype = load_options.dtype.value_or(DType::f32);
  load_options.rank.thread_count = options.threads;
  load_options.rank.gpus = options.gpus;
  return load_options;
}

}  // namespace rankwise
