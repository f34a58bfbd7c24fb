#pragma once

#include "engine/loaded_model.hpp"
#include "rankwise/job.hpp"

namespace rankwise {

LoadOptions to_load_options(const ComputeOptions& options);

/// Returns the result of `work`, once every rank has finished it. If it throws on any rank, it throws on all.
template <class Work>
auto run_collectively(const World& world, const Work& work) {
  std::optional<decltype(work())> result;
  world.run_collectively([&] { result.emplace(work()); });
  return std::move(*result);
}

}  // namespace rankwise
