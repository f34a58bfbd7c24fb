#include "parallel/affinity.hpp"

#include <hwloc.h>

#include <algorithm>
#include <cmath>
#include <cstdlib>
#include <memory>
#include <string>
#include <vector>

#include "core/log.hpp"
#include "parallel/cpu_quota.hpp"

namespace rankwise {
namespace {

/// The cores of this host that the job may use, in an order that keeps adjacent cores together.
class Topology {
 public:
  Topology() {
    hwloc_topology_t topology = nullptr;
    require(hwloc_topology_init(&topology) == 0, "hwloc cannot start");
    topology_.reset(topology);
    // This component visits every processor, which is slow and adds nothing here.
    hwloc_topology_set_components(topology, HWLOC_TOPOLOGY_COMPONENTS_FLAG_BLACKLIST, "x86");
    require(hwloc_topology_load(topology) == 0 && hwloc_get_cpubind(topology, bound_.get(), HWLOC_CPUBIND_THREAD) == 0,
            "hwloc cannot read this host's processors");
    const int depth = hwloc_get_type_or_below_depth(topology, HWLOC_OBJ_CORE);
    for (unsigned i = 0; i < hwloc_get_nbobjs_by_depth(topology, depth); ++i) {
      cores_.push_back(hwloc_get_obj_by_depth(topology, depth, i)->cpuset);
    }
  }

  /// Returns one character for each core: '1' if this process may run on it.
  std::string get_binding() const {
    std::string mask;
    for (const auto* core : cores_) mask += hwloc_bitmap_intersects(core, bound_.get()) != 0 ? '1' : '0';
    return mask;
  }

  /// Binds this thread to `shard`'s partition of the cores in `get_binding()`.
  void restrict_binding(Shard shard) {
    std::erase_if(cores_, [&](const auto* core) { return hwloc_bitmap_intersects(core, bound_.get()) == 0; });
    const Range local_cores = partition_units(shard, std::ssize(cores_));
    for (Index i = 0; i < std::ssize(cores_); ++i) {
      if (!local_cores.contains(i)) hwloc_bitmap_andnot(bound_.get(), bound_.get(), cores_[i]);
    }
    hwloc_set_cpubind(topology_.get(), bound_.get(), HWLOC_CPUBIND_THREAD);
  }

 private:
  std::unique_ptr<hwloc_topology, void (*)(hwloc_topology_t)> topology_{nullptr, &hwloc_topology_destroy};
  std::unique_ptr<hwloc_bitmap_s, void (*)(hwloc_bitmap_t)> bound_{hwloc_bitmap_alloc(), &hwloc_bitmap_free};
  std::vector<hwloc_const_cpuset_t> cores_;
};

}  // namespace

std::string get_core_binding() { return Topology().get_binding(); }

CoreAssignment assign_cores(const World& world, std::optional<int> requested_thread_count, bool may_bind) {
  Topology topology;
  const std::string local_binding = topology.get_binding();
  const std::vector<std::string> bindings = world.all_gather_on_host(local_binding);

  double core_fractions = 0;
  Index idle_core_count = 0;
  for (std::size_t core = 0; core < local_binding.size(); ++core) {
    const Index rank_count = std::ranges::count_if(
        bindings, [&](const std::string& other) { return other.size() > core && other[core] == '1'; });
    if (local_binding[core] == '1') core_fractions += 1.0 / static_cast<double>(rank_count);
    if (rank_count == 0) ++idle_core_count;
  }
  const auto core_count = static_cast<int>(core_fractions + 1e-6);

  if (may_bind && idle_core_count > 0 && world.is_root() && std::getenv("OMPI_MCA_orte_bound_at_launch") != nullptr) {
    log_warning(fmt::format("mpirun's binding leaves {} of {} cores idle; give it --bind-to none, or use --tp",
                            idle_core_count, local_binding.size()));
  }
  bool is_exclusive = core_count == std::ranges::count(local_binding, '1');
  if (may_bind && core_count > 0 && std::ranges::count(bindings, local_binding) == std::ssize(bindings)) {
    topology.restrict_binding(world.get_host_shard());
    is_exclusive = true;
  }

  int max_thread_count = core_count;
  if (const std::optional<double> quota = read_cpu_quota()) {
    max_thread_count = std::min(core_count, static_cast<int>(std::ceil(*quota)) / world.get_host_shard().size);
  }
  const int thread_count = requested_thread_count.value_or(std::max(1, max_thread_count));
  return {thread_count, world.all_reduce_max(thread_count > core_count ? 1 : 0) == 1, is_exclusive};
}

}  // namespace rankwise
