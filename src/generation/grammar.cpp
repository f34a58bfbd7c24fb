#include "generation/grammar.hpp"

#include <xgrammar/xgrammar.h>

#include <algorithm>
#include <chrono>
#include <ctime>
#include <map>
#include <mutex>
#include <optional>
#include <utility>

#include "core/error.hpp"
#include "core/log.hpp"
#include "kernels/ops/sampling.hpp"

namespace rankwise {
namespace {

/// xgrammar only warns about a constraint that it ignores. This holds the thread's last warning.
std::string& get_xgrammar_warning() {
  thread_local std::string warning;
  return warning;
}

}  // namespace
}  // namespace rankwise

// The functions that XGRAMMAR_LOG_CUSTOMIZE leaves to the application.
// NOLINTBEGIN(readability-identifier-naming, misc-use-internal-linkage)
namespace xgrammar {

[[noreturn]] void LogFatalImpl(const std::string& /*file*/, int /*line*/, const std::string& message) {
  throw rankwise::Error(message);
}

void LogMessageImpl(const std::string& /*file*/, int /*line*/, int /*level*/, const std::string& message) {
  rankwise::get_xgrammar_warning() = message;
}

}  // namespace xgrammar
// NOLINTEND(readability-identifier-naming, misc-use-internal-linkage)

namespace rankwise {

struct Grammar {
  xgrammar::CompiledGrammar compiled;
};

namespace {

constexpr Index kMaxStructuralTagBytes = 512 << 10;
constexpr Index kMaxAutomatonBytes = 4 << 20;
/// For the compiled grammars, and again for the masks that they share.
constexpr Index kGrammarCacheBytes = 96 << 20;
constexpr std::size_t kMaxCachedGrammars = 256;

/// Masks are computed on the engine's thread, and an ambiguous grammar takes longer for every token. A sequence earns
/// CPU time with each mask, and may save up to the reserve.
constexpr std::chrono::nanoseconds kTimeBudgetPerMask = std::chrono::milliseconds(25);
constexpr std::chrono::nanoseconds kMaskTimeReserve = std::chrono::seconds(1);

std::chrono::nanoseconds get_thread_cpu_time() {
  timespec time{};
  clock_gettime(CLOCK_THREAD_CPUTIME_ID, &time);
  return std::chrono::seconds(time.tv_sec) + std::chrono::nanoseconds(time.tv_nsec);
}

xgrammar::Grammar parse_structural_tag(const std::string& structural_tag) {
  get_xgrammar_warning().clear();
  auto result = xgrammar::Grammar::FromStructuralTag(structural_tag);
  if (const auto* error = std::get_if<xgrammar::StructuralTagError>(&result)) {
    std::visit([](const std::exception& cause) { throw Error(cause.what()); }, *error);
  }
  require(get_xgrammar_warning().empty(), "a constraint would not be enforced: {}", get_xgrammar_warning());
  return std::get<xgrammar::Grammar>(std::move(result));
}

/// Follows one sequence through a grammar.
class SequenceMatcher {
 public:
  SequenceMatcher(const Grammar& grammar, std::span<const Token> stop_tokens)
      : matcher_(grammar.compiled, std::vector<int>(std::from_range, stop_tokens)) {}

  void operator()(std::span<const Token> completion, std::span<const Token> draft, std::span<std::uint32_t> masks) {
    const std::chrono::nanoseconds start = get_thread_cpu_time();
    for (; accepted_count_ < completion.size(); ++accepted_count_) {
      require(matcher_.AcceptToken(completion[accepted_count_]), "token {} at position {} violates the grammar",
              completion[accepted_count_], accepted_count_);
    }
    const std::size_t word_count = masks.size() / (1 + draft.size());
    fill_mask(masks.first(word_count));
    require(std::ranges::any_of(masks.first(word_count), std::identity{}),
            "no token of this model can continue the grammar at position {}", completion.size());

    // The rows after a draft token that the grammar rejects are never committed, so their masks do not matter.
    int draft_count = 0;
    for (const Token token : draft) {
      if (!matcher_.AcceptToken(token)) break;
      ++draft_count;
      if (matcher_.IsTerminated()) break;
      fill_mask(masks.subspan(draft_count * word_count, word_count));
    }
    if (draft_count > 0) matcher_.Rollback(draft_count);

    time_budget_ += (1 + draft_count) * kTimeBudgetPerMask - (get_thread_cpu_time() - start);
    time_budget_ = std::min(time_budget_, kMaskTimeReserve);
    require(time_budget_.count() > 0, "the grammar is too slow to match at position {}; make it less ambiguous",
            completion.size());
  }

 private:
  void fill_mask(std::span<std::uint32_t> mask) {
    std::int64_t word_count = std::ssize(mask);
    DLTensor tensor{.data = mask.data(),
                    .device = {kDLCPU, 0},
                    .ndim = 1,
                    .dtype = xgrammar::GetBitmaskDLType(),
                    .shape = &word_count};
    matcher_.FillNextTokenBitmask(&tensor);
  }

  xgrammar::GrammarMatcher matcher_;
  std::size_t accepted_count_ = 0;
  std::chrono::nanoseconds time_budget_ = kMaskTimeReserve;
};

}  // namespace

struct GrammarCompiler::Impl {
  explicit Impl(std::function<std::vector<std::string>()> list) : list_token_bytes(std::move(list)) {}

  std::shared_ptr<const Grammar> find_cached(const std::string& structural_tag) {
    const std::scoped_lock lock(mutex);
    const auto found = cache.find(structural_tag);
    return found != cache.end() ? found->second : nullptr;
  }

  void insert_cached(const std::string& structural_tag, const std::shared_ptr<const Grammar>& grammar) {
    const std::scoped_lock lock(mutex);
    // A grammar grows as sequences visit its states.
    std::size_t byte_count = 0;
    for (const auto& [source, cached] : cache) byte_count += source.size() + cached->compiled.MemorySizeBytes();
    if (cache.size() == kMaxCachedGrammars || std::cmp_greater(byte_count, kGrammarCacheBytes)) cache.clear();
    cache.emplace(structural_tag, grammar);
  }

  /// The compiler builds only the automaton, and matches a state against the vocabulary when a sequence first visits
  /// it. Matching every state in advance can take minutes for a short pattern, and cannot be interrupted.
  xgrammar::GrammarCompiler& get_compiler() {
    std::call_once(compiler_flag, [&] {
      const xgrammar::TokenizerInfo vocabulary(list_token_bytes(), xgrammar::VocabType::RAW, std::nullopt,
                                               std::vector<std::int32_t>{});
      compiler = std::make_unique<xgrammar::GrammarCompiler>(vocabulary, /*max_threads=*/1, /*cache_enabled=*/true,
                                                             kGrammarCacheBytes, /*enable_dynamic_compilation=*/true);
    });
    return *compiler;
  }

  std::function<std::vector<std::string>()> list_token_bytes;
  std::once_flag compiler_flag;
  std::unique_ptr<xgrammar::GrammarCompiler> compiler;
  std::mutex mutex;
  std::map<std::string, std::shared_ptr<const Grammar>> cache;
};

GrammarCompiler::GrammarCompiler(std::function<std::vector<std::string>()> list_token_bytes)
    : impl_(std::make_unique<Impl>(std::move(list_token_bytes))) {}
GrammarCompiler::~GrammarCompiler() = default;

std::shared_ptr<const Grammar> GrammarCompiler::compile_grammar(const std::string& structural_tag) const try {
  require(std::ssize(structural_tag) <= kMaxStructuralTagBytes, "its source takes {}, and the limit is {}; simplify it",
          format_bytes(std::ssize(structural_tag)), format_bytes(kMaxStructuralTagBytes));
  if (auto cached = impl_->find_cached(structural_tag)) return cached;
  const auto grammar =
      std::make_shared<const Grammar>(impl_->get_compiler().CompileGrammar(parse_structural_tag(structural_tag)));
  const auto automaton_bytes = static_cast<Index>(grammar->compiled.MemorySizeBytes());
  require(automaton_bytes <= kMaxAutomatonBytes, "its automaton takes {}, and the limit is {}; simplify it",
          format_bytes(automaton_bytes), format_bytes(kMaxAutomatonBytes));
  impl_->insert_cached(structural_tag, grammar);
  return grammar;
} catch (const std::runtime_error& error) {
  fail("{:.400}", error.what());  // xgrammar's errors have several types, and may quote the whole source.
}

MaskFunction make_mask_function(const Grammar& grammar, std::span<const Token> stop_tokens) {
  return SequenceMatcher(grammar, stop_tokens);
}

}  // namespace rankwise
