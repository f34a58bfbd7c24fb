#pragma once

#include <functional>
#include <map>
#include <utility>

#include "engine/step.hpp"
#include "kernels/backend.hpp"

namespace rankwise {

/// The CUDA graphs of one stage of a step, by shape.
class GraphCache {
 public:
  GraphCache(Backend& backend, bool is_enabled) : backend_(backend), is_enabled_(is_enabled) {}

  /// Calls `enqueue`, or replays its graph. What it enqueues must depend only on `shape`.
  void run(const StepShape& shape, std::function<void()> enqueue) {
    if (!is_enabled_ || !shape.is_capturable()) return enqueue();
    // A shape's first run is not captured, because libraries initialize themselves during it.
    const auto [entry, is_new] = graphs_.try_emplace(shape);
    if (is_new) return enqueue();
    if (!entry->second) entry->second = backend_.capture_graph(std::move(enqueue));
    entry->second();
  }

  void clear() { graphs_.clear(); }

 private:
  Backend& backend_;
  bool is_enabled_;
  std::map<StepShape, std::function<void()>> graphs_;  ///< Empty for a shape that has run only once.
};

}  // namespace rankwise
