#include "perf/model/bench_case.hpp"

#include <numeric>
#include <regex>
#include <utility>

#include "core/error.hpp"
#include "engine/speculation/drafter.hpp"

namespace rankwise {

BenchCase::BenchCase(std::string text) : name(std::move(text)) {
  const std::regex pattern(
      "(decode|verify|prefill):([1-9][0-9]{0,3}):([1-9][0-9]{0,8})(?:-([1-9][0-9]{0,8}))?(?::([1-9][0-9]{0,3}))?");
  std::smatch match;
  require(
      name.size() < 64 && std::regex_match(name, match, pattern) && match[5].matched == (match[1] == "verify"),
      "'{}' is not a case; write decode:BATCH:CONTEXT, verify:BATCH:CONTEXT:TOKENS or prefill:BATCH:TOKENS, such as "
      "decode:1:1024",
      name);
  phase = match[1] == "prefill" ? Phase::prefill : Phase::decode;
  if (match[5].matched) draft_length = std::stol(match[5]) - 1;
  const Index batch_size = std::stol(match[2]);
  const Index min_length = std::stol(match[3]);
  const Index max_length = std::stol(match[match[4].matched ? 4 : 3]);
  require(min_length <= max_length,
          "in case '{}', the minimum length exceeds the maximum; put the shorter length first", name);
  require(draft_length < min_length && draft_length <= kMaxDraftLength,
          "in case '{}', TOKENS must be at most CONTEXT and at most {}", name, 1 + kMaxDraftLength);
  for (Index i = batch_size - 1; i >= 0; --i) {
    lengths.push_back(max_length - (max_length - min_length) * i / std::max<Index>(1, batch_size - 1));
  }
}

Index BenchCase::get_token_count() const {
  return phase == Phase::decode ? std::ssize(lengths) * (1 + draft_length)
                                : std::reduce(lengths.begin(), lengths.end());
}

}  // namespace rankwise
