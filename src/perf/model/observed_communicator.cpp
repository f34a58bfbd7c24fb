#include "perf/model/observed_communicator.hpp"

#include <utility>

namespace rankwise {
namespace {

class ObservedCommunicator final : public Communicator {
 public:
  ObservedCommunicator(std::shared_ptr<Communicator> inner, Backend& backend)
      : inner_(std::move(inner)), observer_(backend.get_observer()) {}

  void all_reduce(std::uint64_t* values, Index count, Reduction reduction) override {
    run_observed(count * Index{sizeof(*values)}, [&] { inner_->all_reduce(values, count, reduction); });
  }
  void exchange(std::span<const Message> sends, std::span<const Message> receives) override {
    Index bytes = 0;
    for (const auto& [peer, data] : sends) bytes += data.row_count * data.column_count * get_element_size(data.type);
    run_observed(bytes, [&] { inner_->exchange(sends, receives); });
  }
  /// An observer sees the GEMM and the all-reduce separately.
  bool try_gemm_and_sum(const LinearOp& op) override { return !observer_ && inner_->try_gemm_and_sum(op); }
  OverlapModel get_overlap_model() const override { return observer_ ? OverlapModel{} : inner_->get_overlap_model(); }
  std::function<void()> start_concurrently(const std::function<void()>& collective) override {
    return inner_->start_concurrently(collective);
  }
  Communicator* get_fallback() const override { return inner_->get_fallback(); }
  Index get_max_message_bytes() const override { return inner_->get_max_message_bytes(); }
  std::string get_troubleshooting_hint() const override { return inner_->get_troubleshooting_hint(); }

 private:
  void sum(void* values, Index count, DType type) override {
    run_observed(count * get_element_size(type), [&] { inner_->all_reduce(Partial({values, type, 1, count, count})); });
  }

  void run_observed(Index bytes, const auto& enqueue) const {
    if (observer_) {
      observer_->observe_collective(bytes, enqueue);
    } else {
      enqueue();
    }
  }

  std::shared_ptr<Communicator> inner_;
  const std::unique_ptr<Observer>& observer_;
};

}  // namespace

void observe_collectives(Rank& rank) {
  if (rank.shard.size == 1 || dynamic_cast<ObservedCommunicator*>(rank.communicator.get()) != nullptr) return;
  rank.communicator = std::make_unique<ObservedCommunicator>(std::move(rank.communicator), *rank.backend);
}

}  // namespace rankwise
