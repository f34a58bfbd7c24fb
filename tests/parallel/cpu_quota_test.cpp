#include "parallel/cpu_quota.hpp"

#include <catch2/catch_test_macros.hpp>

#include "core/temporary_directory.hpp"
#include "support/tiny_model.hpp"

namespace rankwise::testing {
namespace {

/// A directory that holds both a process's /proc files and the cgroup mounts that they name.
class FakeCgroups {
 protected:
  void write_entry(const std::string& name, std::string_view text) const {
    std::filesystem::create_directories((directory_.get_path() / name).parent_path());
    write_file(directory_.get_path() / name, text);
  }
  std::string make_mount_line(std::string_view root, std::string_view name, std::string_view description) const {
    return fmt::format("30 20 0:26 {} {}/{} rw shared:4 - {}\n", root, directory_.get_path().string(), name,
                       description);
  }
  std::optional<double> read_quota() const { return read_cpu_quota(directory_.get_path()); }

 private:
  TemporaryDirectory directory_;
};

TEST_CASE_METHOD(FakeCgroups, "the CPU quota under cgroup v2 is the smallest of the cgroup and its ancestors") {
  CHECK_FALSE(read_quota());
  write_entry("mountinfo", make_mount_line("/", "unified", "cgroup2 cgroup2 rw"));
  write_entry("cgroup", "0::/pod/job\n");
  write_entry("unified/pod/job/cpu.max", "max 100000\n");
  write_entry("unified/other/cpu.max", "1000 100000\n");
  CHECK_FALSE(read_quota());
  write_entry("unified/pod/cpu.max", "250000 100000\n");
  CHECK(read_quota() == 2.5);
  write_entry("unified/pod/job/cpu.max", "200000 50000\n");
  CHECK(read_quota() == 2.5);

  write_entry("cgroup", "0::/\n");
  write_entry("unified/cpu.max", "300000 100000\n");
  CHECK(read_quota() == 3);
}

TEST_CASE_METHOD(FakeCgroups, "the CPU quota under cgroup v1 is found in a container's mount") {
  write_entry("mountinfo", make_mount_line("/docker/a", "cpuset", "cgroup cgroup rw,cpuset") +
                               make_mount_line("/docker/a", "cpu,cpuacct", "cgroup cgroup rw,cpu,cpuacct"));
  write_entry("cgroup", "3:cpuset:/elsewhere\n2:cpu,cpuacct:/docker/a\n0::/\n");
  write_entry("cpu,cpuacct/cpu.cfs_period_us", "100000\n");
  write_entry("cpu,cpuacct/cpu.cfs_quota_us", "-1\n");
  CHECK_FALSE(read_quota());
  write_entry("cpu,cpuacct/cpu.cfs_quota_us", "50000\n");
  CHECK(read_quota() == 0.5);
}

}  // namespace
}  // namespace rankwise::testing
