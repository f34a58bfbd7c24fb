#include "diagnostics/all_reduce_check.hpp"

#include <algorithm>
#include <array>
#include <chrono>
#include <ranges>

#include "kernels/ops/sampling_math.hpp"
#include "kernels/transfer.hpp"

namespace rankwise {
namespace {

constexpr std::array<Index, 5> kMessageBytes{1 << 10, 8 << 10, 32 << 10, 1 << 20, 8 << 20};
/// The direct all-reduce accepts this size at every rank count, and may pass larger messages to NCCL.
constexpr Index kMaxDirectBytes = 32 << 10;

class AllReduceProbe {
 public:
  AllReduceProbe(const World& world, Backend& backend, Communicator& communicator, Index message_bytes)
      : world_(world),
        backend_(backend),
        communicator_(communicator),
        message_(backend.make_matrix(1, message_bytes / get_element_size(backend.get_activation_type()))) {}

  /// Two ranks contribute a small integer to each value, so the sum is exact in any dtype and any order.
  bool is_float_sum_correct() const {
    const Shard shard = world_.get_shard();
    std::vector<float> terms(message_.view.column_count);
    std::vector<float> expected(terms.size());
    for (Index i = 0; i < std::ssize(terms); ++i) {
      const auto first = static_cast<float>(1 + i % 101);
      const auto second = static_cast<float>(1 + i % 23);
      terms[i] = (i % shard.size == shard.rank ? first : 0) + ((i + 1) % shard.size == shard.rank ? second : 0);
      expected[i] = first + second;
    }
    upload_matrix(backend_, terms, message_.view);
    return download_matrix(backend_, communicator_.all_reduce(Partial(message_.view)).get_values()) == expected;
  }

  /// Rank r contributes r + 1 times a random word. Sums wrap around.
  bool is_integer_sum_correct() const {
    const Shard shard = world_.get_shard();
    const Index bytes = message_.view.get_byte_count();
    const auto make_words = [&](std::uint64_t factor) {
      std::vector<std::uint64_t> words(bytes / sizeof(std::uint64_t));
      for (std::size_t i = 0; i < words.size(); ++i) words[i] = factor * generate_random_bits(bytes, i);
      return words;
    };
    std::vector<std::uint64_t> words = make_words(shard.rank + 1);
    backend_.copy(message_.view.data, words.data(), bytes);
    communicator_.all_reduce(get_data<std::uint64_t>(message_.memory), std::ssize(words), Reduction::sum);
    backend_.copy(words.data(), message_.view.data, bytes);
    backend_.synchronize();
    return words == make_words(shard.size * (shard.size + 1) / 2);
  }

  Seconds measure_latency() const {
    constexpr Seconds kTargetDuration{0.02};
    upload_matrix(backend_, std::vector<float>(message_.view.column_count), message_.view);
    const double call_count = kTargetDuration / measure_mean_time(1);
    return measure_mean_time(static_cast<int>(std::clamp(call_count, 1.0, 100.0)));
  }

 private:
  /// Returns the slowest rank's mean.
  Seconds measure_mean_time(int call_count) const {
    backend_.synchronize();
    world_.all_reduce_min(0);  // A barrier.
    const auto start = std::chrono::steady_clock::now();
    for (int i = 0; i < call_count; ++i) communicator_.all_reduce(Partial(message_.view));
    backend_.synchronize();
    return world_.all_reduce_max_duration(std::chrono::steady_clock::now() - start) / call_count;
  }

  const World& world_;
  Backend& backend_;
  Communicator& communicator_;
  OwnedMatrix message_;
};

AllReduceCheck check_all_reduce(const World& world, Backend& backend, Communicator& communicator,
                                const std::string& implementation, Index message_bytes) {
  AllReduceCheck check{implementation, message_bytes};
  world.abort_on_error([&] {
    const Watchdog deadline =
        Watchdog::make_deadline(world, fmt::format("the {} all-reduce of {} bytes", implementation, message_bytes),
                                communicator.get_troubleshooting_hint());
    const AllReduceProbe probe(world, backend, communicator, message_bytes);
    const bool is_float_correct = probe.is_float_sum_correct();
    const bool is_correct = probe.is_integer_sum_correct() && is_float_correct;
    for (const auto& [rank, status] : std::views::enumerate(world.all_gather(is_correct ? "" : "wrong"))) {
      if (!status.empty()) check.wrong_ranks.push_back(static_cast<int>(rank));
    }
    check.latency = probe.measure_latency();
  });
  return check;
}

}  // namespace

std::vector<AllReduceCheck> check_all_reduces(const World& world, const Rank& rank) {
  if (world.get_shard().size == 1) return {};
  std::vector<AllReduceCheck> checks;
  checks.reserve(2 * kMessageBytes.size());
  Communicator* const fallback = rank.communicator->get_fallback();
  for (const Index bytes : kMessageBytes) {
    checks.push_back(check_all_reduce(world, *rank.backend, fallback != nullptr ? *fallback : *rank.communicator,
                                      rank.gpu_uuid.empty() ? "mpi" : "nccl", bytes));
  }
  for (const Index bytes : kMessageBytes) {
    if (fallback == nullptr || bytes > kMaxDirectBytes) break;
    checks.push_back(check_all_reduce(world, *rank.backend, *rank.communicator, "direct", bytes));
  }
  return checks;
}

}  // namespace rankwise
