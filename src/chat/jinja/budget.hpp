#pragma once

#include <utility>

#include "core/error.hpp"
#include "core/range.hpp"

namespace rankwise::jinja {

/// Limits the time and memory of this thread's template operations during the object's lifetime. One unit is a
/// character read or written, or four bytes allocated.
class Budget {
 public:
  static constexpr Index kCapacity = 100'000'000;
  static constexpr Index kStepCost = 16;  ///< The cost of evaluating a node, or of constructing a value.

  Budget() : outer_remaining_(std::exchange(remaining, kCapacity)) {}
  Budget(const Budget&) = delete;
  Budget& operator=(const Budget&) = delete;
  ~Budget() { remaining = outer_remaining_; }

  /// Charges `count * cost` units, or throws if they exceed the remainder. Call it before doing the work.
  static void charge(Index count, Index cost = 1) {
    require(cost == 0 || count <= remaining / cost, "it takes too much time or memory; is the conversation too long?");
    remaining -= count * cost;
  }

 private:
  static inline thread_local Index remaining = 0;
  Index outer_remaining_;
};

/// Counts one level of recursion, and throws at `limit` to prevent a stack overflow.
class DepthGuard {
 public:
  DepthGuard(int& depth, int limit) : depth_(depth) {
    require(depth < limit, "it is nested over {} deep", limit);
    ++depth_;
  }
  DepthGuard(const DepthGuard&) = delete;
  DepthGuard& operator=(const DepthGuard&) = delete;
  ~DepthGuard() { --depth_; }

 private:
  int& depth_;
};

/// Rethrows `error` with the template's line number.
[[noreturn]] inline void fail_at_line(int line, const Error& error) {
  fail("the chat template, line {}: {}", line, error.what());
}

}  // namespace rankwise::jinja
