#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "core/matrix.hpp"
#include "kernels/operations.hpp"
#include "kernels/weight.hpp"

namespace rankwise {

/// Row strides are multiples of this many elements, which is at least 16 bytes in every dtype.
inline constexpr Index kRowAlignment = 8;

/// Owns memory from a backend, which must outlive it.
using Buffer = std::unique_ptr<std::byte, std::function<void(std::byte*)>>;

template <class T>
T* get_data(const Buffer& buffer) {
  return static_cast<T*>(static_cast<void*>(buffer.get()));
}

struct OwnedMatrix {
  Buffer memory;
  Matrix view;
};

/// The peak rates that this rank reached in a short benchmark.
struct HardwareLimits {
  double bytes_per_second = 0;
  double flops_per_second = 0;  ///< Of GEMMs in the backend's dtype.
  /// Of GEMMs with int8 weights and with 4-bit weights. Zero if they use the instructions of the backend's dtype.
  double int8_flops_per_second = 0;
  double four_bit_flops_per_second = 0;
};

/// A boundary in the stream of work, by which an observer attributes operations to steps and layers.
enum class Marker : std::uint8_t { step_begin, layer_begin, layers_end };

/// Wraps each operation and collective of a rank, to count, time or inspect it. Each function calls `enqueue` once.
class Observer {
 public:
  Observer() = default;
  Observer(const Observer&) = delete;
  Observer& operator=(const Observer&) = delete;
  virtual ~Observer() = default;

  virtual void observe_operation(const Operation& operation, const std::function<void()>& enqueue) = 0;
  virtual void observe_collective(Index bytes, const std::function<void()>& enqueue) = 0;
  virtual void observe_marker(Marker /*marker*/) {}
};

/// Rows of a matrix that work outside the backend's stream is still writing.
struct PendingRows {
  Range rows;
  std::function<void()> enqueue_wait;  ///< Orders later work of the backend after the rows' completion.
};

/// A device, its memory and one in-order stream of work.
class Backend {
 public:
  Backend(DType dtype, DType activation_type, bool exact = false)
      : dtype_(dtype), activation_type_(activation_type), exact_(exact) {}
  Backend(const Backend&) = delete;
  Backend& operator=(const Backend&) = delete;
  virtual ~Backend() = default;

  /// Returns the compute type, in which dense weights are stored.
  DType get_dtype() const { return dtype_; }
  DType get_activation_type() const { return activation_type_; }
  /// Returns the element type of cached keys, values and latents.
  DType get_kv_cache_type() const { return dtype_; }
  /// Returns true if every operation is batch-invariant: a row's result does not depend on the shape of the shard, on
  /// other rows, or on the division of a sequence into steps.
  bool is_exact() const { return exact_; }
  /// Exact attention merges pages by class. Page i of a sequence is in class i / this mod `kPageClassCount`.
  virtual int get_class_run_length() const { return 1; }
  virtual std::string get_description() const = 0;
  /// Exact backends with the same device kind and dtype produce bit-identical results.
  virtual std::string get_device_kind() const { return get_description(); }
  /// All `ranks_per_device` ranks that share the device call this concurrently.
  virtual HardwareLimits measure_limits(int ranks_per_device) = 0;

  /// Returns the device's free memory in bytes, for all ranks that share it together.
  virtual Index get_free_memory() const = 0;
  /// Returns zeroed device memory, aligned to at least 64 bytes.
  virtual Buffer allocate(Index bytes) = 0;
  /// Returns zeroed host memory, which `copy` reads and writes without blocking.
  virtual Buffer allocate_staging(Index bytes) { return allocate(bytes); }
  /// Create weights in their order of use: a backend may prefetch the next weight during a GEMM.
  std::unique_ptr<Weight> make_weight(Index row_count, Index column_count, const WeightFormat& format = {});
  /// Returns `ExpertsOp::table`: what kernels need to find the weights of an expert that is selected on the device.
  virtual Buffer make_expert_table(std::span<const Expert> /*experts*/) { return {}; }
  OwnedMatrix make_matrix(Index row_count, Index column_count, DType type);
  OwnedMatrix make_matrix(Index row_count, Index column_count) {
    return make_matrix(row_count, column_count, activation_type_);
  }
  template <class T>
  Buffer allocate_array(Index count) {
    return allocate(count * Index{sizeof(T)});
  }
  template <class T>
  Buffer upload(std::span<const T> values) {
    Buffer buffer = allocate_array<T>(std::ssize(values));
    copy(buffer.get(), values.data(), static_cast<Index>(values.size_bytes()));
    return buffer;
  }

  /// Loads the library that the first large GEMM would load. Another thread may call this while weights load.
  virtual void load_gemm_library() {}
  /// Validates `operation` and enqueues it.
  void run(const Operation& operation);
  /// Makes the next `run` wait for `parts`, which partition the rows of `matrix`. If that operation is a GEMM whose
  /// prologue reads `matrix`, it runs part by part, each as soon as its rows are complete.
  void set_pending_rows(const Matrix& matrix, std::vector<PendingRows> parts) {
    pending_data_ = matrix.data;
    pending_rows_ = std::move(parts);
  }
  /// Enqueues a copy between any two kinds of memory. A `source` in pageable memory is read before this returns.
  virtual void copy(void* target, const void* source, Index bytes) = 0;
  /// Returns a function that replays `work` with less launch overhead. `work` only enqueues, and has run before.
  virtual std::function<void()> capture_graph(std::function<void()> work) { return work; }
  /// Enqueues an empty kernel that overlaps no other work.
  virtual void enqueue_empty_kernel() {}

  /// Returns true if the device is a GPU, with its own memory and CUDA graphs.
  virtual bool is_gpu() const { return false; }
  /// Returns true if `run` and `copy` may return before the device finishes. Call `fence` before reading results.
  virtual bool is_asynchronous() const { return false; }
  /// Returns a function that waits for everything enqueued so far.
  virtual std::function<void()> fence() {
    return [] {};
  }
  void synchronize() { fence()(); }

  /// The observer is optional. It does not observe graph replays.
  std::unique_ptr<Observer>& get_observer() { return observer_; }
  void emit_marker(Marker marker) {
    if (observer_) observer_->observe_marker(marker);
  }

 protected:
  /// `format` is valid.
  virtual std::unique_ptr<Weight> allocate_weight(Index row_count, Index column_count, const WeightFormat& format) = 0;
  /// `operation` is valid and has at least one row, attention has heads, and the weight of a `LinearOp` has rows.
  /// That weight may still have no columns, which makes y the bias.
  virtual void execute(const Operation& operation) = 0;

 private:
  DType dtype_;
  DType activation_type_;
  bool exact_;
  std::unique_ptr<Observer> observer_;
  const void* pending_data_ = nullptr;
  std::vector<PendingRows> pending_rows_;
};

}  // namespace rankwise
