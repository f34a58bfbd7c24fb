#pragma once

#include <chrono>
#include <memory>
#include <string>

#include "core/range.hpp"

namespace indicators {
class ProgressBar;
}  // namespace indicators

namespace rankwise {

/// Reports a large download or copy on standard error, as a progress bar or as one line. Small ones are not reported.
class TransferProgress {
 public:
  TransferProgress(const std::string& title, Index start, Index size, bool shows_bar);
  TransferProgress(const TransferProgress&) = delete;
  TransferProgress& operator=(const TransferProgress&) = delete;
  ~TransferProgress();

  void set_position(Index position);

 private:
  using Clock = std::chrono::steady_clock;

  Index start_;
  Index size_;
  Clock::time_point start_time_ = Clock::now();
  Clock::time_point last_draw_time_;
  std::string locale_;
  std::unique_ptr<indicators::ProgressBar> bar_;
};

}  // namespace rankwise
