#include "parallel/cpu_quota.hpp"

#include <algorithm>
#include <fstream>
#include <ranges>
#include <string>
#include <vector>

namespace rankwise {
namespace {

std::vector<std::string> split_fields(std::string_view text, char separator) {
  return std::views::split(text, separator) | std::ranges::to<std::vector<std::string>>();
}

bool lists_cpu_controller(std::string_view list) { return std::ranges::contains(split_fields(list, ','), "cpu"); }

/// Returns the process's cgroup in the v2 hierarchy, or in the v1 hierarchy that has the CPU controller.
std::filesystem::path find_cgroup(const std::filesystem::path& process_directory, bool is_v2) {
  std::ifstream file(process_directory / "cgroup");
  // A line is ID:CONTROLLERS:PATH.
  for (std::string id, controllers, path;
       std::getline(file, id, ':') && std::getline(file, controllers, ':') && std::getline(file, path);) {
    if (is_v2 ? controllers.empty() : lists_cpu_controller(controllers)) return path;
  }
  return {};
}

/// Without a limit, v2's quota is "max" and v1's is -1.
std::optional<double> read_cgroup_quota(const std::filesystem::path& directory, bool is_v2) {
  double quota = 0;
  double period = 0;
  if (is_v2) {
    std::ifstream(directory / "cpu.max") >> quota >> period;
  } else {
    std::ifstream(directory / "cpu.cfs_quota_us") >> quota;
    std::ifstream(directory / "cpu.cfs_period_us") >> period;
  }
  return quota > 0 && period > 0 ? std::optional(quota / period) : std::nullopt;
}

}  // namespace

std::optional<double> read_cpu_quota(const std::filesystem::path& process_directory) {
  std::optional<double> min_quota;
  std::ifstream mounts(process_directory / "mountinfo");
  // A line is ID PARENT DEVICE ROOT MOUNT_POINT ... - TYPE SOURCE OPTIONS.
  for (std::string line; std::getline(mounts, line);) {
    const std::vector<std::string> fields = split_fields(line, ' ');
    if (fields.size() < 10) continue;
    const std::string& type = fields[fields.size() - 3];
    const bool is_v2 = type == "cgroup2";
    if (!is_v2 && (type != "cgroup" || !lists_cpu_controller(fields.back()))) continue;

    // In a container, the mount's root is the container's cgroup, and not the hierarchy's root.
    std::filesystem::path directory = fields[4];
    const std::filesystem::path relative = find_cgroup(process_directory, is_v2).lexically_relative(fields[3]);
    if (relative.empty() || *relative.begin() == "..") continue;
    for (const std::filesystem::path& component : "." / relative) {
      directory /= component;
      const std::optional<double> quota = read_cgroup_quota(directory, is_v2);
      if (quota && (!min_quota || quota < min_quota)) min_quota = quota;
    }
  }
  return min_quota;
}

}  // namespace rankwise
