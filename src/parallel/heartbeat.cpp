#include "parallel/heartbeat.hpp"

#include <mpi.h>

#include <array>

#include "parallel/world.hpp"

namespace rankwise {

/// The job's only point-to-point messages. The first carries the host name; all others are empty.
class Heartbeat::Ring {
 public:
  explicit Ring(const World& world)
      : next_((world.get_shard().rank + 1) % world.get_shard().size),
        previous_((world.get_shard().rank + world.get_shard().size - 1) % world.get_shard().size),
        timeout_(world.get_timeout()) {
    HostName host{};
    int length = 0;
    MPI_Get_processor_name(host.data(), &length);
    MPI_Sendrecv(host.data(), length, MPI_CHAR, next_, kHostName, previous_host_.data(), MPI_MAX_PROCESSOR_NAME,
                 MPI_CHAR, previous_, kHostName, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
  }
  Ring(const Ring&) = delete;
  Ring& operator=(const Ring&) = delete;

  /// MPI cannot finalize with a message in flight, so this receives heartbeats until the shutdown message.
  ~Ring() {
    MPI_Request shutdown_request = MPI_REQUEST_NULL;
    MPI_Isend(nullptr, 0, MPI_BYTE, next_, kShutdown, MPI_COMM_WORLD, &shutdown_request);
    while (receive_message(MPI_ANY_TAG) != kShutdown) {
    }
    MPI_Wait(&heartbeat_request_, MPI_STATUS_IGNORE);
    MPI_Wait(&shutdown_request, MPI_STATUS_IGNORE);
  }

  /// Never blocks, even if the next rank is stopped and its queue is full.
  void exchange_heartbeats() {
    int sent = 0;
    MPI_Test(&heartbeat_request_, &sent, MPI_STATUS_IGNORE);
    if (sent != 0) MPI_Isend(nullptr, 0, MPI_BYTE, next_, kHeartbeat, MPI_COMM_WORLD, &heartbeat_request_);

    for (time_since_heartbeat_ += Watchdog::kPollInterval; has_pending_heartbeat(); time_since_heartbeat_ = {}) {
      receive_message(kHeartbeat);
    }
    require(
        time_since_heartbeat_ <= timeout_,
        "rank {} on {} has not responded for {} s; check whether it was stopped, or its host is down or swapping, or "
        "raise --timeout",
        previous_, previous_host_.data(), timeout_.count());
  }

 private:
  enum Tag { kHostName, kHeartbeat, kShutdown };
  using HostName = std::array<char, MPI_MAX_PROCESSOR_NAME>;

  bool has_pending_heartbeat() const {
    int found = 0;
    MPI_Iprobe(previous_, kHeartbeat, MPI_COMM_WORLD, &found, MPI_STATUS_IGNORE);
    return found != 0;
  }

  int receive_message(int tag) const {
    MPI_Status status;
    MPI_Recv(nullptr, 0, MPI_BYTE, previous_, tag, MPI_COMM_WORLD, &status);
    return status.MPI_TAG;
  }

  int next_;
  int previous_;
  Seconds timeout_;
  HostName previous_host_{};
  Seconds time_since_heartbeat_{};
  MPI_Request heartbeat_request_ = MPI_REQUEST_NULL;
};

Heartbeat::Heartbeat(const World& world)
    : ring_(std::make_unique<Ring>(world)), watchdog_(world, [this] { ring_->exchange_heartbeats(); }) {}

Heartbeat::~Heartbeat() = default;

}  // namespace rankwise
