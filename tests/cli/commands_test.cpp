#include <cmath>

#include "cli/tiny_cli.hpp"
#include "core/json.hpp"

namespace rankwise::testing {
namespace {

// NOLINTNEXTLINE(bugprone-throwing-static-initialization)
const std::string kByteOrderMark = "\xEF\xBB\xBF";

/// Adds a byte-order mark and CRLF line endings.
std::string to_windows_text(std::string_view text) {
  std::string saved = kByteOrderMark;
  for (const char character : text) saved += character == '\n' ? "\r\n" : std::string(1, character);
  return saved;
}

TEST_CASE_METHOD(TinyCli, "a seeded completion is printed once, and is the same at every tensor-parallel size") {
  const CommandLine flags{"-p",     "it's a \"b\" $c", "-n", "30",      "--dtype", "f32",
                          "--json", "--top-k",         "40", "--top-p", "0.9"};
  const CommandLine sample = make_command("generate", flags + CommandLine{"--seed", "7"});
  const std::string single_rank_output = run_and_get_output(sample);
  CHECK(Json::parse(single_rank_output).at("tokens").size() == 30);
  for (const int ranks : {2, 4}) CHECK(run_and_get_output(make_mpirun_command(ranks) + sample) == single_rank_output);
  for (const char* ranks : {"3", "8"}) {
    CHECK(run_and_get_output(sample + CommandLine{"--tp", ranks}) == single_rank_output);
  }
  CHECK(run_and_get_output(make_mpirun_command(2) + sample + CommandLine{"--tp", "2"}) == single_rank_output);
  CHECK(run_and_get_output(make_command("generate", flags + CommandLine{"--seed", "8"})) != single_rank_output);
  CHECK(run_and_get_output(make_command("generate", flags)) != run_and_get_output(make_command("generate", flags)));
}

TEST_CASE_METHOD(TinyCli, "an id without a token gives no text, and a stop token ends the completion") {
  const CommandLine generate = make_command("generate", {"-p", "abc", "-n", "40", "--seed", "1"});
  const Json full_completion = Json::parse(run_and_get_output(generate + CommandLine{"--json"}));
  const std::vector<Token> tokens = full_completion.at("tokens");
  REQUIRE(std::ranges::max(tokens) >= std::ssize(read_json(get_path("tokenizer.json")).at("model").at("vocab")));
  const std::string text = full_completion.at("text");
  std::string letters;
  for (const Token token : tokens) letters += token < 26 ? std::string(1, static_cast<char>('a' + token)) : "";
  CHECK(std::ranges::count_if(text, [](char character) { return character >= 'a' && character <= 'z'; }) ==
        std::ssize(letters));
  CHECK(run_and_get_output(generate) == text + "\n");
  CHECK(full_completion.at("finish_reason") == "length");

  create_file("generation_config.json", Json{{"eos_token_id", {149, tokens[5]}}}.dump());
  const Json stopped = Json::parse(run_and_get_output(generate + CommandLine{"--json"}));
  CHECK(stopped.at("tokens") == std::vector(tokens.begin(), std::ranges::find(tokens, tokens[5]) + 1));
  CHECK(stopped.at("finish_reason") == "stop");
  CHECK(Json::parse(run_and_get_output(generate + CommandLine{"--json", "--ignore-eos"})) == full_completion);
}

TEST_CASE_METHOD(TinyCli, "a file of prompts gives each line's completion in order, however it was saved") {
  const auto generate = [&](const CommandLine& input) {
    return run_and_get_output(make_command("generate", input + CommandLine{"-n", "9", "--json"}));
  };
  const std::string expected = generate({"-p", "one, two"}) + generate({"-p", " three"}) + generate({"-p", "4"});
  CHECK(generate({"--prompts", create_file("prompts", "one, two\n three\r4")}) == expected);
  CHECK(generate({"--prompts", create_file("prompts", to_windows_text("one, two\n\n three\n \t\n4\n\n"))}) == expected);
  CHECK(generate({"-p", kByteOrderMark + "4"}) != generate({"-p", "4"}));
}

TEST_CASE_METHOD(TinyCli, "text and JSON files read the same with a byte-order mark and CRLF") {
  const std::string text = "ab\n\nc\n";
  create_file("generation_config.json", R"({"eos_token_id": 3})");
  create_file("text", text);
  const auto get_results = [&] {
    return run_and_get_output(make_command("tokenize", {"--file", get_path("text")})) +
           run_and_get_output(make_command("perplexity", {get_path("text")})) +
           run_and_get_output(make_command("generate", {"-p", "a", "--json"}));
  };
  const std::string expected = get_results();
  CHECK(expected.starts_with("0,1,67,67,2,67\n"));
  create_file("text", to_windows_text(text));
  for (const char* name : {"config.json", "generation_config.json", "tokenizer.json"}) {
    create_file(name, to_windows_text("\n" + read_json(get_path(name)).dump(2) + "\n\n"));
  }
  CHECK(get_results() == expected);
}

TEST_CASE_METHOD(TinyCli, "-o writes a file atomically, and overwrites one only with --force") {
  const CommandLine generate = make_command("generate", {"-p", "a", "-n", "5", "--json", "--dtype", "f32"});
  const CommandLine to_file{"-o", get_path("out")};
  const auto count_entries = [&] { return std::distance(std::filesystem::directory_iterator(get_directory()), {}); };
  const auto before = count_entries();
  for (const CommandLine& ranks : {CommandLine{}, CommandLine{"--tp", "2"}}) {
    CHECK(run_and_get_output(generate + to_file + ranks).empty());
    CHECK(read_file(get_path("out")) == run_and_get_output(generate));
    create_file("out", "precious");
    check_fails(generate + to_file + ranks, "pass --force");
    check_fails(make_command("logits", {"--tokens", "999", "--force"}) + to_file + ranks, "out of range");
    CHECK(read_file(get_path("out")) == "precious");
    run_and_get_output(generate + to_file + ranks + CommandLine{"--force"});
    CHECK(read_file(get_path("out")) == run_and_get_output(generate));
    std::filesystem::remove(get_path("out"));
    CHECK(count_entries() == before);
  }
}

TEST_CASE_METHOD(TinyCli, "perplexity scores every token but the first once, in windows of the context") {
  const auto compute_total_loss = [&](const char* text, const CommandLine& flags = {}) {
    const Json result = Json::parse(run_and_get_output(
        make_command("perplexity", flags + CommandLine{create_file("text", text), "--json", "--dtype", "f32"})));
    CHECK(result.at("tokens") == std::string_view(text).size() - 1);
    return std::log(result.at("perplexity").get<double>()) * result.at("tokens").get<double>();
  };
  const double windowed_loss = compute_total_loss("abcd") + compute_total_loss("defg") + compute_total_loss("gh");
  CHECK(std::abs(compute_total_loss("abcdefgh", {"--max-context", "4"}) - windowed_loss) < 1e-4);
  CHECK(std::abs(compute_total_loss("abcdefgh", {"--max-context", "4", "--prefill", "1", "--tp", "4"}) -
                 windowed_loss) < 1e-4);
}

TEST_CASE_METHOD(TinyCli, "plan computes each rank's memory from config.json alone") {
  std::filesystem::remove(get_path("model.safetensors"));
  const auto ranks = [&] {
    return Json::parse(run_and_get_output(make_command("plan", {"--tp", "2", "--dtype", "bf16", "--json"})))
        .at("ranks");
  };
  // Rows have 48 values. Each of two layers has Q and O for 3 heads of size 16, K and V for 2, and three MLP rows for
  // each intermediate channel.
  const auto bytes = [](int intermediate_size, int table_rows) {
    return 2 * 48 * (2 * (2 * 48 + 2 * 32 + 3 * intermediate_size) + table_rows) + 4 * 48 * 5;
  };
  const auto rank = [](int index, const Json& queries, const Json& kv_heads, int weight_bytes) {
    return Json{{"rank", index},
                {"q_heads", queries},
                {"kv_heads", kv_heads},
                {"weight_bytes", weight_bytes},
                {"kv_bytes_per_token", 2 * 2 * 32 * 2}};
  };
  CHECK(ranks() == Json{rank(0, {0, 3}, {0, 2}, bytes(64, 2 * 64)), rank(1, {3, 6}, {1, 3}, bytes(72, 2 * 86))});
  patch_config(R"({"tie_word_embeddings": true})");
  CHECK(ranks().at(0).at("weight_bytes") == bytes(64, 64));
  CHECK_THAT(run_and_get_output(make_command("plan", {"--tp", "2"})), ContainsSubstring("1  3-5          1-2"));
}

TEST_CASE_METHOD(TinyCli, "bench needs only config.json with random weights, alone or as one rank of several") {
  std::filesystem::remove(get_path("model.safetensors"));
  for (const char* flag : {"--tp", "--shard-of"}) {
    const Json line = Json::parse(
        run_and_get_output(make_command("bench", {"decode:2:70", "--random-weights", "--json", flag, "2"})));
    CHECK(line.at("case") == "decode:2:70");
    CHECK(line.at("ms") > 0);
    CHECK(line.at("tp_size") == 2);
    CHECK(line.at("communication_left_out") == (flag == std::string("--shard-of")));
  }
}

}  // namespace
}  // namespace rankwise::testing
