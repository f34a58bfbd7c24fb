// libpmix is loaded at run time, and may be another major version than its headers. So this file uses only the
// standard's functions and structures, and none of the headers' macros, which call into private symbols.

#include "parallel/pmix_server.hpp"

#include <fmt/ranges.h>
#include <pmix.h>
#include <pmix_server.h>
#include <unistd.h>

#include <array>
#include <cstdint>
#include <cstdlib>
#include <ranges>

#include "core/error.hpp"
#include "core/shared_library.hpp"

namespace rankwise {
namespace {

/// Attributes do not own their strings or arrays. libpmix copies them.
pmix_info_t make_attribute(std::string_view key, const pmix_value_t& value) {
  pmix_info_t attribute{.value = value};
  key.copy(attribute.key, PMIX_MAX_KEYLEN);
  return attribute;
}

pmix_value_t make_string_value(const char* text) { return {PMIX_STRING, {.string = const_cast<char*>(text)}}; }
pmix_value_t make_bool_value(bool flag) { return {PMIX_BOOL, {.flag = flag}}; }
pmix_value_t make_uint16_value(int number) { return {PMIX_UINT16, {.uint16 = static_cast<std::uint16_t>(number)}}; }
pmix_value_t make_uint32_value(int number) { return {PMIX_UINT32, {.uint32 = static_cast<std::uint32_t>(number)}}; }
pmix_value_t make_rank_value(int rank) { return {PMIX_PROC_RANK, {.rank = static_cast<pmix_rank_t>(rank)}}; }

/// The server calls this once all its clients have arrived. There is no other host to exchange data with.
pmix_status_t complete_fence(const pmix_proc_t* /*processes*/, std::size_t /*process_count*/,
                             const pmix_info_t* /*attributes*/, std::size_t /*attribute_count*/, char* /*data*/,
                             std::size_t /*byte_count*/, pmix_modex_cbfunc_t callback, void* callback_data) {
  callback(PMIX_SUCCESS, nullptr, 0, callback_data, nullptr, nullptr);
  return PMIX_SUCCESS;
}

}  // namespace

struct PmixServer::Library {
  SharedLibrary library{"libpmix.so.2"};
  // NOLINTBEGIN(readability-identifier-naming)
  RANKWISE_IMPORT(library, PMIx_Error_string);
  RANKWISE_IMPORT(library, PMIx_server_init);
  RANKWISE_IMPORT(library, PMIx_server_finalize);
  RANKWISE_IMPORT(library, PMIx_server_register_nspace);
  RANKWISE_IMPORT(library, PMIx_server_register_client);
  RANKWISE_IMPORT(library, PMIx_server_setup_fork);
  // NOLINTEND(readability-identifier-naming)

  pmix_server_module_t callbacks{.fence_nb = complete_fence};
  std::array<void*, 64> later_callbacks{};  ///< A newer libpmix reads a longer callback table.

  void check(pmix_status_t status, std::string_view function) const {
    if (status == PMIX_SUCCESS || status == PMIX_OPERATION_SUCCEEDED) return;
    fail("cannot start the ranks: {} returned {}; check that the loopback interface is up, or use mpirun", function,
         PMIx_Error_string(status));
  }
};

PmixServer::PmixServer(int rank_count, const std::filesystem::path& session_directory)
    : library_(std::make_unique<Library>()), namespace_(fmt::format("rankwise-{}", getpid())) {
  setenv("PMIX_MCA_gds", "hash", 1);  // The only data store that all versions share. It creates no files.
  std::array attributes{make_attribute(PMIX_SERVER_TMPDIR, make_string_value(session_directory.c_str())),
                        make_attribute(PMIX_SYSTEM_TMPDIR, make_string_value(session_directory.c_str())),
                        make_attribute(PMIX_SERVER_REMOTE_CONNECTIONS, make_bool_value(false))};
  library_->check(library_->PMIx_server_init(&library_->callbacks, attributes.data(), attributes.size()),
                  "PMIx_server_init");
  register_job(rank_count, session_directory);
}

PmixServer::~PmixServer() { library_->PMIx_server_finalize(); }

void PmixServer::register_job(int rank_count, const std::string& session_directory) const {
  std::array<char, 256> host_name{};
  gethostname(host_name.data(), host_name.size() - 1);
  const std::string peers = fmt::to_string(fmt::join(std::views::iota(0, rank_count), ","));
  std::vector attributes{make_attribute(PMIX_JOBID, make_string_value(namespace_.c_str())),
                         make_attribute(PMIX_NUM_NODES, make_uint32_value(1)),
                         make_attribute(PMIX_JOB_NUM_APPS, make_uint32_value(1)),
                         make_attribute(PMIX_LOCAL_PEERS, make_string_value(peers.c_str())),
                         make_attribute(PMIX_LOCALLDR, make_rank_value(0)),
                         make_attribute(PMIX_TMPDIR, make_string_value(session_directory.c_str())),
                         make_attribute(PMIX_NSDIR, make_string_value(session_directory.c_str())),
                         make_attribute(PMIX_TDIR_RMCLEAN, make_bool_value(true))};
  for (const char* key : {PMIX_UNIV_SIZE, PMIX_JOB_SIZE, PMIX_MAX_PROCS, PMIX_LOCAL_SIZE, PMIX_NODE_SIZE}) {
    attributes.push_back(make_attribute(key, make_uint32_value(rank_count)));
  }

  std::vector<std::vector<pmix_info_t>> rank_attributes(rank_count);
  std::vector<pmix_data_array_t> rank_arrays(rank_count);
  for (int rank = 0; rank < rank_count; ++rank) {
    rank_attributes[rank] = {make_attribute(PMIX_RANK, make_rank_value(rank)),
                             make_attribute(PMIX_LOCAL_RANK, make_uint16_value(rank)),
                             make_attribute(PMIX_NODE_RANK, make_uint16_value(rank)),
                             make_attribute(PMIX_APPNUM, make_uint32_value(0)),
                             make_attribute(PMIX_NODEID, make_uint32_value(0)),
                             make_attribute(PMIX_HOSTNAME, make_string_value(host_name.data()))};
    rank_arrays[rank] = {PMIX_INFO, rank_attributes[rank].size(), rank_attributes[rank].data()};
    attributes.push_back(make_attribute(PMIX_PROC_DATA, {PMIX_DATA_ARRAY, {.darray = &rank_arrays[rank]}}));
  }
  pmix_nspace_t name{};
  namespace_.copy(name, PMIX_MAX_NSLEN);
  library_->check(
      library_->PMIx_server_register_nspace(name, rank_count, attributes.data(), attributes.size(), nullptr, nullptr),
      "PMIx_server_register_nspace");
}

std::vector<std::string> PmixServer::register_rank(int rank) const {
  pmix_proc_t process{.rank = static_cast<pmix_rank_t>(rank)};
  namespace_.copy(process.nspace, PMIX_MAX_NSLEN);
  library_->check(library_->PMIx_server_register_client(&process, geteuid(), getegid(), nullptr, nullptr, nullptr),
                  "PMIx_server_register_client");
  char** entries = nullptr;
  library_->check(library_->PMIx_server_setup_fork(&process, &entries), "PMIx_server_setup_fork");
  std::vector<std::string> environment;
  for (char** entry = entries; *entry != nullptr; ++entry) {
    environment.emplace_back(*entry);
    std::free(*entry);
  }
  std::free(static_cast<void*>(entries));
  return environment;
}

}  // namespace rankwise
