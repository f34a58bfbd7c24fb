#pragma once

#include <filesystem>
#include <optional>

namespace rankwise {

/// Returns the smallest CPU quota of a process's cgroup and its ancestors, in CPUs, under cgroup v1 or v2.
std::optional<double> read_cpu_quota(const std::filesystem::path& process_directory = "/proc/self");

}  // namespace rankwise
