#include <fcntl.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

#include <catch2/catch_test_macros.hpp>
#include <catch2/generators/catch_generators.hpp>
#include <catch2/matchers/catch_matchers_string.hpp>
#include <csignal>
#include <cstdarg>
#include <fstream>
#include <set>

#include "core/files.hpp"
#include "core/temporary_directory.hpp"

namespace {

bool simulates_nfs = false;

}  // namespace

// These override the C library's functions in this program. NFS supports neither O_TMPFILE nor RENAME_NOREPLACE.
// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name)
extern "C" int open(const char* path, int flags, ...) {
  const bool is_unnamed = (flags & O_TMPFILE) == O_TMPFILE;
  std::va_list arguments;
  va_start(arguments, flags);
  const mode_t mode = is_unnamed || (flags & O_CREAT) != 0 ? va_arg(arguments, mode_t) : 0;
  va_end(arguments);
  if (!simulates_nfs || !is_unnamed) return openat(AT_FDCWD, path, flags, mode);
  errno = EOPNOTSUPP;
  return -1;
}

extern "C" int renameat2(int source_directory, const char* source, int target_directory, const char* target,
                         unsigned flags) noexcept {
  if (!simulates_nfs) {
    return static_cast<int>(syscall(SYS_renameat2, source_directory, source, target_directory, target, flags));
  }
  errno = EINVAL;
  return -1;
}
// NOLINTEND(readability-inconsistent-declaration-parameter-name)

namespace rankwise {
namespace {

using Contents = std::multiset<std::string>;

Contents read_all_files(const TemporaryDirectory& directory) {
  Contents contents;
  for (const std::filesystem::path& file : std::filesystem::directory_iterator(directory.get_path())) {
    contents.insert(read_file(file));
  }
  return contents;
}

TEST_CASE("an output file appears only on commit, and does not replace a file created in the meantime") {
  simulates_nfs = GENERATE(true, false);
  const TemporaryDirectory directory;
  const std::filesystem::path path = directory.get_path() / "output";
  {
    OutputFile file(path, false);
    file.write("result");
    CHECK_FALSE(std::filesystem::exists(path));
    SECTION("commit") { file.commit(); }
    SECTION("conflict") {
      std::ofstream(path) << "other";
      CHECK_THROWS_WITH(file.commit(), Catch::Matchers::ContainsSubstring("was not overwritten; the output is in"));
      CHECK(read_file(path) == "other");
      std::filesystem::remove(path);
    }
  }
  OutputFile(directory.get_path() / "abandoned", false).write("partial");
  CHECK(read_all_files(directory) == Contents{"result"});
}

TEST_CASE("a termination signal leaves no partial file, and keeps the file that was to be replaced") {
  simulates_nfs = GENERATE(true, false);
  const int signal = GENERATE(SIGHUP, SIGINT, SIGTERM);
  const TemporaryDirectory directory;
  write_text(directory.get_path() / "output", "previous");
  const pid_t child = fork();
  if (child == 0) {
    std::signal(signal, SIG_DFL);
    OutputFile file(directory.get_path() / "output", true);
    file.write("partial");
    std::raise(signal);
    _exit(0);
  }
  int status = 0;
  REQUIRE(waitpid(child, &status, 0) == child);
  CHECK((WIFSIGNALED(status) && WTERMSIG(status) == signal));
  CHECK(read_all_files(directory) == Contents{"previous"});
}

}  // namespace
}  // namespace rankwise
