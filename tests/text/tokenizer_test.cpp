#include "text/tokenizer.hpp"

#include <iconv.h>

#include <catch2/catch_test_macros.hpp>
#include <catch2/generators/catch_generators.hpp>
#include <catch2/matchers/catch_matchers_string.hpp>
#include <fstream>
#include <random>
#include <ranges>

#include "core/files.hpp"
#include "core/json.hpp"
#include "core/temporary_directory.hpp"

namespace rankwise {
namespace {

using Catch::Matchers::ContainsSubstring;
using Tokens = std::vector<Token>;

std::filesystem::path get_data_directory() { return "tests/data/tokenizers"; }

/// Validates with the C library's iconv, which shares no code with the product.
bool is_utf8(std::string text) {
  const std::unique_ptr<void, int (*)(iconv_t)> converter(iconv_open("UTF-16LE", "UTF-8"), &iconv_close);
  std::string wide(2 * text.size(), '\0');
  char* source = text.data();
  char* target = wide.data();
  std::size_t unread_count = text.size();
  std::size_t output_capacity = wide.size();
  iconv(converter.get(), &source, &unread_count, &target, &output_capacity);
  return unread_count == 0;
}

Token get_byte_token(int byte) {
  static const Token first = read_json(get_data_directory() / "llama2/tokenizer.json")["model"]["vocab"]["<0x00>"];
  return first + byte;
}

Tokenizer load_tokenizer(const std::string& contents) {
  const TemporaryDirectory directory;
  std::ofstream(directory.get_path() / "tokenizer.json") << contents;
  return Tokenizer(directory.get_path());
}

Tokenizer load_patched_gpt2(const std::string& patch) {
  Json file = read_json(get_data_directory() / "gpt2/tokenizer.json");
  file.merge_patch(Json::parse(patch));
  return load_tokenizer(file.dump());
}

/// A tokenizer in the data directory, with the results that the tokenizers package gives for it.
struct Reference {
  std::string name;
  Tokenizer tokenizer{get_data_directory() / name};
  std::vector<std::string> texts = read_json(get_data_directory() / "texts.json")["texts"];
  Json expected = read_json(get_data_directory() / name / "expected.json");
  std::vector<Tokens> ids = expected["ids"];
};

void check_results(const Tokenizer& tokenizer, const std::vector<std::string>& texts, const Json& expected) {
  for (std::size_t i = 0; i < texts.size(); ++i) {
    CAPTURE(texts[i]);
    const Tokens ids = expected["ids"][i];
    CHECK(tokenizer.encode(texts[i]) == ids);
    CHECK(tokenizer.decode(ids) == expected["decoded"][i].get<std::string>());
  }
}

TEST_CASE("ids and decodings equal those of the tokenizers and tiktoken packages") {
  const Reference reference(GENERATE("gpt2", "smollm2", "llama3", "qwen", "neox", "olmo2", "falcon", "llama2",
                                     "mistral", "gemma", "deepseek", "gpt-oss", "kimi", "metaspace", "prefix-space",
                                     "characters"));
  INFO(reference.name);
  check_results(reference.tokenizer, reference.texts, reference.expected);
  CHECK(reference.tokenizer.encode(reference.texts[0], false) ==
        reference.expected["first_without_special_tokens"].get<Tokens>());
}

TEST_CASE("tokenizer_config.json has the effect that it has in AutoTokenizer") {
  const Json cases = read_json(get_data_directory() / "configs.json");
  for (const auto& [name, expected] : cases.items()) {
    INFO(name);
    const TemporaryDirectory directory;
    Json tokenizer_json = read_json(get_data_directory() / expected["base"].get<std::string>() / "tokenizer.json");
    tokenizer_json.update(expected["patch"]);
    std::ofstream(directory.get_path() / "tokenizer.json") << tokenizer_json;
    for (const auto& [file, content] : expected["files"].items()) std::ofstream(directory.get_path() / file) << content;

    const Tokenizer tokenizer(directory.get_path());
    CHECK(tokenizer.get_eos_token().value_or(-1) == (expected["eos"].is_null() ? -1 : expected["eos"].get<Token>()));
    check_results(tokenizer, expected["texts"], expected);
  }
}

// transformers applies this setting only to vocabularies of over 100,000 tokens, so no fixture records it.
TEST_CASE("fix_mistral_regex replaces the split pattern of a Mistral model") {
  const TemporaryDirectory directory;
  Json tokenizer_json = read_json(get_data_directory() / "gpt-oss/tokenizer.json");
  tokenizer_json["pre_tokenizer"]["pretokenizers"][0]["pattern"]["Regex"] = ".";
  std::ofstream(directory.get_path() / "tokenizer.json") << tokenizer_json;
  std::ofstream(directory.get_path() / "tokenizer_config.json") << R"({"fix_mistral_regex": true})";
  // Without digits and contractions, gpt-oss's pattern equals Mistral's.
  constexpr std::string_view kText = "The capital of France is  Paris.";
  const Tokens expected = Tokenizer(get_data_directory() / "gpt-oss").encode(kText);
  CHECK(Tokenizer(directory.get_path()).encode(kText) != expected);
  std::ofstream(directory.get_path() / "config.json") << R"({"model_type": "mistral3"})";
  CHECK(Tokenizer(directory.get_path()).encode(kText) == expected);
}

TEST_CASE("a malformed added_tokens_decoder or added_tokens.json is rejected by name") {
  const TemporaryDirectory directory;
  std::filesystem::copy(get_data_directory() / "gpt2/tokenizer.json", directory.get_path());
  for (const char* decoder : {"7", R"({"x": {"content": "a"}})", R"({"1": {"content": 2}})"}) {
    std::ofstream(directory.get_path() / "tokenizer_config.json") << R"({"added_tokens_decoder": )" << decoder << "}";
    CHECK_THROWS_WITH(Tokenizer(directory.get_path()), ContainsSubstring("added_tokens_decoder"));
  }
  std::ofstream(directory.get_path() / "tokenizer_config.json") << "{}";
  std::ofstream(directory.get_path() / "added_tokens.json") << R"({"a": "1"})";
  CHECK_THROWS_WITH(Tokenizer(directory.get_path()), ContainsSubstring("added_tokens.json must map"));
}

TEST_CASE("a tiktoken.model that is malformed, or that is not Kimi's, is rejected by name") {
  const TemporaryDirectory directory;
  std::filesystem::copy(get_data_directory() / "kimi/tiktoken.model", directory.get_path());
  CHECK_THROWS_WITH(Tokenizer(directory.get_path()), ContainsSubstring("TikTokenTokenizer"));
  std::filesystem::copy(get_data_directory() / "kimi/tokenizer_config.json", directory.get_path());
  for (const char* contents : {"", "YQ== 1", "YQ==", "Y?== 0", " 0", "YQ== 0\nYg== 0", "\x80\x80"}) {
    std::ofstream(directory.get_path() / "tiktoken.model") << contents;
    CHECK_THROWS_WITH(Tokenizer(directory.get_path()), ContainsSubstring("tiktoken.model"));
  }
}

TEST_CASE("a token limit accepts exactly the texts that fit") {
  const Reference reference(GENERATE("gpt2", "llama3", "qwen", "llama2", "metaspace"));
  const Tokenizer& tokenizer = reference.tokenizer;
  for (const auto& [text, ids] : std::views::zip(reference.texts, reference.ids)) {
    CAPTURE(reference.name, text);
    CHECK(tokenizer.encode(text, true, std::ssize(ids)) == ids);
    CHECK_THROWS_AS(tokenizer.encode(text, true, std::ssize(ids) - 1), TokenLimitError);
  }
  // The invalid final byte would raise a different error if the tokenizer reached it.
  for (const char character : {'a', '7', '!'}) {
    CHECK_THROWS_AS(tokenizer.encode(std::string(1'000'000, character) + "\xFF", true, 100), TokenLimitError);
  }
}

TEST_CASE("whitespace that an added token consumes does not count toward the token limit") {
  const Tokenizer tokenizer = load_patched_gpt2(R"({"added_tokens": [{"content": "<x>", "lstrip": true, "rstrip": false,
                                               "single_word": false, "normalized": false, "special": true}]})");
  CHECK(tokenizer.encode(std::string(50'000, '\t') + "<x>", true, 1).size() == 1);
}

TEST_CASE("decoding inverts encoding, on random text and on one very long word") {
  const Tokenizer tokenizer(get_data_directory() / GENERATE("gpt2", "llama3", "falcon", "llama2", "kimi"));
  const std::vector<std::string> parts{"a",  "the", " ",  "  ", "\n",     "\r",  "'s",
                                       "12", "é",   "好", "😀", "\u3000", {'\0'}};
  std::mt19937 random(1);
  for (int round = 0; round < 200; ++round) {
    std::string text;
    for (auto count = random() % 20; count > 0; --count) text += parts[random() % parts.size()];
    REQUIRE(tokenizer.decode(tokenizer.encode(text)) == text);
  }
  for (const char character : {'a', ' ', '7'}) {
    const std::string word(200'000, character);
    CHECK((tokenizer.decode(tokenizer.encode(word)) == word));
  }
}

TEST_CASE("SentencePiece's leading space is kept after a prompt, and dropped at the start of a text") {
  const Tokenizer tokenizer(get_data_directory() / GENERATE("llama2", "mistral", "metaspace"));
  const auto decode_continuation = [&](std::string_view prompt) {
    TextStream stream(tokenizer, tokenizer.encode(prompt));
    std::string text;
    for (const Token token : tokenizer.encode("capital", false)) text += stream.push(token);
    return text;
  };
  CHECK(decode_continuation("The") == " capital");
  CHECK(decode_continuation("") == "capital");
}

TEST_CASE("a stream buffers a character until its last byte") {
  const Tokenizer tokenizer(get_data_directory() / "llama2");
  TextStream stream(tokenizer, Tokens{get_byte_token(0xF0)});
  CHECK(stream.push(get_byte_token(0x9F)).empty());
  CHECK(stream.push(get_byte_token(0x98)).empty());
  SECTION("which completes it") {
    CHECK(stream.push(get_byte_token(0x80)) == "😀");
    CHECK(stream.finish().empty());
  }
  SECTION("or another character follows") { CHECK(stream.push(get_byte_token('x')) == "\uFFFDx"); }
  SECTION("or the stream ends") { CHECK(stream.finish() == "\uFFFD"); }
}

TEST_CASE("special tokens and unused ids decode to no text") {
  const Tokenizer tokenizer(get_data_directory() / "llama2");
  CHECK(tokenizer.decode(Tokens{1, get_byte_token('a'), -1, 2, 1'000'000, get_byte_token('b')}) == "ab");
  const auto decode_token = [&](Token token) { return TextStream(tokenizer, {}).decode_token(token); };
  CHECK(decode_token(2).is_special);
  CHECK(decode_token(2).bytes == "</s>");
  CHECK(decode_token(2).text.empty());
  CHECK(!decode_token(get_byte_token('a')).is_special);
  CHECK(decode_token(get_byte_token(0xF0)).bytes == "\xF0");
}

TEST_CASE("exactly UTF-8 is accepted, and any bytes stream as UTF-8") {
  const Tokenizer tokenizer(get_data_directory() / "llama2");
  const std::vector<int> boundary_bytes{0x41, 0x80, 0x8F, 0x90, 0x9F, 0xA0, 0xBF, 0xC1,
                                        0xC2, 0xE0, 0xED, 0xEF, 0xF0, 0xF4, 0xF5};
  std::mt19937 random(2);
  for (int round = 0; round < 5000; ++round) {
    std::string bytes;
    std::string text;
    TextStream stream(tokenizer, {});
    for (auto count = 1 + random() % 4; count > 0; --count) {
      const int byte = boundary_bytes[random() % boundary_bytes.size()];
      bytes += static_cast<char>(byte);
      text += stream.push(get_byte_token(byte));
      REQUIRE(is_utf8(text));
    }
    text += stream.finish();
    REQUIRE((text == bytes) == is_utf8(bytes));
    if (is_utf8(bytes)) {
      REQUIRE(tokenizer.decode(tokenizer.encode(bytes)) == bytes);
    } else {
      REQUIRE_THROWS_WITH(tokenizer.encode(bytes), ContainsSubstring("not UTF-8"));
    }
  }
}

TEST_CASE("an unsupported or malformed component is rejected by name") {
  const auto [patch, name] = GENERATE(table<std::string, std::string>({
      {R"({"normalizer": {"type": "Sequence", "normalizers": [{"type": "Precompiled"}]}})", "normalizer Precompiled"},
      {R"({"pre_tokenizer": {"type": "BertPreTokenizer"}})", "pre-tokenizer BertPreTokenizer"},
      {R"({"pre_tokenizer": {"type": "Punctuation", "behavior": "Halved"}})", "behavior Halved"},
      {R"({"pre_tokenizer": {"type": "Metaspace", "replacement": "_", "prepend_scheme": "last"}})", "scheme last"},
      {R"({"post_processor": {"type": "RobertaProcessing"}})", "post-processor RobertaProcessing"},
      {R"({"post_processor": {"type": "TemplateProcessing", "single": []}})", "TemplateProcessing"},
      {R"({"decoder": {"type": "CTC"}})", "decoder CTC"},
      {R"({"decoder": {"type": "Strip", "content": " ", "start": 1, "stop": 0}})", "decoder Strip"},
      {R"({"model": {"type": "Unigram", "vocab": [["a", -1.5]]}})", "model Unigram"},
      {R"({"model": {"dropout": 0.1}})", "dropout"},
      {R"({"model": {"end_of_word_suffix": "</w>"}})", "end_of_word_suffix"},
      {R"({"model": {"unk_token": "<absent>"}})", "<absent>"},
      {R"({"model": {"merges": ["q z"]}})", "\"qz\", which is not in the vocabulary"},
      {R"({"model": {"merges": ["qz"]}})", "not a pair"},
      {R"({"model": {"merges": [["q"], ["z"]]}})", "not a pair"},
      {R"({"model": {"vocab": {"huge": 4000000000}}})", "4000000000"},
      {R"({"model": {"vocab": {"twin": 5}}})", "share the id 5"},
      {R"({"model": null})", "damaged"},
  }));
  CAPTURE(patch);
  CHECK_THROWS_WITH(load_patched_gpt2(patch), ContainsSubstring("tokenizer.json") && ContainsSubstring(name));
}

TEST_CASE("a pattern that the tokenizers package would interpret differently is rejected") {
  const std::string pattern = GENERATE(R"(\w+)", R"(\p{N}{1,3}+)", R"(\p{Greek})", "[a[b]]", "[a-z&&b]", "a*", "(a");
  const Json split{{"type", "Split"}, {"pattern", {{"Regex", pattern}}}, {"behavior", "Isolated"}};
  CHECK_THROWS_WITH(load_patched_gpt2(Json{{"pre_tokenizer", split}}.dump()), ContainsSubstring("the pattern"));
}

TEST_CASE("a missing or truncated tokenizer.json is named in the error") {
  CHECK_THROWS_WITH(Tokenizer(get_data_directory()), ContainsSubstring("has no tokenizer.json"));
  CHECK_THROWS_WITH(load_tokenizer(read_file(get_data_directory() / "gpt2/tokenizer.json").substr(0, 2000)),
                    ContainsSubstring("is damaged"));
}

}  // namespace
}  // namespace rankwise
