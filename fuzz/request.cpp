#include <fmt/ranges.h>

#include <algorithm>
#include <bit>
#include <deque>
#include <limits>

#include "cli/prompt_file.hpp"
#include "fuzz/harness.hpp"
#include "generation/request_json.hpp"
#include "server/responses_request.hpp"

namespace rankwise {
namespace {

constexpr Index kVocabularySize = 416;
constexpr Index kContextLength = 4096;
constexpr Index kMaxChoiceCount = 16;
constexpr std::size_t kCompletionLength = 12;

/// Returns a processor for each tool format.
std::deque<TextProcessor> make_processors() {
  const std::filesystem::path& directory = write_input_file("config.json", R"({"eos_token_id": 0})");
  std::filesystem::copy("tests/data/tokenizers/qwen/tokenizer.json", directory);
  std::deque<TextProcessor> processors;
  for (const ToolFormat& format : get_tool_formats()) {
    processors.emplace_back(directory, kVocabularySize, kContextLength,
                            fmt::format("{{# tools enable_thinking <think> {} #}}{{{{ messages | tojson }}}}",
                                        fmt::join(format.signatures, " ")));
  }
  return processors;
}

/// Generates tokens that the grammar allows, which `seed` selects.
void follow_grammar(const Grammar& grammar, std::size_t seed) {
  constexpr int kWordBits = std::numeric_limits<std::uint32_t>::digits;
  const MaskFunction fill_masks = make_mask_function(grammar, std::vector<Token>{0});
  std::vector<Token> completion;
  std::vector<std::uint32_t> mask(kVocabularySize / kWordBits);
  while (completion.size() < kCompletionLength && !std::ranges::contains(completion, 0)) {
    fill_masks(completion, {}, mask);
    std::size_t word = (seed >> completion.size()) % mask.size();
    while (mask[word] == 0) word = (word + 1) % mask.size();
    completion.push_back(static_cast<Token>(word * kWordBits + std::countr_zero(mask[word])));
  }
}

GenerationRequest read_responses_body(std::string_view bytes, const TextProcessor& processor) {
  JsonFields fields = JsonFields::parse(bytes, "the body");
  server::convert_responses_request(fields);
  GenerationRequest request = read_generation_params(fields, {.is_chat = true}, kMaxChoiceCount);
  read_prompts(fields, request, processor, kMaxChoiceCount);
  processor.prepare_request(request);
  return request;
}

}  // namespace

/// Reads a body of /v1/responses if there is an "input", and otherwise a JSONL row, which is a superset of the bodies
/// of the other routes. The input's hash selects the tool format.
void fuzz_request(std::string_view bytes) {
  static const std::deque<TextProcessor> processors = make_processors();
  const std::size_t hash = std::hash<std::string_view>{}(bytes);
  const TextProcessor& processor = processors[hash % processors.size()];
  const GenerationRequest request =
      bytes.contains(R"("input")")
          ? read_responses_body(bytes, processor)
          : read_prompt_file(write_input_file("rows.jsonl", bytes) / "rows.jsonl", processor, {}).front().request;
  if (request.grammar) follow_grammar(*request.grammar, hash);
}

}  // namespace rankwise
