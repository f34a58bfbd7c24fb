// The direct all-reduce against sums that the host computes. RANKWISE_ALL_REDUCE_ROUNDS sets the number of rounds.

#include "kernels/cuda/direct_all_reduce.hpp"

#include <barrier>
#include <catch2/matchers/catch_matchers_string.hpp>
#include <cmath>
#include <cstring>
#include <future>
#include <random>
#include <ranges>
#include <thread>

#include "support/backends.hpp"
#include "support/ranks.hpp"

namespace rankwise::testing {
namespace {

using cuda::DirectAllReduce;

constexpr Index kPoolWords = 4096;
constexpr Index kMaxBytes = kPoolWords * 8;
constexpr Index kGemmRows = 64;
constexpr Index kGemmColumns = 200;
constexpr int kRoundsPerFence = 5;
constexpr int kKindCount = 10;
constexpr Seconds kTimeout{20};

int get_round_count(int default_count) {
  const char* const text = std::getenv("RANKWISE_ALL_REDUCE_ROUNDS");
  return text != nullptr ? std::stoi(text) : default_count;
}

/// One rank's operands. Every rank generates every rank's, to compute the expected results.
struct Operands {
  explicit Operands(int rank) : input_size(std::array<Index, 4>{72, 1096, 0, 200}.at(rank % 4)) {
    std::mt19937_64 random(rank);
    // Random bits include NaNs, infinities and subnormals of every type. These are what a sentinel could be.
    constexpr std::array<std::uint64_t, 5> kSpecial{0, ~0ULL, 1ULL << 63, ~0ULL >> 1, 0x8000'8000'8000'8000};
    for (std::uint64_t& word : pool) word = random() % 4 == 0 ? kSpecial.at(random() % kSpecial.size()) : random();
    const auto draw = [&] { return static_cast<__bf16>(static_cast<float>(random() % 9) - 4); };
    std::generate_n(std::back_inserter(input), kGemmRows * input_size, draw);
    std::generate_n(std::back_inserter(weight), kGemmColumns * input_size, draw);
    const std::vector<float> x(input.begin(), input.end());
    const std::vector<float> w(weight.begin(), weight.end());
    for (Index i = 0; i < kGemmRows * kGemmColumns; ++i) {
      float sum = 0;  // Of small integers, so it is exact in any order.
      for (Index k = 0; k < input_size; ++k) {
        sum += x[i / kGemmColumns * input_size + k] * w[i % kGemmColumns * input_size + k];
      }
      gemm_output.push_back(static_cast<__bf16>(sum));
    }
  }

  Index input_size;  ///< Ranks differ in it, so some split K, and one has an empty shard and no fused kernel.
  std::vector<std::uint64_t> pool = std::vector<std::uint64_t>(kPoolWords);
  std::vector<__bf16> input, weight, gemm_output;
};

/// Runs one rank's rounds. All ranks draw the same messages.
class RankDriver {
 public:
  RankDriver(CudaBackend& backend, int rank, int size)
      : backend_(backend),
        rank_(rank),
        message_(backend.allocate(kMaxBytes)),
        results_(backend.allocate_staging(kRoundsPerFence * kMaxBytes)) {
    for (int i = 0; i < size; ++i) operands_.emplace_back(i);
    Operands& local_operands = operands_[rank];
    pool_ = backend.upload<std::uint64_t>(local_operands.pool);
    input_ = backend.upload<__bf16>(local_operands.input);
    const Index input_size = local_operands.input_size;
    const auto rows = std::views::iota(0, int{kGemmColumns}) | std::ranges::to<std::vector>();
    if (rank % 3 == 1) {
      const auto encode = [](__bf16 value) { return static_cast<std::byte>(static_cast<int>(value) + 8); };
      weight_ = backend.make_weight(kGemmColumns, input_size, {WeightEncoding::int4});
      weight_->write_quantized_rows(
          {local_operands.weight | std::views::transform(encode) | std::ranges::to<std::vector>(),
           std::vector(kGemmColumns, 1.0F)},
          rows);
    } else {
      weight_ = backend.make_weight(kGemmColumns, input_size);
      weight_->write_rows({local_operands.weight.data(), DType::bf16, kGemmColumns, input_size, input_size}, rows);
    }
  }

  /// Returns the number of rounds whose result is wrong.
  int run_rounds(DirectAllReduce& all_reduce, int round_count) {
    std::mt19937 shared_random(round_count);
    std::mt19937 delay_random(rank_);
    int failure_count = 0;
    for (int first = 0; first < round_count; first += kRoundsPerFence) {
      std::vector<std::function<bool(const std::byte*)>> checks;
      for (int i = 0; i < kRoundsPerFence; ++i) {
        if (delay_random() % 64 == 0) std::this_thread::sleep_for(std::chrono::microseconds(delay_random() % 300));
        checks.push_back(enqueue_round(all_reduce, (first + i) % kKindCount, shared_random));
        backend_.copy(results_.get() + i * kMaxBytes, message_.get(), message_bytes_);
      }
      backend_.synchronize();
      for (int i = 0; i < kRoundsPerFence; ++i) failure_count += checks[i](results_.get() + i * kMaxBytes) ? 0 : 1;
    }
    return failure_count;
  }

 private:
  std::function<bool(const std::byte*)> enqueue_round(DirectAllReduce& all_reduce, int kind, std::mt19937& random) {
    const auto draw = [&](Index first, Index last) {
      return std::uniform_int_distribution<Index>(first, last)(random);
    };
    if (kind % 2 == 1) {
      constexpr std::array<Index, 6> kRowBounds{0, 1, 8, 16, 32, kGemmRows};  // Each range has its own kernel.
      return enqueue_gemm(all_reduce, draw(kRowBounds.at(kind / 2) + 1, kRowBounds.at(kind / 2 + 1)));
    }
    const Index count = draw(1, Index{1} << draw(0, 12));
    const Index first = draw(0, kPoolWords - count);
    message_bytes_ = 8 * count;
    backend_.copy(message_.get(), get_data<std::uint64_t>(pool_) + first, message_bytes_);
    const auto get_terms = [first](const Operands& operands) -> const void* { return &operands.pool[first]; };
    if (kind == 0) return enqueue_sum<float>(all_reduce, DType::f32, get_terms);
    if (kind == 2) return enqueue_sum<_Float16>(all_reduce, DType::f16, get_terms);
    if (kind == 4) return enqueue_sum<__bf16>(all_reduce, DType::bf16, get_terms);
    const bool is_max = kind == 6;
    all_reduce.reduce_integers(get_data<std::uint64_t>(message_), count, is_max);
    return [=, this](const std::byte* result) {
      std::vector<std::uint64_t> expected(count);
      for (const Operands& operands : operands_) {
        for (Index i = 0; i < count; ++i) {
          const std::uint64_t term = operands.pool[first + i];
          expected[i] = is_max ? std::max(expected[i], term) : expected[i] + term;
        }
      }
      return std::memcmp(result, expected.data(), 8 * count) == 0;
    };
  }

  std::function<bool(const std::byte*)> enqueue_gemm(DirectAllReduce& all_reduce, Index row_count) {
    const Index input_size = operands_[rank_].input_size;
    const Matrix output{message_.get(), DType::bf16, row_count, kGemmColumns, kGemmColumns};
    const LinearOp op{.input = {input_.get(), DType::bf16, row_count, input_size, input_size},
                      .weight = weight_.get(),
                      .epilogue = StoreEpilogue{output}};
    message_bytes_ = output.get_byte_count();
    if (!all_reduce.try_gemm_and_sum(op)) {
      backend_.run(op);
      all_reduce.sum(output.data, row_count * kGemmColumns, DType::bf16);
    }
    return make_sum_check<__bf16>([](const Operands& operands) -> const void* { return operands.gemm_output.data(); });
  }

  template <class T>
  std::function<bool(const std::byte*)> enqueue_sum(DirectAllReduce& all_reduce, DType type, auto get_terms) {
    all_reduce.sum(message_.get(), message_bytes_ / Index{sizeof(T)}, type);
    return make_sum_check<T>(get_terms);
  }

  template <class T>
  std::function<bool(const std::byte*)> make_sum_check(auto get_terms) const {
    return [=, this, count = message_bytes_ / Index{sizeof(T)}](const std::byte* result) {
      const auto read_value = [](const void* values, Index index) {
        T value;
        std::memcpy(&value, static_cast<const std::byte*>(values) + index * sizeof(T), sizeof(T));
        return static_cast<float>(value);
      };
      return std::ranges::all_of(std::views::iota(Index{0}, count), [&](Index i) {
        float sum = 0;
        for (const Operands& operands : operands_) sum += read_value(get_terms(operands), i);
        const auto expected = static_cast<float>(static_cast<T>(sum));
        return std::isnan(expected) ? std::isnan(read_value(result, i)) : read_value(result, i) == expected;
      });
    };
  }

  CudaBackend& backend_;
  int rank_;
  std::vector<Operands> operands_;
  Buffer pool_, input_, message_, results_;
  std::unique_ptr<Weight> weight_;
  Index message_bytes_ = 0;
};

TEST_CASE("concurrent streams get the sums of random messages and of fused GEMMs", "[cuda]") {
  require_gpu();
  constexpr int kSizeCount = cuda::kMaxPeers - 1;
  for (int size = 2; size <= cuda::kMaxPeers; ++size) {
    std::vector<cuda::PeerPacket*> inboxes(size);
    std::barrier barrier(size);
    const auto run_rank = [&](int rank) {
      // Each rank's kernels wait for the others', so all must fit on the GPU together.
      const auto backend = make_cuda_backend(DType::bf16, {}, get_limited_gpu_properties(rank % 3 != 2, 8));
      RankDriver driver(*backend, rank, size);
      {
        // Loading a kernel waits for running kernels, so each is loaded before any rank polls another.
        DirectAllReduce loopback(*backend, rank, size, kMaxBytes, kTimeout);
        loopback.connect_loopback();
        driver.run_rounds(loopback, kKindCount);
      }
      DirectAllReduce all_reduce(*backend, rank, size, kMaxBytes, kTimeout);
      inboxes[rank] = all_reduce.get_inbox();
      barrier.arrive_and_wait();
      all_reduce.connect(inboxes);
      return driver.run_rounds(all_reduce, ceil_div(get_round_count(2000), kSizeCount));
    };
    std::vector<std::future<int>> failure_counts(size);
    for (int rank = 0; rank < size; ++rank) failure_counts[rank] = std::async(std::launch::async, run_rank, rank);
    CAPTURE(size);
    for (std::future<int>& failure_count : failure_counts) CHECK(failure_count.get() == 0);
  }
}

TEST_CASE("a peer that sends nothing is named when the timeout expires", "[cuda]") {
  require_gpu();
  const auto backend = make_cuda_backend(DType::bf16);
  const DirectAllReduce silent_peer(*backend, 1, 2, kMaxBytes, kTimeout);
  DirectAllReduce all_reduce(*backend, 0, 2, kMaxBytes, Seconds(0.05));
  all_reduce.connect(std::array{all_reduce.get_inbox(), silent_peer.get_inbox()});
  const Buffer values = backend->allocate(64);
  all_reduce.sum(values.get(), 16, DType::f32);
  CHECK_THROWS_WITH(backend->synchronize(), Catch::Matchers::ContainsSubstring("rank 0 received no data from rank 1"));
}

TEST_CASE("a process gets the sums through its peers' mapped inboxes", "[.][ranks][cuda]") {
  require_gpu();
  const auto [rank, size, split] = get_world().get_shard();
  const auto backend = make_cuda_backend(DType::bf16, {.gpu = rank % static_cast<int>(get_visible_gpus().size())});
  RankDriver driver(*backend, rank, size);
  DirectAllReduce all_reduce(*backend, rank, size, kMaxBytes, kTimeout);
  all_reduce.connect_processes(get_world().all_gather(all_reduce.export_inbox()));
  CHECK(driver.run_rounds(all_reduce, get_round_count(100)) == 0);
}

TEST_CASE("processes get the sums of random messages and of fused GEMMs", "[cuda][processes]") {
  for (const int size : {2, 5}) run_on_ranks(require_gpu(), size);
}

}  // namespace
}  // namespace rankwise::testing
