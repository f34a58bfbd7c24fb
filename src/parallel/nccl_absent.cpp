// Replaces the NCCL and direct communicators in a build without CUDA.

#include "core/error.hpp"
#include "kernels/cuda/cuda_backend.hpp"
#include "parallel/communicator.hpp"
#include "parallel/peer_access.hpp"

namespace rankwise {

std::unique_ptr<Communicator> make_nccl_communicator(const World& /*world*/, CudaBackend& /*backend*/,
                                                     bool /*gpus_are_shared*/, OverlapMode /*overlap*/) {
  fail("this build has no NCCL; install the CUDA Toolkit and NCCL, and build again");
}

std::string get_nccl_version() { return {}; }

std::unique_ptr<Communicator> add_direct_all_reduce(const World& /*world*/, CudaBackend& /*backend*/,
                                                    AllReduceKind /*kind*/, std::unique_ptr<Communicator> nccl) {
  return nccl;
}

std::vector<PeerAccess> test_peer_access(const World& world, const std::string& /*gpu_uuid*/) {
  return {static_cast<std::size_t>(world.get_host_shard().size), PeerAccess::unavailable};
}

std::unique_ptr<Communicator> make_loopback_communicator(CudaBackend& backend, int /*size*/) {
  return make_stub_communicator(backend);
}

}  // namespace rankwise
