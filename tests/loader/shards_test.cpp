#include <catch2/catch_test_macros.hpp>
#include <catch2/generators/catch_generators.hpp>
#include <catch2/matchers/catch_matchers_string.hpp>
#include <cstring>
#include <fstream>
#include <random>
#include <set>

#include "core/json.hpp"
#include "loader/export.hpp"
#include "loader/shards/manifest.hpp"
#include "loader/weight_loader.hpp"
#include "models/registry.hpp"
#include "support/ranks.hpp"
#include "support/stored_tensors.hpp"
#include "support/tiny_model.hpp"

namespace rankwise::testing {
namespace {

namespace fs = std::filesystem;
using Catch::Matchers::ContainsSubstring;

constexpr const char* kUnsharded = "tests/data/shards/plain";
constexpr const char* kVersion1 = "tests/data/shards/v1";

void ignore_progress(Index /*done*/, Index /*total*/) {}

ModelSpec read_stored_spec(const fs::path& directory) {
  ModelSpec spec = read_model_spec(directory);
  spec.open_checkpoint(directory);
  return spec;
}

class ShardsFixture {
 protected:
  fs::path make_directory() {
    const fs::path directory = scratch_.get_path() / std::to_string(++directory_count_);
    fs::create_directory(directory);
    return directory;
  }

  fs::path shard_checkpoint(const fs::path& source, int rank_count) {
    const fs::path directory = make_directory();
    const ModelSpec spec = read_stored_spec(source);
    write_shards(Checkpoint(source, spec.naming), spec.list_weights(), rank_count, directory, ignore_progress);
    copy_auxiliary_files(source, directory);
    return directory;
  }

  fs::path merge_checkpoint(const fs::path& source, Index file_bytes = 1 << 30) {
    const fs::path directory = make_directory();
    write_merged(*open_tensor_store(source), directory, ignore_progress, file_bytes);
    copy_auxiliary_files(source, directory);
    return directory;
  }

  fs::path copy_directory(const fs::path& source) {
    const fs::path directory = make_directory();
    fs::copy(source, directory);
    return directory;
  }

  /// Returns the values of every slice in a rank's weight plans.
  static std::vector<float> load_local_values(const fs::path& directory, const ModelSpec& spec, Shard shard) {
    Checkpoint checkpoint(directory, spec.naming);
    checkpoint.validate_tensors(spec.list_weights(), shard);
    checkpoint.select_shard(shard);
    std::vector<float> values;
    for (const WeightSpec& weight : spec.list_weights()) {
      for (const SliceCopy& copy : plan_weight(weight, shard).copies) {
        const Index row_count = copy.source.rows.size();
        const Index column_count = copy.source.columns.size();
        values.resize(values.size() + row_count * column_count);
        checkpoint.read(copy.tensor, copy.source,
                        {&values.end()[-row_count * column_count], DType::f32, row_count, column_count, column_count});
      }
    }
    return values;
  }

  static void check_loads_like(const fs::path& original, const fs::path& directory) {
    const ModelSpec spec = read_stored_spec(original);
    for (const int size : {1, 2, 3, 4, 7}) {
      for (Shard shard{0, size}; shard.rank < size; ++shard.rank) {
        CAPTURE(shard.rank, size);
        CHECK((load_local_values(directory, spec, shard) == load_local_values(original, spec, shard)));
      }
    }
  }

 private:
  TemporaryDirectory scratch_;
  int directory_count_ = 0;
};

TEST_CASE_METHOD(ShardsFixture,
                 "every family round-trips through 4 and 3 shards bit for bit, and its shards load at any tp_size") {
  std::set<fs::path> seen;
  for (const fs::path name : TinyModel::list_names()) {
    if (!seen.insert(name.parent_path()).second) continue;
    CAPTURE(name);
    const TinyModel model(name);
    const fs::path four = shard_checkpoint(model.get_directory(), 4);
    CHECK((read_stored_tensors(merge_checkpoint(shard_checkpoint(four, 3))) ==
           read_stored_tensors(model.get_directory())));
    check_loads_like(model.get_directory(), four);
  }
}

TEST_CASE_METHOD(ShardsFixture,
                 "a version 1 directory loads and merges, unused tensors and the tied head's copy included") {
  check_loads_like(kUnsharded, kVersion1);
  CHECK((read_stored_tensors(merge_checkpoint(kVersion1)) == read_stored_tensors(kUnsharded)));
  const fs::path many_files = merge_checkpoint(shard_checkpoint(kVersion1, 9), 1000);
  CHECK(fs::exists(many_files / "model.safetensors.index.json"));
  CHECK((read_stored_tensors(many_files) == read_stored_tensors(kUnsharded)));
  check_loads_like(kUnsharded, many_files);
}

TEST_CASE_METHOD(ShardsFixture, "only stacked tensors need version 2, which splits each of their matrices") {
  CHECK(read_json(shard_checkpoint(TinyModel("mixtral/plain").get_directory(), 2) / kManifestFile)["version"] == 1);

  const TinyModel model("granite-moe/plain");
  const fs::path directory = shard_checkpoint(model.get_directory(), 2);
  Json manifest = read_json(directory / kManifestFile);
  const std::string stack = "model.layers.0.block_sparse_moe.output_linear.weight";
  CHECK(manifest["version"] == 2);
  CHECK(manifest["stacks"][stack]["shape"].dump() == "[4,24,136]");
  CHECK(manifest["tensors"][stack + "[0]"]["pieces"][1]["ranges"].dump() == "[[64,136]]");
  CHECK(manifest["tensors"][stack + "[1]"]["pieces"][1]["ranges"].dump() == "[[128,136]]");

  REQUIRE(fs::remove(directory / "rank-00000-of-00002.safetensors"));
  const ModelSpec spec = read_model_spec(directory);
  CHECK((load_local_values(directory, spec, {1, 2}) == load_local_values(model.get_directory(), spec, {1, 2})));

  manifest["tensors"].erase(stack + "[3]");
  write_file(directory / kManifestFile, manifest.dump());
  CHECK_THROWS_WITH(open_tensor_store(directory), ContainsSubstring("matrix 3 of stack " + stack));
}

TEST_CASE_METHOD(ShardsFixture, "shard writes the pieces and checksums that the format's description gives") {
  const Json written = read_json(shard_checkpoint(kUnsharded, 3) / kManifestFile);
  const Json described = read_json(fs::path(kVersion1) / kManifestFile);
  for (const char* key : {"format", "version", "tp_size", "tensors"}) {
    CHECK(serialize_sorted_json(written.at(key)) == serialize_sorted_json(described.at(key)));
  }
}

TEST_CASE_METHOD(ShardsFixture,
                 "at the manifest's tp_size a rank needs only its own file, and has the same fingerprint") {
  const ModelSpec spec = read_model_spec(kUnsharded);
  const fs::path host = copy_directory(kVersion1);
  for (const char* name : {"rank-00000-of-00003", "rank-00002-of-00003", "unused"}) {
    REQUIRE(fs::remove(host / (std::string(name) + ".safetensors")));
  }
  CHECK((load_local_values(host, spec, {1, 3}) == load_local_values(kUnsharded, spec, {1, 3})));
  CHECK(Checkpoint(host, {}).compute_fingerprint() == Checkpoint(kVersion1, {}).compute_fingerprint());
  CHECK_THROWS_WITH(load_local_values(host, spec, {1, 2}),
                    ContainsSubstring("is missing") && ContainsSubstring("With 3 ranks"));
  CHECK_THROWS_WITH(merge_checkpoint(host), ContainsSubstring("is missing"));
}

TEST_CASE_METHOD(ShardsFixture,
                 "a checkpoint with other values has another fingerprint, and its rank files are rejected") {
  const fs::path tuned = copy_directory(kUnsharded);
  std::string bytes = read_file(tuned / "model.safetensors");
  bytes[bytes.size() - 2] ^= 1;  // In the final norm.
  write_file(tuned / "model.safetensors", bytes);
  const fs::path original_shards = shard_checkpoint(kUnsharded, 1);
  const fs::path tuned_shards = shard_checkpoint(tuned, 1);
  CHECK(Checkpoint(tuned, {}).compute_fingerprint() != Checkpoint(kUnsharded, {}).compute_fingerprint());
  CHECK(Checkpoint(tuned_shards, {}).compute_fingerprint() != Checkpoint(original_shards, {}).compute_fingerprint());
  fs::rename(tuned_shards / "rank-00000-of-00001.safetensors", original_shards / "rank-00000-of-00001.safetensors");
  CHECK_THROWS_WITH(load_local_values(original_shards, read_model_spec(kUnsharded), {}),
                    ContainsSubstring("from another model"));
}

TEST_CASE_METHOD(ShardsFixture, "a flipped bit anywhere in a rank's file is reported by a group of any size") {
  const ModelSpec spec = read_model_spec(kUnsharded);
  const fs::path directory = copy_directory(kVersion1);
  const int size = GENERATE(1, 2, 3, 4);
  const auto load_all = [&] {
    for (int rank = 0; rank < size; ++rank) load_local_values(directory, spec, {rank, size});
  };
  std::mt19937 random(size);
  for (int rank = 0; rank < 3; ++rank) {
    const std::string name = fmt::format("rank-{:05}-of-00003.safetensors", rank);
    const std::string intact = read_file(directory / name);
    // Steps are shorter than the smallest tensor.
    for (std::size_t offset = 0; offset < intact.size(); offset += 1 + random() % 47) {
      CAPTURE(size, offset);
      std::string damaged = intact;
      damaged[offset] = static_cast<char>(damaged[offset] ^ (1 << random() % 8));
      std::fstream(directory / name) << damaged;
      CHECK_THROWS_WITH(load_all(), ContainsSubstring(name));
    }
    write_file(directory / name, intact);
  }
  CHECK_NOTHROW(load_all());
}

TEST_CASE_METHOD(ShardsFixture, "a corrupt manifest, or one of a newer version, is rejected with the cause") {
  const fs::path directory = copy_directory(kVersion1);
  const Json intact = read_json(directory / kManifestFile);
  const std::string embedding = "/tensors/model.embed_tokens.weight";
  for (const auto& [pointer, value, message] : std::initializer_list<std::tuple<std::string, Json, const char*>>{
           {"/version", 3, "use a newer rankwise"},
           {"/format", "other", "not a manifest"},
           {"/tp_size", 5, "4 files for 5 ranks"},
           {"/files/0/name", "../rank-00000-of-00003.safetensors", "not a file inside"},
           {"/files/0/name", "rank-00001-of-00003.safetensors", "does not match"},
           {"/files/0/header_checksum", "12", "not a checksum"},
           {embedding + "/axis", 2, "cannot be split"},
           {embedding + "/dtype", "F16", "does not match"},
           {embedding + "/pieces/1/file", 4, "not listed"},
           {embedding + "/pieces/1/ranges/0/0", 65, "leave a gap"},
           {embedding + "/pieces/2/ranges/0/1", 151, "outside its tensor"},
           {embedding + "/pieces/2/ranges/0/1", 1e30, "not a size"},
       }) {
    Json damaged = intact;
    damaged.at(Json::json_pointer(pointer)) = value;
    write_file(directory / kManifestFile, damaged.dump());
    CHECK_THROWS_WITH(load_local_values(directory, read_model_spec(kUnsharded), {}), ContainsSubstring(message));
  }
}

TEST_CASE_METHOD(ShardsFixture,
                 "a large matrix is sharded without loss, and a rank reads at most 1.05 times its part of it") {
  constexpr Index kSize = 1700;  // A rank's part takes several chunks, and rows do not end where blocks do.
  const WeightSpec weight{{{"w", {kSize, kSize}, ShardingSpec{GENERATE(Axis::rows, Axis::columns), kSize, 100}}},
                          GENERATE(false, true)};
  const fs::path source = make_directory();
  std::string bytes = SafetensorsLayout({{"w", TensorInfo("F32", {kSize, kSize})}}).header;
  std::generate_n(std::back_inserter(bytes), kSize * kSize * 4, std::minstd_rand(1));
  write_file(source / "model.safetensors", bytes);
  const auto shard_weight = [&](const fs::path& from, int rank_count) {
    const fs::path directory = make_directory();
    write_shards(Checkpoint(from, {}), std::span(&weight, 1), rank_count, directory, ignore_progress);
    return directory;
  };
  const fs::path two = shard_weight(shard_weight(source, 1), 2);
  CHECK((read_stored_tensors(merge_checkpoint(shard_weight(two, 5))) == read_stored_tensors(source)));

  Checkpoint checkpoint(two, {});
  checkpoint.select_shard({1, 2});
  Rank rank = make_isolated_rank(Device::cpu, {1, 2});
  rank.thread_count = 3;
  WeightLoader(checkpoint, rank).load_matrix(weight);
  constexpr Index kPlanned = 900 * kSize * 4;
  CHECK(checkpoint.get_bytes_read() >= kPlanned);
  CHECK(checkpoint.get_bytes_read() <= kPlanned * 105 / 100);
}

}  // namespace
}  // namespace rankwise::testing
