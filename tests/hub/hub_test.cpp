#include "hub/hub.hpp"

#include <fcntl.h>
#include <fmt/format.h>
#include <sys/stat.h>
#include <unistd.h>

#include <catch2/catch_test_macros.hpp>
#include <catch2/matchers/catch_matchers_string.hpp>
#include <cstdlib>
#include <fstream>
#include <future>
#include <vector>

#include "core/files.hpp"
#include "core/temporary_directory.hpp"
#include "support/process.hpp"

namespace {

bool supports_symlinks = true;

}  // namespace

// Overrides the C library's function in this program, to simulate a file system without symbolic links.
// NOLINTNEXTLINE(readability-inconsistent-declaration-parameter-name)
extern "C" int symlink(const char* target, const char* path) noexcept {
  if (supports_symlinks) return symlinkat(target, AT_FDCWD, path);
  errno = EPERM;
  return -1;
}

namespace rankwise {
namespace {

namespace fs = std::filesystem;
using Catch::Matchers::ContainsSubstring;
using Catch::Matchers::EndsWith;

constexpr const char* kCommit = "c0ffee0000000000000000000000000000000000";
constexpr const char* kWeights = "0123456789";
constexpr const char* kWeightsHash = "84d89877f0d4041efb6bf91a16f0248f2fd573e6af05c19f96bedb9f882f7882";  // sha256sum

void write_test_file(const fs::path& path, const std::string& contents) {
  fs::create_directories(path.parent_path());
  std::ofstream(path) << contents;
}

void set_variable(const char* variable, const std::string& value) { setenv(variable, value.c_str(), 1); }

fs::path resolve(const std::string& model, RequiredFiles required_files = RequiredFiles::weights,
                 const std::string& revision = "main") {
  return resolve_model(model, revision, required_files, false);
}

/// Starts mock_hub.py, and sets the environment variables to use it with an empty cache.
class MockHub {
 public:
  MockHub() {
    supports_symlinks = true;
    const fs::path url_pipe = get_root() / "url";
    REQUIRE(mkfifo(url_pipe.c_str(), 0600) == 0);
    const std::string command =
        fmt::format("exec python3 tests/hub/mock_hub.py '{}' > '{}'", get_root().string(), url_pipe.string());
    // NOLINTNEXTLINE(bugprone-command-processor): the shell redirects the mock's output.
    server_.reset(popen(command.c_str(), "we"));
    const std::string url = read_file(url_pipe);
    REQUIRE(url.starts_with("http://127.0.0.1:"));
    for (const char* variable : {"HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE", "XDG_CACHE_HOME", "HF_TOKEN", "HF_TOKEN_PATH",
                                 "HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE", "HF_HUB_DOWNLOAD_TIMEOUT",
                                 "HUGGING_FACE_HUB_TOKEN", "HF_HUB_DISABLE_IMPLICIT_TOKEN"}) {
      unsetenv(variable);
    }
    set_variable("HF_ENDPOINT", url + "/");
    set_variable("HF_HOME", get_root() / "home");
    set_variable("no_proxy", "127.0.0.1");
  }

  const fs::path& get_root() const { return directory_.get_path(); }
  fs::path get_cache_path(const std::string& owner) const {
    return get_root() / "home/hub" / ("models--" + owner + "--tiny");
  }

  /// Adds a config.json and the file `name` to the repository `owner`/tiny.
  void add_file(const std::string& owner, const std::string& name = "model.safetensors",
                const std::string& contents = kWeights) const {
    write_test_file(get_root() / "served" / owner / "tiny/config.json", "{}");
    write_test_file(get_root() / "served" / owner / "tiny" / name, contents);
  }

  /// Returns the requests since the last call, one per line.
  std::string take_request_log() const {
    const fs::path log = get_root() / "requests";
    std::string lines = fs::exists(log) ? read_file(log) : "";
    fs::remove(log);
    return lines;
  }

 private:
  TemporaryDirectory directory_;
  FileHandle server_{nullptr, &pclose};
};

TEST_CASE_METHOD(MockHub, "directories and path-like names cause no hub request") {
  CHECK(resolve("tests/hub") == "tests/hub");
  CHECK_THROWS_WITH(resolve("tests/hub/mock_hub.py"), ContainsSubstring("is a file"));
  for (const char* path :
       {"", "./absent", "/absent", "~/absent", "../absent", "a/b/c", "a b", "absent/", "tests/absent"}) {
    CHECK_THROWS_WITH(resolve(path), ContainsSubstring("there is no directory"));
  }
  CHECK_THROWS_WITH(resolve("plain/tiny", RequiredFiles::config, "../up"), ContainsSubstring("not a branch"));
  CHECK(take_request_log().empty());
}

TEST_CASE_METHOD(MockHub, "only the required files are fetched, from one commit, into the standard layout") {
  add_file("plain");
  add_file("plain", "tokenizer.json", "tokens");
  const fs::path directory = resolve("plain/tiny", RequiredFiles::config);
  CHECK(take_request_log() == "hub HEAD main config.json\nhub GET c0ffee config.json\n");
  resolve("plain/tiny", RequiredFiles::tokenizer);
  CHECK(take_request_log() ==
        "hub HEAD c0ffee tokenizer.json\nhub GET c0ffee tokenizer.json\nhub HEAD c0ffee generation_config.json\n"
        "hub HEAD c0ffee tokenizer_config.json\nhub HEAD c0ffee special_tokens_map.json\nhub HEAD c0ffee "
        "added_tokens.json\n");
  resolve("plain/tiny", RequiredFiles::weights);
  CHECK(take_request_log() ==
        "hub HEAD c0ffee model.safetensors.index.json\n"
        "hub HEAD c0ffee model.safetensors\nhub GET c0ffee model.safetensors\nfiles GET c0ffee model.safetensors\n");

  CHECK(directory == get_cache_path("plain") / "snapshots" / kCommit);
  CHECK(fs::read_symlink(directory / "model.safetensors") == fs::path("../../blobs") / kWeightsHash);
  CHECK(read_file(directory / "model.safetensors") == kWeights);
  CHECK(read_file(get_cache_path("plain") / "refs/main") == kCommit);
  CHECK(fs::exists(get_cache_path("plain") / ".no_exist" / kCommit / "generation_config.json"));
  CHECK(fs::exists(get_root() / "home/hub/.locks/models--plain--tiny" / (std::string(kWeightsHash) + ".lock")));

  CHECK(resolve("plain/tiny") == directory);
  CHECK(resolve("plain/tiny", RequiredFiles::weights, kCommit) == directory);
  CHECK(take_request_log().empty());

  CHECK(resolve("plain/tiny", RequiredFiles::weights, "refs/pr/1") == directory);
  CHECK(read_file(get_cache_path("plain") / "refs/refs/pr/1") == kCommit);
}

TEST_CASE_METHOD(MockHub, "all additional chat templates are downloaded, once") {
  for (const std::string name : {"rag", "tool_use"}) {
    add_file("plain", "additional_chat_templates/" + name + ".jinja", name);
    fs::remove_all(get_cache_path("plain"));
    const fs::path templates = resolve("plain/tiny", RequiredFiles::chat_template) / "additional_chat_templates";
    CHECK(read_file(templates / "rag.jinja") == "rag");
    CHECK(read_file(templates / (name + ".jinja")) == name);
    take_request_log();
    resolve("plain/tiny", RequiredFiles::chat_template);
    CHECK(take_request_log().empty());
  }
}

TEST_CASE_METHOD(MockHub, "a download that does not match its hash never enters the cache") {
  for (const std::string owner : {"corrupt-config", "corrupt-model"}) {
    add_file(owner);
    CHECK_THROWS_WITH(resolve(owner + "/tiny"), ContainsSubstring("did not match its hash"));
    CHECK(std::distance(fs::directory_iterator(get_cache_path(owner) / "blobs"), {}) ==
          (owner == "corrupt-model" ? 1 : 0));
  }
  add_file("plain");
  write_test_file(get_cache_path("plain") / "blobs" / (std::string(kWeightsHash) + ".incomplete"), "0X2");
  CHECK(read_file(resolve("plain/tiny") / "model.safetensors") == kWeights);
}

TEST_CASE_METHOD(MockHub, "a 404 without EntryNotFound or a complete listing is not cached") {
  for (const std::string owner : {"mirror", "paging-mirror"}) {
    add_file(owner);
    CHECK_FALSE(fs::exists(resolve(owner + "/tiny", RequiredFiles::all) / "generation_config.json"));
    CHECK_FALSE(fs::exists(get_cache_path(owner) / ".no_exist"));
    add_file(owner, "generation_config.json", "settings");
    CHECK(read_file(resolve(owner + "/tiny") / "generation_config.json") == "settings");
  }
}

TEST_CASE_METHOD(MockHub, "a mirror's listing confirms its bare 404s, so that a complete cache causes no request") {
  add_file("listing-mirror");
  resolve("listing-mirror/tiny");
  take_request_log();
  CHECK(read_file(resolve("listing-mirror/tiny") / "model.safetensors") == kWeights);
  CHECK(take_request_log().empty());
}

TEST_CASE_METHOD(MockHub, "HTTP 429 is retried after the delay that the hub requests") {
  for (const std::string owner : {"rate-limit", "retry-after"}) {
    add_file(owner);
    resolve(owner + "/tiny", RequiredFiles::config);
    CHECK(take_request_log() == "hub HEAD main config.json\nhub HEAD main config.json\nhub GET c0ffee config.json\n");
  }
  CHECK_THROWS_WITH(resolve("long-limit/tiny"), ContainsSubstring("HTTP 429; try again in 3600 s"));
}

TEST_CASE_METHOD(MockHub, "an optional file is not skipped when its request fails") {
  add_file("flaky");
  write_test_file(resolve("flaky/tiny", RequiredFiles::config) / "tokenizer.json", "{}");
  CHECK_THROWS_WITH(resolve("flaky/tiny", RequiredFiles::tokenizer),
                    ContainsSubstring("generation_config.json") && ContainsSubstring("HTTP 503"));
}

TEST_CASE_METHOD(MockHub, "a SHA-256 repository has 64-digit commits") {
  add_file("sha256");
  const std::string commit = "c0ffee" + std::string(58, '0');
  CHECK(resolve("sha256/tiny") == get_cache_path("sha256") / "snapshots" / commit);
  take_request_log();
  CHECK(read_file(resolve("sha256/tiny", RequiredFiles::weights, commit) / "model.safetensors") == kWeights);
  CHECK(resolve("sha256/tiny").filename() == commit);
  CHECK(take_request_log().empty());
}

TEST_CASE_METHOD(MockHub, "without symbolic links, the snapshot holds the files") {
  add_file("plain");
  supports_symlinks = false;
  const fs::path blob = get_cache_path("plain") / "blobs" / kWeightsHash;
  for (const bool has_blob : {false, true}) {
    fs::remove_all(get_cache_path("plain"));
    if (has_blob) write_test_file(blob, kWeights);
    const fs::path weights = resolve("plain/tiny") / "model.safetensors";
    CHECK_FALSE(fs::is_symlink(weights));
    CHECK(read_file(weights) == kWeights);
    CHECK(fs::exists(blob) == has_blob);
  }
}

TEST_CASE_METHOD(MockHub, "HF_HUB_DISABLE_IMPLICIT_TOKEN withholds the token") {
  add_file("gated");
  set_variable("HF_TOKEN", "test-token");
  set_variable("HF_HUB_DISABLE_IMPLICIT_TOKEN", "1");
  CHECK_THROWS_WITH(resolve("gated/tiny"), ContainsSubstring("unset HF_HUB_DISABLE_IMPLICIT_TOKEN"));
  CHECK(take_request_log() == "hub HEAD main config.json\n");
}

TEST_CASE_METHOD(MockHub, "after `download`, no command sends a request to the hub") {
  add_file("plain");
  add_file("plain", "chat_template.jinja", "template");
  testing::run_and_get_output(testing::make_rankwise_command({"download", "plain/tiny"}));
  take_request_log();
  for (const RequiredFiles required_files :
       {RequiredFiles::config, RequiredFiles::tokenizer, RequiredFiles::chat_template, RequiredFiles::weights,
        RequiredFiles::all}) {
    resolve("plain/tiny", required_files);
  }
  CHECK(take_request_log().empty());
  CHECK(read_file(resolve("plain/tiny", RequiredFiles::chat_template) / "chat_template.jinja") == "template");
}

TEST_CASE_METHOD(MockHub, "the files that an index names are downloaded") {
  add_file("plain", "model.safetensors.index.json",
           R"({"weight_map": {"a": "1.safetensors", "b": "more/2.safetensors"}})");
  add_file("plain", "1.safetensors", "one");
  CHECK_THROWS_WITH(resolve("plain/tiny"), ContainsSubstring("lacks more/2.safetensors"));
  add_file("plain", "more/2.safetensors", "two");
  const fs::path directory = resolve("plain/tiny");
  CHECK(read_file(directory / "1.safetensors") == "one");
  CHECK(read_file(directory / "more/2.safetensors") == "two");
  take_request_log();
  resolve("plain/tiny");
  CHECK(take_request_log().empty());
}

TEST_CASE_METHOD(MockHub, "a single weight file beside an index is treated as in a local directory") {
  add_file("plain");
  add_file("plain", "model.safetensors.index.json", R"({"weight_map": {"a": "1.safetensors"}})");
  SECTION("an index without its files is stale") {
    CHECK(read_file(resolve("plain/tiny") / "model.safetensors") == kWeights);
    take_request_log();
    resolve("plain/tiny");
    CHECK(take_request_log().empty());
  }
  SECTION("two checkpoints are rejected before either is downloaded") {
    add_file("plain", "1.safetensors", "one");
    CHECK_THROWS_WITH(resolve("plain/tiny"), ContainsSubstring("plain/tiny contains two checkpoints"));
    CHECK_THAT(take_request_log(), !ContainsSubstring("files GET"));
  }
  SECTION("they are rejected even if the single file is cached") {
    add_file("plain", "1.safetensors", "one");
    write_test_file(resolve("plain/tiny", RequiredFiles::config) / "model.safetensors", kWeights);
    CHECK_THROWS_WITH(resolve("plain/tiny"), ContainsSubstring("two checkpoints"));
  }
}

TEST_CASE_METHOD(MockHub, "an index may not name a file outside its directory") {
  for (const std::string& name : {std::string("a/../../up"), (get_root() / "absolute").string()}) {
    fs::remove_all(get_cache_path("plain"));
    add_file("plain", "model.safetensors.index.json", R"({"weight_map": {"a": ")" + name + "\"}}");
    CHECK_THROWS_WITH(resolve("plain/tiny"), ContainsSubstring("not a file inside"));
  }
}

TEST_CASE_METHOD(MockHub, "a download survives HTTP 503, closed connections and a renamed repository") {
  add_file("plain");
  for (const std::string owner : {"busy", "renamed", "truncating"}) {
    add_file(owner);
    CHECK(read_file(resolve(owner + "/tiny") / "model.safetensors") == kWeights);
  }
  CHECK_THAT(take_request_log(), EndsWith("files GET c0ffee model.safetensors bytes=8-\n"));
}

TEST_CASE_METHOD(MockHub, "an earlier run's download is resumed, whether or not the server supports ranges") {
  for (const std::string owner : {"plain", "no-ranges"}) {
    add_file(owner);
    const fs::path partial_path = get_cache_path(owner) / "blobs" / (std::string(kWeightsHash) + ".incomplete");
    write_test_file(partial_path, "012");
    CHECK(read_file(resolve(owner + "/tiny") / "model.safetensors") == kWeights);
    CHECK_THAT(take_request_log(), EndsWith("files GET c0ffee model.safetensors bytes=3-\n"));
    CHECK_FALSE(fs::exists(partial_path));
  }
}

TEST_CASE_METHOD(MockHub, "concurrent callers download a file once") {
  add_file("plain");
  std::vector<std::future<fs::path>> callers(4);
  for (auto& caller : callers) caller = std::async(std::launch::async, [] { return resolve("plain/tiny"); });
  for (auto& caller : callers) CHECK(read_file(caller.get() / "model.safetensors") == kWeights);
  const std::string log = take_request_log();
  CHECK(log.find("files GET") == log.rfind("files GET"));
}

TEST_CASE_METHOD(MockHub, "the token gives access to a gated model, and is sent only to the hub") {
  add_file("gated");
  CHECK_THROWS_WITH(resolve("gated/tiny"), ContainsSubstring("accept its terms") && ContainsSubstring("set HF_TOKEN"));
  SECTION("from HF_TOKEN") { set_variable("HF_TOKEN", "test-token"); }
  SECTION("from HUGGING_FACE_HUB_TOKEN") { set_variable("HUGGING_FACE_HUB_TOKEN", "test-token"); }
  SECTION("from the token file") { write_test_file(get_root() / "home/token", "test-token\n"); }
  SECTION("from HF_TOKEN_PATH") {
    write_test_file(get_root() / "elsewhere", "test-token");
    set_variable("HF_TOKEN_PATH", get_root() / "elsewhere");
  }
  resolve("gated/tiny");
  CHECK_THAT(take_request_log(),
             EndsWith("hub GET c0ffee model.safetensors Bearer test-token\nfiles GET c0ffee model.safetensors\n"));
}

TEST_CASE_METHOD(MockHub, "with HF_HUB_OFFLINE, only the cache is used") {
  add_file("plain");
  set_variable("HF_HUB_OFFLINE", "True");
  CHECK_THROWS_WITH(resolve("plain/tiny"),
                    ContainsSubstring("HF_HUB_OFFLINE") && ContainsSubstring("rankwise download"));
  // A copied cache has no symbolic links, and no markers for absent files.
  const fs::path directory = get_cache_path("plain") / "snapshots" / kCommit;
  write_test_file(get_cache_path("plain") / "refs/main", kCommit);
  write_test_file(directory / "config.json", "{}");
  write_test_file(directory / "tokenizer.json", "{}");
  write_test_file(directory / "tokenizer_config.json", "{}");
  CHECK_THROWS_WITH(resolve("plain/tiny", RequiredFiles::tokenizer),
                    ContainsSubstring("generation_config.json") && ContainsSubstring(directory.string()));
  SECTION("with the file") { write_test_file(directory / "generation_config.json", "{}"); }
  SECTION("with a file list that shows its absence") {
    write_test_file(get_cache_path("plain") / "trees" / (std::string(kCommit) + ".json"),
                    R"({"format_version": 1, "files": {"model.safetensors": {}}})");
  }
  CHECK(resolve("plain/tiny", RequiredFiles::chat_template) == directory);
  CHECK_THROWS_WITH(resolve("plain/tiny"), ContainsSubstring("model.safetensors"));
  CHECK(take_request_log().empty());
}

TEST_CASE_METHOD(MockHub, "the most specific variable selects the cache directory") {
  add_file("plain");
  const auto get_cache_root = [] {
    return resolve("plain/tiny", RequiredFiles::config).parent_path().parent_path().parent_path();
  };
  unsetenv("HF_HOME");
  set_variable("XDG_CACHE_HOME", get_root() / "xdg");
  CHECK(get_cache_root() == get_root() / "xdg/huggingface/hub");
  set_variable("HF_HOME", get_root() / "home");
  CHECK(get_cache_root() == get_root() / "home/hub");
  set_variable("RANKWISE_TEST_ROOT", get_root());
  set_variable("RANKWISE_TEST_NAME", "name");
  set_variable("HF_HOME", "$RANKWISE_TEST_ROOT/${RANKWISE_TEST_NAME}s/$RANKWISE_TEST_UNSET");
  CHECK(get_cache_root() == get_root() / "names/$RANKWISE_TEST_UNSET/hub");
  set_variable("HF_HUB_CACHE", get_root() / "cache");
  CHECK(get_cache_root() == get_root() / "cache");
  set_variable("HF_HUB_CACHE", get_root() / "served/plain/tiny/config.json");
  CHECK_THROWS_WITH(get_cache_root(), ContainsSubstring("HF_HOME moves it"));
}

TEST_CASE_METHOD(MockHub, "each failure names its cause and remedy") {
  add_file("pickled", "pytorch_model.bin");
  add_file("quantized", "model.gguf");
  add_file("adapter", "adapter_config.json");
  fs::remove(get_root() / "served/adapter/tiny/config.json");
  CHECK_THROWS_WITH(resolve("adapter/tiny"), ContainsSubstring("LoRA"));
  CHECK_THROWS_WITH(resolve(get_root() / "served/adapter/tiny"), ContainsSubstring("LoRA"));
  add_file("oversized");
  add_file("bad-etag");
  CHECK_THROWS_WITH(resolve("plain/absent"), ContainsSubstring("no such model") && ContainsSubstring("HF_TOKEN"));
  CHECK_THROWS_WITH(resolve("pickled/tiny", RequiredFiles::config, "v9"), ContainsSubstring("no revision v9"));
  CHECK_THROWS_WITH(resolve("pickled/tiny"), ContainsSubstring(".bin") && ContainsSubstring("save_pretrained"));
  CHECK_THROWS_WITH(resolve("quantized/tiny"), ContainsSubstring("neither model.safetensors"));
  CHECK_THROWS_WITH(resolve("oversized/tiny"), ContainsSubstring("more than the 2 bytes"));
  CHECK_THROWS_WITH(resolve("bad-etag/tiny"), ContainsSubstring("no valid commit, ETag and size"));
  CHECK_THROWS_WITH(resolve("down/tiny"), ContainsSubstring("HTTP 503") && ContainsSubstring("try again"));
  CHECK_FALSE(fs::exists(get_cache_path("oversized") / "snapshots"));
}

}  // namespace
}  // namespace rankwise
