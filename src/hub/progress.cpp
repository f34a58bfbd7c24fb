#include "hub/progress.hpp"

#include <fmt/format.h>

#include <clocale>
#include <indicators/progress_bar.hpp>
#include <iostream>

#include "core/log.hpp"

namespace rankwise {
namespace {

constexpr Index kMinReportedBytes = 8 << 20;
constexpr std::chrono::milliseconds kRedrawInterval{100};

}  // namespace

TransferProgress::TransferProgress(const std::string& title, Index start, Index size, bool shows_bar)
    : start_(start), size_(size), locale_(std::setlocale(LC_ALL, nullptr)) {
  if (size < kMinReportedBytes || start == size) return;
  log_info(fmt::format("{} ({}{})", title, format_bytes(size - start), start > 0 ? " left" : ""));
  // The bar switches to the user's locale as it draws, and throws where that is not installed.
  if (!shows_bar || std::setlocale(LC_ALL, "") == nullptr) return;
  namespace option = indicators::option;
  bar_ = std::make_unique<indicators::ProgressBar>(option::BarWidth{30}, option::MaxProgress{size},
                                                   option::ShowPercentage{true}, option::Stream{std::cerr});
}

TransferProgress::~TransferProgress() {
  if (!bar_) return;
  if (!bar_->is_completed()) std::cerr << '\n';
  std::setlocale(LC_ALL, locale_.c_str());
}

void TransferProgress::set_position(Index position) {
  const Clock::time_point now = Clock::now();
  if (!bar_ || (now - last_draw_time_ < kRedrawInterval && position < size_)) return;
  last_draw_time_ = now;
  const std::chrono::duration<double> elapsed = now - start_time_;
  const auto rate = static_cast<Index>(static_cast<double>(std::max<Index>(position - start_, 0)) / elapsed.count());
  bar_->set_option(
      indicators::option::PostfixText{fmt::format("{:>10} {:>10}/s ", format_bytes(position), format_bytes(rate))});
  bar_->set_progress(position);
}

}  // namespace rankwise
