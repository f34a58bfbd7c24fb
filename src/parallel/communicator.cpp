#include "parallel/communicator.hpp"

#include <mpi.h>

#include <chrono>
#include <functional>
#include <span>
#include <thread>
#include <utility>
#include <vector>

#include "core/error.hpp"

namespace rankwise {
namespace {

constexpr int kExchangeTag = 1000;

/// Calls `on_collective` instead of communicating.
class StubCommunicator final : public Communicator {
 public:
  explicit StubCommunicator(std::function<void()> on_collective) : on_collective_(std::move(on_collective)) {}

  void all_reduce(std::uint64_t* /*values*/, Index /*count*/, Reduction /*reduction*/) override { on_collective_(); }
  void exchange(std::span<const Message> /*sends*/, std::span<const Message> /*receives*/) override {
    on_collective_();
  }

 private:
  void sum(void* /*values*/, Index /*count*/, DType /*type*/) override { on_collective_(); }

  std::function<void()> on_collective_;
};

/// Polls `request`, and sleeps between polls after `spin_duration`. A blocking call would spin through its time slice
/// while another process has preempted the peer, and then be preempted in turn.
void wait_for_request(MPI_Request& request, std::chrono::microseconds spin_duration) {
  constexpr std::chrono::microseconds kPollInterval{20};
  const auto spin_deadline = std::chrono::steady_clock::now() + spin_duration;
  for (int is_complete = 0;;) {
    MPI_Test(&request, &is_complete, MPI_STATUS_IGNORE);
    if (is_complete != 0) return;
    if (std::chrono::steady_clock::now() > spin_deadline) std::this_thread::sleep_for(kPollInterval);
  }
}

class MpiCommunicator final : public Communicator {
 public:
  explicit MpiCommunicator(std::optional<std::chrono::microseconds> spin_duration) : spin_duration_(spin_duration) {}

  void all_reduce(std::uint64_t* values, Index count, Reduction reduction) override {
    reduce_in_place(std::span(values, count), MPI_UINT64_T, reduction == Reduction::sum ? MPI_SUM : MPI_MAX);
  }

  void exchange(std::span<const Message> sends, std::span<const Message> receives) override {
    std::vector<MPI_Request> requests;
    const auto start_transfers = [&](std::span<const Message> messages, auto start) {
      for (const auto& [peer, data] : messages) {
        const auto element_size = static_cast<int>(get_element_size(data.type));
        MPI_Datatype rows = MPI_DATATYPE_NULL;
        MPI_Type_vector(static_cast<int>(data.row_count), static_cast<int>(data.column_count) * element_size,
                        static_cast<int>(data.stride) * element_size, MPI_BYTE, &rows);
        MPI_Type_commit(&rows);
        start(data.data, 1, rows, peer, kExchangeTag, MPI_COMM_WORLD, &requests.emplace_back());
        MPI_Type_free(&rows);
      }
    };
    start_transfers(receives, MPI_Irecv);
    start_transfers(sends, MPI_Isend);
    for (MPI_Request& request : requests) {
      if (spin_duration_) {
        wait_for_request(request, *spin_duration_);
      } else {
        MPI_Wait(&request, MPI_STATUS_IGNORE);
      }
    }
  }

  std::string get_troubleshooting_hint() const override {
    return "check that every host has the same MPI, that no firewall separates them, and that "
           "OMPI_MCA_btl_tcp_if_include names a network that connects them";
  }

 private:
  void sum(void* values, Index count, DType type) override {
    require(type == DType::f32, "MPI sums f32, not {}", get_dtype_name(type));
    reduce_in_place(std::span(static_cast<float*>(values), count), MPI_FLOAT, MPI_SUM);
  }

  template <class T>
  void reduce_in_place(std::span<T> values, MPI_Datatype type, MPI_Op operation) {
    const auto count = static_cast<int>(values.size());
    if (!spin_duration_) {
      MPI_Allreduce(MPI_IN_PLACE, values.data(), count, type, operation, MPI_COMM_WORLD);
      return;
    }
    // With MPI_IN_PLACE, Open MPI's nonblocking all-reduce has only a binomial tree, which is slow for large messages.
    send_buffer_.assign_range(std::as_bytes(values));
    MPI_Request request = MPI_REQUEST_NULL;
    MPI_Iallreduce(send_buffer_.data(), values.data(), count, type, operation, MPI_COMM_WORLD, &request);
    wait_for_request(request, *spin_duration_);
  }

  std::optional<std::chrono::microseconds> spin_duration_;
  std::vector<std::byte> send_buffer_;
};

}  // namespace

void Communicator::sum_term(const Partial& partial) {
  const Matrix& values = partial.values_;
  if (const FixedPointSums& sums = partial.sums_; sums.get_word_count() > 0) {
    all_reduce(reinterpret_cast<std::uint64_t*>(sums.data), sums.get_word_count(), Reduction::sum);
  } else if (!values.empty()) {
    sum(values.data, values.row_count * values.stride, values.type);
  }
}

Reduced Communicator::all_reduce(const Partial& partial) {
  const Reduced result(partial.values_, partial.bias_);
  if (partial.gemm_) {
    if (try_gemm_and_sum(*partial.gemm_)) return result;
    partial.backend_->run(*partial.gemm_);
  }
  sum_term(partial);
  partial.round_sums();
  return result;
}

Reduced Communicator::all_reduce_overlapped(const Partial& partial) {
  if (!partial.gemm_ || !get_overlap_model().should_overlap(partial.get_overlap_candidate()))
    return all_reduce(partial);
  constexpr Index kGemmTileRows = 128;
  const Index row_count = partial.values_.row_count;
  const Index middle = round_up(row_count / 2, kGemmTileRows);
  std::vector<PendingRows> halves;
  for (const Range rows : {Range{0, middle}, Range{middle, row_count}}) {
    const Partial half = partial.slice_rows(rows);
    half.backend_->run(*half.gemm_);
    halves.push_back({rows, [half, enqueue_wait = start_concurrently([&] { sum_term(half); })] {
                        enqueue_wait();
                        half.round_sums();
                      }});
  }
  partial.backend_->set_pending_rows(partial.values_, std::move(halves));
  return {partial.values_, partial.bias_};
}

std::unique_ptr<Communicator> make_single_rank_communicator() {
  return std::make_unique<StubCommunicator>([] {});
}

std::unique_ptr<Communicator> make_stub_communicator(Backend& backend) {
  return std::make_unique<StubCommunicator>([&backend] { backend.enqueue_empty_kernel(); });
}

std::unique_ptr<Communicator> make_mpi_communicator(std::optional<std::chrono::microseconds> spin_duration) {
  return std::make_unique<MpiCommunicator>(spin_duration);
}

}  // namespace rankwise
