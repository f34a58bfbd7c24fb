#include "server/memory_budget.hpp"

#include "core/log.hpp"
#include "server/http_error.hpp"

namespace rankwise::server {

void MemoryReservation::resize(Index byte_count) {
  const Index capacity = budget_.capacity_bytes_;
  if (byte_count > capacity) {
    throw HttpError(Status::bad_request,
                    fmt::format("the request needs {} of memory, but the server has {} for all requests; reduce 'n', "
                                "'max_tokens', the logprobs or the prompts, or raise the server's --request-memory",
                                format_bytes(byte_count), format_bytes(capacity)));
  }
  const Index growth = byte_count - byte_count_;
  Index reserved = budget_.reserved_bytes_;
  do {
    if (reserved + growth > capacity) {
      throw HttpError(
          Status::unavailable,
          fmt::format("the request needs {} of memory, but other requests hold {} of {}; try again, or "
                      "raise the server's --request-memory",
                      format_bytes(byte_count), format_bytes(reserved - byte_count_), format_bytes(capacity)));
    }
  } while (!budget_.reserved_bytes_.compare_exchange_weak(reserved, reserved + growth));
  byte_count_ = byte_count;
}

}  // namespace rankwise::server
