#include <fmt/format.h>

#include <set>

#include "cli/tiny_cli.hpp"
#include "core/json.hpp"

namespace rankwise::testing {
namespace {

namespace fs = std::filesystem;

class Sharding : public TinyCli {
 protected:
  CommandLine make_shard_command(const std::string& output, int rank_count) const {
    return make_rankwise_command({"shard", get_directory(), "--tp", std::to_string(rank_count), "-o", output});
  }

  static CommandLine make_generate_arguments(const std::string& model) {
    return {"generate", model, "-p", "two hosts", "-n", "20", "--dtype", "f32", "--device", "cpu", "--json"};
  }

  static fs::path get_rank_file(const fs::path& shards, int rank) {
    return shards / fmt::format("rank-{:05}-of-00004.safetensors", rank);
  }

  /// Maps every path under the model directory to its contents.
  std::map<fs::path, std::string> read_directory_tree() const {
    std::map<fs::path, std::string> found;
    for (const fs::directory_entry& entry : fs::recursive_directory_iterator(get_directory())) {
      found[entry] = entry.is_directory() ? "" : read_file(entry);
    }
    return found;
  }
};

TEST_CASE("every family's shards give the original's logits, bit for bit, at their own size and at others") {
  std::set<fs::path> seen;
  for (const fs::path name : TinyModel::list_names()) {
    if (!seen.insert(name.parent_path()).second) continue;
    const std::string rank_count = std::to_string(2 + seen.size() % 3);
    CAPTURE(name, rank_count);
    const TinyModel model(name);
    const auto logits = [&](const fs::path& directory) {
      const fs::path file = directory / "logits.npy";
      run_and_get_output(make_rankwise_command(
          {"logits", directory, "--tokens", "5,149,70", "--device", "cpu", "--tp", rank_count, "-o", file}));
      return read_file(file);
    };
    const std::string expected = logits(model.get_directory());
    run_and_get_output(
        make_rankwise_command({"shard", model.get_directory(), "--tp", "4", "-o", model.get_directory() / "four"}));
    CHECK((logits(model.get_directory() / "four") == expected));
  }
}

TEST_CASE_METHOD(
    Sharding, "shard and merge copy the config and tokenizer, including through symbolic links and non-ASCII paths") {
  const fs::path snapshot = get_path("café 模型");
  fs::create_directory(snapshot);
  create_file("tokenizer_config.json", "{}");
  create_file("pytorch_model.bin", "the same weights again");
  for (const fs::directory_entry& blob : fs::directory_iterator(get_directory())) {
    if (!blob.is_directory()) fs::create_symlink(".." / blob.path().filename(), snapshot / blob.path().filename());
  }
  const std::string expected = run_and_get_output(make_rankwise_command(make_generate_arguments(get_directory())));
  CHECK(run_and_get_output(make_rankwise_command(make_generate_arguments(snapshot))) == expected);

  const std::string shards = get_path("für 3");
  CHECK(run_and_get_output(make_mpirun_command(2) + make_rankwise_command({"shard", snapshot, "--tp", "3", "-o",
                                                                           shards + "/"})) == shards + "/\n");
  CHECK(Json::parse(run_and_get_output(make_rankwise_command({"merge", shards, "-o", get_path("whole"), "--json"}))) ==
        Json{{"folder", get_path("whole")}});
  std::set<std::string> names;
  for (const fs::directory_entry& entry : fs::directory_iterator(get_path("whole"))) {
    CHECK_FALSE(entry.is_symlink());
    names.insert(entry.path().filename());
  }
  CHECK(names == std::set<std::string>{"config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json"});
  for (const std::string& model : {shards, get_path("whole")}) {
    CHECK(run_and_get_output(make_rankwise_command(make_generate_arguments(model))) == expected);
  }

  fs::remove(get_path("model.safetensors"));
  check_fails(make_rankwise_command(make_generate_arguments(snapshot)), "cp -L");
}

TEST_CASE_METHOD(Sharding, "a directory is replaced only with --force, and never if it contains the source") {
  const CommandLine force{"--force"};
  fs::create_directory(get_path("out"));
  run_and_get_output(make_shard_command(get_path("out"), 4));
  check_fails(make_shard_command(get_path("out"), 2), "pass --force");
  run_and_get_output(make_shard_command(get_path("out"), 2) + force);
  CHECK_FALSE(fs::exists(get_rank_file(get_path("out"), 0)));

  fs::create_directories(get_path("home/config.json"));
  fs::create_directory_symlink(get_path("home"), get_path("linked.rankwise-partial"));
  fs::create_directory(get_path("other"));
  create_file("other/model.safetensors", "another model");
  fs::create_directory(get_path("tuned"));
  create_file("tuned/generation_config.json", "{}");
  fs::create_directory_symlink(get_path("out"), get_path("link"));
  const auto before = read_directory_tree();
  check_fails(make_shard_command(get_directory(), 2) + force, "contains the source model");
  check_fails(make_rankwise_command({"merge", get_path("out"), "-o", get_path("link")}) + force,
              "contains the source model");
  check_fails(make_shard_command(get_path("home"), 2) + force, "config.json to be a file");
  check_fails(make_shard_command(get_path("linked"), 2) + force, "symbolic link");
  check_fails(make_shard_command(get_path("other"), 2) + force, "model.safetensors is not part of the new model");
  check_fails(make_shard_command(get_path("tuned"), 2) + force, "generation_config.json is not part of the new model");
  check_fails(make_shard_command(get_path("config.json"), 2) + force, "config.json");
  check_fails(make_shard_command(get_path("absent/out"), 2), "cannot write");
  check_fails(make_rankwise_command({"shard", get_directory(), "-o", get_path("new")}), "--tp is required");
  CHECK((read_directory_tree() == before));
}

TEST_CASE_METHOD(Sharding, "--force replaces the previous output and keeps all other files") {
  fs::create_directory(get_path("additional_chat_templates"));
  create_file("additional_chat_templates/rag.jinja", "old");
  run_and_get_output(make_shard_command(get_path("out"), 4));
  CHECK(read_file(get_path("out/additional_chat_templates/rag.jinja")) == "old");
  create_file("additional_chat_templates/rag.jinja", "new");
  fs::create_directory(get_path("out/logs"));
  fs::create_directory(get_path("out.rankwise-replaced"));
  const auto unrelated_files = {"out/notes.txt", "out/logs/run.log", "out/lora.safetensors", "out.rankwise-replaced/a"};
  for (const char* name : unrelated_files) create_file(name, name);

  run_and_get_output(make_rankwise_command({"merge", get_directory(), "-o", get_path("out"), "--force"}));
  for (const char* name : unrelated_files) CHECK(read_file(get_path(name)) == name);
  CHECK(read_file(get_path("out/additional_chat_templates/rag.jinja")) == "new");
  CHECK_FALSE(fs::exists(get_rank_file(get_path("out"), 0)));
  CHECK_FALSE(fs::exists(get_path("out.rankwise-partial")));
  CHECK(run_and_get_output(make_rankwise_command(make_generate_arguments(get_path("out")))) ==
        run_and_get_output(make_rankwise_command(make_generate_arguments(get_directory()))));
}

TEST_CASE_METHOD(Sharding, "a failed write leaves the source and the existing output directory unchanged") {
  run_and_get_output(make_shard_command(get_path("out"), 4));
  const auto before = read_directory_tree();
  const CommandLine small_disk{"sh", "-c", R"(ulimit -f 40 && exec "$@")", "sh"};
  check_fails(small_disk + make_shard_command(get_path("out"), 2) + CommandLine{"--force"}, "File too large");
  check_fails(small_disk + make_rankwise_command({"merge", get_path("out"), "-o", get_path("whole")}),
              "File too large");
  CHECK((read_directory_tree() == before));
}

TEST_CASE_METHOD(Sharding,
                 "an interrupted shard leaves no output, and the next run clears a killed one's staging directory") {
  fs::rename(get_path("model.safetensors"), get_path("1.safetensors"));
  create_file("model.safetensors.index.json", R"({"weight_map": {"all": "1.safetensors"}})"
                                              "\n");
  // The index is a FIFO, which blocks the command after it creates its staging directory. A second command runs
  // meanwhile.
  const auto run_with_signal = [&](const char* signal) {
    const char* const script = R"(
      index=$1 signal=$2 && shift 2
      text=$(cat "$index") && rm "$index" && mkfifo "$index"
      "$@" &
      exec 3> "$index"
      rm "$index" && echo "$text" > "$index"
      "$@" 2>&1
      kill -s "$signal" $!
      (echo "$text" >&3)
      exec 3>&-
      wait $!)";
    return run_process(CommandLine{"sh", "-c", script, "sh", get_path("model.safetensors.index.json"), signal} +
                       make_shard_command(get_path("out"), 2));
  };
  const auto before = read_directory_tree();
  const CommandResult interrupted = run_with_signal("TERM");
  CHECK_THAT(interrupted.output, ContainsSubstring("another process is writing"));
  CHECK_THAT(interrupted.errors, ContainsSubstring("interrupted"));
  CHECK((read_directory_tree() == before));

  run_with_signal("KILL");
  CHECK_FALSE(fs::exists(get_path("out")));
  create_file("out.rankwise-partial/leftover", "");
  run_and_get_output(make_shard_command(get_path("out"), 2));
  CHECK_FALSE(fs::exists(get_path("out/leftover")));
  fs::remove_all(get_path("out"));
  CHECK((read_directory_tree() == before));
}

TEST_CASE_METHOD(Sharding, "a corrupt or missing rank file terminates every rank with one message") {
  const fs::path shards = get_path("four");
  run_and_get_output(make_shard_command(shards, 4));
  std::string bytes = read_file(get_rank_file(shards, 1));
  bytes[bytes.size() / 2] ^= 1;
  write_file(get_rank_file(shards, 1), bytes);
  for (const int rank_count : {4, 3}) {
    check_fails(make_mpirun_command(rank_count) + make_rankwise_command(make_generate_arguments(shards)),
                "rank-00001-of-00004.safetensors is corrupt");
  }
  fs::remove(get_rank_file(shards, 1));
  check_fails(make_mpirun_command(4) + make_rankwise_command(make_generate_arguments(shards)),
              "rank 1: " + get_rank_file(shards, 1).string() + " is missing");
}

TEST_CASE_METHOD(Sharding, "a GGUF file or directory, and a Git LFS pointer, are rejected with a remedy") {
  fs::create_directory(get_path("gguf"));
  const std::string gguf = create_file("gguf/model-Q4_K_M.gguf", "GGUF");
  for (const std::string& model : {gguf, get_path("gguf")}) {
    check_fails(make_rankwise_command(make_generate_arguments(model)), "is a GGUF model");
  }
  for (const char* name : {"model.safetensors", "tokenizer.json", "config.json"}) {
    create_file(name, "version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 1\n");
    check_fails(make_rankwise_command(make_generate_arguments(get_directory())),
                std::string(name) + " is a Git LFS pointer");
  }
}

TEST_CASE_METHOD(Sharding, "two hosts that each store only their ranks' files generate one host's text", "[hosts]") {
  const CommandLine unshare{"unshare", "--map-root-user", "--net", "--mount", "--uts"};
  if (run_process(unshare + CommandLine{"sh", "-c", "PATH=$PATH:/usr/sbin ip link add type veth"}).status != 0) {
    SKIP("this user cannot make network namespaces, or iproute2 is not installed");
  }
  run_and_get_output(make_shard_command(get_path("a"), 4));
  const std::string expected =
      run_and_get_output(make_mpirun_command(4) + make_rankwise_command(make_generate_arguments(get_directory())));
  fs::copy(get_path("a"), get_path("b"));
  for (int rank = 0; rank < 4; ++rank) fs::remove(get_rank_file(get_path(rank < 2 ? "b" : "a"), rank));

  const CommandLine launch{"env", "RANKWISE=" + make_rankwise_command({}).front(), "tests/cli/two_hosts.sh",
                           get_directory()};
  CHECK(run_and_get_output(unshare + launch + make_generate_arguments(get_path("model"))) == expected);
  check_fails(make_mpirun_command(4) + make_rankwise_command(make_generate_arguments(get_path("a"))),
              "rank-00002-of-00004.safetensors is missing");
}

}  // namespace
}  // namespace rankwise::testing
