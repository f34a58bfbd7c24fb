// NCCL between the emulated GPUs of several processes, over MPI. Each call is one command of its stream.

#include <mpi.h>
#include <nccl.h>

#include <algorithm>
#include <cstring>
#include <thread>

#include "emulator/device.hpp"

/// Runs the device in the background, because a peer may wait for this rank's kernels while its host waits in MPI.
struct ncclComm {  // NOLINT(readability-identifier-naming): NCCL's name.
  int size;
  std::jthread device_thread{[](const std::stop_token& stop) {
    for (; !stop.stop_requested(); std::this_thread::sleep_for(std::chrono::milliseconds(1))) {
      rankwise::emulator::synchronize_device();
    }
  }};
};

namespace rankwise::emulator {
namespace {

constexpr int kNcclTag = 2000;

struct Transfer {
  bool is_send;
  void* data;
  std::size_t bytes;
  int peer;
};

struct Group {
  std::vector<Transfer> transfers;
  cudaStream_t stream = nullptr;
};

thread_local Group open_group;

std::size_t get_element_bytes(ncclDataType_t type) {
  switch (type) {
    case ncclInt8: return 1;
    case ncclFloat16:
    case ncclBfloat16: return 2;
    case ncclFloat32: return 4;
    case ncclUint64: return 8;
  }
  std::unreachable();
}

/// Enqueues `transfers`, which run concurrently. A graph may replay the command.
void enqueue_transfers(cudaStream_t stream, const std::vector<Transfer>& transfers) {
  const auto poll = [transfers, requests = std::make_shared<std::vector<MPI_Request>>()] {
    if (requests->empty()) {
      for (const auto& [is_send, data, bytes, peer] : transfers) {
        const auto count = static_cast<int>(bytes);
        if (is_send) {
          MPI_Isend(data, count, MPI_BYTE, peer, kNcclTag, MPI_COMM_WORLD, &requests->emplace_back());
        } else {
          MPI_Irecv(data, count, MPI_BYTE, peer, kNcclTag, MPI_COMM_WORLD, &requests->emplace_back());
        }
      }
    }
    int is_complete = 0;
    MPI_Testall(static_cast<int>(requests->size()), requests->data(), &is_complete, MPI_STATUSES_IGNORE);
    if (is_complete != 0) requests->clear();
    return is_complete != 0;
  };
  enqueue_command(stream, PolledCommand{poll});
}

/// `terms` holds each rank's `count` values. Like a ring, this rounds after each addition.
template <class T>
void reduce_terms(const std::vector<std::byte>& terms, std::size_t count, ncclRedOp_t reduction, void* output) {
  const auto* const values = reinterpret_cast<const T*>(terms.data());
  auto* const results = static_cast<T*>(output);
  std::copy_n(values, count, results);
  for (std::size_t i = count; i < terms.size() / sizeof(T); ++i) {
    T& result = results[i % count];
    result = reduction == ncclSum ? static_cast<T>(result + values[i]) : std::max(result, values[i]);
  }
}

}  // namespace
}  // namespace rankwise::emulator

namespace emulator = rankwise::emulator;

ncclResult_t ncclGetVersion(int* version) {
  *version = 0;
  return ncclSuccess;
}

ncclResult_t ncclGetUniqueId(ncclUniqueId* /*id*/) { return ncclSuccess; }

ncclResult_t ncclCommInitRank(ncclComm_t* communicator, int size, ncclUniqueId /*id*/, int /*rank*/) {
  *communicator = new ncclComm{size};
  return ncclSuccess;
}

ncclResult_t ncclCommAbort(ncclComm_t communicator) {
  delete communicator;
  return ncclSuccess;
}

ncclResult_t ncclCommGetAsyncError(ncclComm_t /*communicator*/, ncclResult_t* state) { return *state = ncclSuccess; }

ncclResult_t ncclAllReduce(const void* input, void* output, std::size_t count, ncclDataType_t type,
                           ncclRedOp_t reduction, ncclComm_t communicator, cudaStream_t stream) {
  const std::size_t bytes = count * emulator::get_element_bytes(type);
  const auto terms = std::make_shared<std::vector<std::byte>>(bytes * communicator->size);
  std::vector<emulator::Transfer> transfers;
  for (int peer = 0; peer < communicator->size; ++peer) {
    transfers.push_back({false, terms->data() + peer * bytes, bytes, peer});
    transfers.push_back({true, const_cast<void*>(input), bytes, peer});
  }
  emulator::enqueue_transfers(stream, transfers);
  emulator::enqueue_command(stream, [=] {
    if (type == ncclUint64) return emulator::reduce_terms<std::uint64_t>(*terms, count, reduction, output);
    if (type == ncclFloat16) return emulator::reduce_terms<_Float16>(*terms, count, reduction, output);
    if (type == ncclBfloat16) return emulator::reduce_terms<__bf16>(*terms, count, reduction, output);
    emulator::reduce_terms<float>(*terms, count, reduction, output);
  });
  return ncclSuccess;
}

ncclResult_t ncclGroupStart() { return ncclSuccess; }

ncclResult_t ncclGroupEnd() {
  auto [transfers, stream] = std::exchange(emulator::open_group, {});
  if (!transfers.empty()) emulator::enqueue_transfers(stream, transfers);
  return ncclSuccess;
}

ncclResult_t ncclSend(const void* source, std::size_t count, ncclDataType_t type, int peer, ncclComm_t /*communicator*/,
                      cudaStream_t stream) {
  emulator::open_group.stream = stream;
  emulator::open_group.transfers.push_back(
      {true, const_cast<void*>(source), count * emulator::get_element_bytes(type), peer});
  return ncclSuccess;
}

ncclResult_t ncclRecv(void* target, std::size_t count, ncclDataType_t type, int peer, ncclComm_t /*communicator*/,
                      cudaStream_t stream) {
  emulator::open_group.stream = stream;
  emulator::open_group.transfers.push_back({false, target, count * emulator::get_element_bytes(type), peer});
  return ncclSuccess;
}

const char* ncclGetErrorString(ncclResult_t /*result*/) { return "no error"; }

const char* ncclGetLastError(ncclComm_t /*communicator*/) { return ""; }
