#pragma once

#include <cstdint>
#include <string_view>

namespace rankwise {

/// The reason that a completion ended, or `none` while it continues.
enum class FinishReason : std::uint8_t { none, stop_token, length };

/// Returns OpenAI's `finish_reason` for a completion that has ended.
constexpr std::string_view to_string(FinishReason reason) { return reason == FinishReason::length ? "length" : "stop"; }

}  // namespace rankwise
