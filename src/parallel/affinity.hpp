#pragma once

#include <optional>

#include "parallel/world.hpp"

namespace rankwise {

struct CoreAssignment {
  int thread_count = 1;
  bool is_oversubscribed = false;  ///< Some rank of the job has more threads than physical cores.
  bool is_exclusive = false;       ///< No other rank can run on this rank's cores.
};

/// Divides the physical cores among the ranks that are bound to them. Collective. The thread count is
/// `requested_thread_count`, or else this rank's part of the cores and of the cgroup's CPU quota, and at least 1.
/// With `may_bind`, it also binds unbound ranks to adjacent cores of their own, and warns if mpirun leaves cores idle.
CoreAssignment assign_cores(const World& world, std::optional<int> requested_thread_count, bool may_bind);

/// Returns a character for each physical core of this host: '1' where this rank may run.
std::string get_core_binding();

}  // namespace rankwise
