#include <sys/syscall.h>
#include <unistd.h>

#include <atomic>
#include <catch2/catch_test_macros.hpp>
#include <catch2/generators/catch_generators.hpp>
#include <catch2/matchers/catch_matchers_string.hpp>
#include <numeric>

#include "loader/checkpoint.hpp"
#include "loader/config.hpp"
#include "loader/weight_loader.hpp"
#include "support/device_data.hpp"
#include "support/ranks.hpp"
#include "support/stored_tensors.hpp"
#include "support/tiny_model.hpp"

namespace {

std::atomic<rankwise::Index> pread_call_count;
std::atomic<rankwise::Index> bytes_read;

}  // namespace

// Overrides the C library's pread in this program, to count the loader's reads.
// NOLINTNEXTLINE(readability-inconsistent-declaration-parameter-name)
extern "C" ssize_t pread(int file, void* target, size_t bytes, off_t offset) {
  ++pread_call_count;
  bytes_read += static_cast<rankwise::Index>(bytes);
  return syscall(SYS_pread64, file, target, bytes, offset);
}

namespace rankwise::testing {
namespace {

using Catch::Matchers::ContainsSubstring;

std::string make_safetensors(const std::string& header, const std::string& data) {
  const auto length = std::bit_cast<std::array<char, 8>>(header.size());
  return std::string(length.begin(), length.end()) + header + data;
}

/// A model directory whose files are written without the product's writer.
class ModelDirectoryFixture {
 public:
  const std::filesystem::path& get_directory() const { return directory_.get_path(); }
  void write(const char* name, const std::string& bytes) const { write_file(get_directory() / name, bytes); }

  /// Writes `tensors` as f32 matrices.
  void store_tensors(const std::map<std::string, HostMatrix>& tensors, const char* file = "model.safetensors") const {
    std::string header = R"({"__metadata__": {"format": "pt"})";
    std::string data;
    for (const auto& [name, table] : tensors) {
      const std::size_t start = data.size();
      data.resize(start + table.get_row_count() * table.get_column_count() * sizeof(float));
      table.write_to(
          {&data[start], DType::f32, table.get_row_count(), table.get_column_count(), table.get_column_count()});
      header += fmt::format(R"(, "{}": {{"dtype": "F32", "shape": [{}, {}], "data_offsets": [{}, {}]}})", name,
                            table.get_row_count(), table.get_column_count(), start, data.size());
    }
    write(file, make_safetensors(header + "}", data));
  }

  void verify_checkpoint(const NamingRules& rules = {}, Shard shard = {}) const {
    Checkpoint(get_directory(), rules).validate_tensors(std::vector{make_replicated_spec("w", {2, 2})}, shard);
  }

 private:
  TemporaryDirectory directory_;
};

HostMatrix download_weight(Backend& backend, const Weight& weight) {
  std::vector<Token> ids(weight.get_row_count());
  std::ranges::iota(ids, 0);
  const GuardedArray<Token> on_device(backend, ids);
  const GuardedMatrix rows(backend, weight.get_row_count(), weight.get_column_count());
  backend.run(EmbedOp{.table = &weight, .ids = on_device.data(), .output = rows.get_view()});
  return rows.read();
}

DEVICE_TEST("a rank reads the bytes of its own slice and no others", "") {
  const bool transposed = GENERATE(false, true);
  const Axis axis = GENERATE(Axis::rows, Axis::columns);
  const DType type = GENERATE(DType::f32, DType::bf16);
  CAPTURE(transposed, axis, type);
  Random random(1);
  const HostMatrix stored = HostMatrix::make_random(random, 1100, 1100, type);  // A slice spans several loader chunks.
  const ModelDirectoryFixture files;
  files.store_tensors({{"w", stored}});
  const Checkpoint checkpoint(files.get_directory(), {});
  Rank rank = make_isolated_rank(device, {1, 2}, type);
  rank.thread_count = 3;

  pread_call_count = bytes_read = 0;
  const auto weight =
      WeightLoader(checkpoint, rank).load_matrix({{{"w", {1100, 1100}, ShardingSpec{axis, 1100, 100}}}, transposed});
  CHECK(bytes_read == 600 * 1100 * 4);
  // For each of two chunks, full rows take one read, and a column slice takes one for each stored row.
  CHECK(pread_call_count <= 2 * (axis == Axis::rows && !transposed ? 1 : 1100));

  const Index first_row = axis == Axis::rows ? 500 : 0;
  const Index first_column = 500 - first_row;
  HostMatrix expected(1100 - (transposed ? first_column : first_row), 1100 - (transposed ? first_row : first_column));
  for (Index i = 0; i < expected.get_row_count(); ++i) {
    for (Index j = 0; j < expected.get_column_count(); ++j) {
      expected[i][j] = stored[first_row + (transposed ? j : i)][first_column + (transposed ? i : j)];
    }
  }
  CHECK((download_weight(*rank.backend, *weight) == expected));
}

TEST_CASE_METHOD(ModelDirectoryFixture, "an outer index selects one expert's codes and scales from stacked tensors") {
  // Three experts of [3, 4] codes, which count up from 0, with a scale for each [2, 3] block.
  std::string codes(36, '\0');
  std::ranges::iota(codes, '\0');
  std::array<float, 12> scales{};
  std::iota(scales.begin(), scales.end(), 1.0F);  // NOLINT(modernize-use-ranges): floats are not incrementable.
  write_stored_tensors(
      get_directory(),
      {{"w", {"I8", {3, 3, 4}, codes}},
       {"w_scale", {"F32", {3, 2, 2}, {reinterpret_cast<const char*>(scales.data()), sizeof scales}}}});
  const Checkpoint checkpoint(get_directory(), {},
                              QuantizationConfig{{{{WeightEncoding::int8, {2, 3}}}}, get_byte_layout});
  const WeightSpec spec{{{"w", {3, 3, 4}, ShardingSpec{Axis::columns, 4, 2}, 1}}};
  checkpoint.validate_tensors(std::span(&spec, 1));

  const Rank rank = make_isolated_rank(Device::cpu, {1, 2});
  WeightLoader loader(checkpoint, rank);
  const std::vector<double> expected{14 * 5, 15 * 6, 18 * 5, 19 * 6, 22 * 7, 23 * 8};
  const HostMatrix dense = download_weight(*rank.backend, *loader.load_matrix(spec));
  const auto quantized = loader.load_linear_weight(spec);
  CHECK(quantized->get_format().group_starts == std::vector<Index>{0, 1});
  HostMatrix identity(2, 2);
  identity[0][0] = identity[1][1] = 1;
  const GuardedMatrix input(*rank.backend, identity);
  const GuardedMatrix output(*rank.backend, 2, 3);
  rank.backend->run(
      LinearOp{.input = input.get_view(), .weight = quantized.get(), .epilogue = StoreEpilogue{output.get_view()}});
  const HostMatrix transposed = output.read();
  for (Index i = 0; i < 6; ++i) {
    CHECK(dense[i / 2][i % 2] == expected[i]);
    CHECK(transposed[i % 2][i / 2] == expected[i]);
  }
}

TEST_CASE_METHOD(ModelDirectoryFixture, "tensors must be the declared ones, in the declared shapes") {
  const HostMatrix square(2, 2);
  store_tensors({{"other", square}});
  CHECK_THROWS_WITH(verify_checkpoint(), ContainsSubstring("tensor w is missing"));
  store_tensors({{"w", HostMatrix(4, 1)}});
  CHECK_THROWS_WITH(verify_checkpoint(), ContainsSubstring("[4, 1]") && ContainsSubstring("[2, 2]"));
  store_tensors({{"w", square}, {"a.mask", square}});
  CHECK_THROWS_WITH(verify_checkpoint(), ContainsSubstring("unexpected tensor 'a.mask'"));
  CHECK_NOTHROW(verify_checkpoint({.unused_suffixes = {".mask"}}));
  for (const char* name : {"model.w", "model.model.w", "base.w", "model.base.w", "_orig_mod.base.w", "module.w",
                           "module._orig_mod.model.w", "base._orig_mod.w"}) {
    store_tensors({{name, square}});
    CHECK_NOTHROW(verify_checkpoint({"base."}));
  }
  store_tensors({{"a.qweight", square}});
  CHECK_THROWS_WITH(verify_checkpoint(), ContainsSubstring("is quantized") && ContainsSubstring("use the unquantized"));
  store_tensors({{"w", square}, {"score.weight", square}});
  CHECK_THROWS_WITH(verify_checkpoint(), ContainsSubstring("classification head"));
  store_tensors({{"base_model.model.w.lora_A.weight", square}});
  CHECK_THROWS_WITH(verify_checkpoint(), ContainsSubstring("LoRA adapter") && ContainsSubstring("merge_and_unload"));
  store_tensors({{"model.w", square}, {"w", square}});
  CHECK_THROWS_WITH(verify_checkpoint({"model."}), ContainsSubstring("twice"));
}

TEST_CASE_METHOD(ModelDirectoryFixture, "a tied tensor may be stored under either name, or under both if they agree") {
  const NamingRules tied{.aliases = {{"head", "w"}}};
  HostMatrix table(2, 2, 1);
  for (const char* name : {"w", "head", "model.head"}) {
    store_tensors({{name, table}});
    CHECK_NOTHROW(verify_checkpoint(tied));
  }
  store_tensors({{"w", table}, {"head", table}});
  CHECK_NOTHROW(verify_checkpoint(tied));
  table[1][1] = 2;
  store_tensors({{"w", HostMatrix(2, 2, 1)}, {"head", table}});
  CHECK_THROWS_WITH(verify_checkpoint(tied), ContainsSubstring("differ") && ContainsSubstring("tie_word_embeddings"));
  CHECK_NOTHROW(verify_checkpoint(tied, {0, 2}));
  CHECK_THROWS_WITH(verify_checkpoint(tied, {1, 2}), ContainsSubstring("differ"));
}

TEST_CASE_METHOD(ModelDirectoryFixture, "a file that is truncated at any offset is rejected") {
  store_tensors({{"w", HostMatrix(2, 2)}});
  const std::string intact_bytes = read_file(get_directory() / "model.safetensors");
  for (std::size_t size = 0; size < intact_bytes.size(); ++size) {
    write("model.safetensors", intact_bytes.substr(0, size));
    CHECK_THROWS_WITH(verify_checkpoint(), ContainsSubstring("model.safetensors is truncated"));
  }
}

TEST_CASE_METHOD(ModelDirectoryFixture, "a corrupt file, or one in another format, is rejected with the cause") {
  const auto tensor = [](const char* type, const char* shape, const char* offsets) {
    return make_safetensors(
        fmt::format(R"({{"w": {{"dtype": "{}", "shape": {}, "data_offsets": {}}}}})", type, shape, offsets),
        std::string(16, '\0'));
  };
  const std::vector<std::pair<std::string, const char*>> files{
      {"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"},
      {"<!DOCTYPE html>", "not a safetensors file"},
      {make_safetensors("{\"w\": ", ""), "corrupt header"},
      {make_safetensors("[]", ""), "corrupt header"},
      {tensor("F32", "\"2x2\"", "[0, 16]"), "corrupt header"},
      {"GGUF" + std::string(4, '\0'), "GGUF"},
      {std::string("\x01\xE1\xF5\x05\0\0\0\0", 8), "header length of 100000001"},
      {make_safetensors(" 7", ""), "not a JSON object"},
      {make_safetensors(R"({"__metadata__": {"a": 1}})", ""), "metadata"},
      {make_safetensors("{\"w\": " + std::string(100'000, '[') + std::string(100'000, ']') + "}", ""), "nested"},
      {tensor("F32", "[2, 2]", "[0, 12]"), "does not fit"},
      {tensor("F32", "[-2, -2]", "[0, 16]"), "-2 is not a size"},
      {tensor("F32", "[2.5, 2]", "[0, 16]"), "2.5 is not a size"},
      {tensor("F32", "[4611686018427387905, 4]", "[0, 16]"), "does not fit"},
      {tensor("F32", "[2, 2]", "[-16, 0]"), "-16 is not a size"},
      {tensor("F32", "[2, 2]", "[16, 0]"), "not a range"},
      {tensor("F32", "[2, 2]", "[0, 16, 32]"), "not a range"},
      {tensor("F32", "[2, 2]", "[18446744073709551600, 0]"), "not a size"},
      {tensor("F16", "[2, 2]", "[8, 16]"), "leave a gap"},
      {tensor("F16", "[2, 2]", "[0, 8]"), "8 bytes follow its last tensor"},
      {tensor("F32", "[2, 2]", R"([0, 16]}, "v": {"dtype": "U8", "shape": [4], "data_offsets": [12, 16])"), "overlap"},
      {tensor("Q4_K", "[2, 2]", "[0, 16]"), "not a safetensors type"},
      {tensor("I32", "[2, 2]", "[0, 16]"), "only unquantized"},
  };
  for (const auto& [bytes, message] : files) {
    write("model.safetensors", bytes);
    CHECK_THROWS_WITH(verify_checkpoint(), ContainsSubstring(message));
  }
}

TEST_CASE_METHOD(ModelDirectoryFixture, "a tensor at an odd offset is read, beside buffers of any type and shape") {
  const std::string header = R"({"a.mask": {"dtype": "BOOL", "shape": [1, 1, 3], "data_offsets": [0, 3]},
                                 "b.mask": {"dtype": "F64", "shape": [0, 2], "data_offsets": [3, 3]},
                                 "w": {"dtype": "BF16", "shape": [2, 2], "data_offsets": [3, 11]}})";
  for (const char* padding : {"", " "}) {
    write("model.safetensors", make_safetensors(padding + header + padding, "abc\x80\x3F\x20\x40\x40\xC0\x80\x40"));
    verify_checkpoint({.unused_suffixes = {".mask"}});
    std::vector<float> values(4);
    Checkpoint(get_directory(), {}).read("w", {{0, 2}, {0, 2}}, {values.data(), DType::f32, 2, 2, 2});
    CHECK(values == std::vector<float>{1, 2.5, -3, 4});
  }
}

TEST_CASE_METHOD(ModelDirectoryFixture, "a directory's weights are one file, or those of an index") {
  CHECK_THROWS_WITH(verify_checkpoint(), ContainsSubstring("neither model.safetensors"));
  write("pytorch_model.bin", "");
  CHECK_THROWS_WITH(verify_checkpoint(), ContainsSubstring("save_pretrained"));
  write("model.safetensors.index.json", "{}");
  CHECK_THROWS_WITH(verify_checkpoint(), ContainsSubstring("weight_map"));
  for (const char* outside : {"../1.safetensors", "a/../../1.safetensors", "/absent/1.safetensors", ""}) {
    write("model.safetensors.index.json", fmt::format(R"({{"weight_map": {{"w": "{}"}}}})", outside));
    CHECK_THROWS_WITH(verify_checkpoint(), ContainsSubstring("not a file inside"));
  }
  write("model.safetensors.index.json", R"({"weight_map": {"w": "1.safetensors"}})");
  CHECK_THROWS_WITH(verify_checkpoint(), ContainsSubstring("cannot open") && ContainsSubstring("1.safetensors"));
  store_tensors({{"w", HostMatrix(2, 2)}}, "1.safetensors");
  CHECK_NOTHROW(verify_checkpoint());
  std::filesystem::remove(get_directory() / "model.safetensors.index.json");
  CHECK_THROWS_WITH(verify_checkpoint(), ContainsSubstring("has safetensors files, but"));
}

TEST_CASE_METHOD(ModelDirectoryFixture, "model.safetensors beside an index of other files is ambiguous") {
  store_tensors({{"w", HostMatrix(2, 2)}});
  write("model.safetensors.index.json", R"({"weight_map": {"w": "model.safetensors"}})");
  CHECK_NOTHROW(verify_checkpoint());
  write("model.safetensors.index.json", R"({"weight_map": {"w": "1.safetensors"}})");
  CHECK_NOTHROW(verify_checkpoint());
  store_tensors({{"w", HostMatrix(2, 2)}}, "1.safetensors");
  CHECK_THROWS_WITH(verify_checkpoint(), ContainsSubstring("two checkpoints"));
}

TEST_CASE_METHOD(ModelDirectoryFixture, "the fingerprint depends on the start, middle and end of every tensor") {
  std::map<std::string, HostMatrix> tensors;
  for (int i = 10; i < 50; ++i) tensors.emplace(std::to_string(i), HostMatrix(31, 31));
  store_tensors(tensors);
  const std::string original = Checkpoint(get_directory(), {}).compute_fingerprint();
  for (Index tensor_index = 0; auto& [name, tensor] : tensors) {
    const Index index = tensor_index++ % 3 * 15;
    tensor[index][index] = 1;
    store_tensors(tensors);
    CHECK(Checkpoint(get_directory(), {}).compute_fingerprint() != original);
    tensor[index][index] = 0;
  }
}

TEST_CASE_METHOD(ModelDirectoryFixture,
                 "a setting of the wrong type is rejected with its key, and null counts as absent") {
  write("config.json", R"({"whole": 8.0, "half": 0.5, "text": "8", "none": null, "zero": 0, "huge": 1e12})");
  const Config config(get_directory() / "config.json");
  CHECK(config.get_positive_int("whole") == 8);
  CHECK(config.get_positive_int("none", 3) == 3);
  for (const char* key : {"half", "text", "none", "zero", "huge", "absent"}) {
    CHECK_THROWS_WITH(config.get_positive_int(key), ContainsSubstring("config.json") && ContainsSubstring(key));
  }
}

TEST_CASE_METHOD(ModelDirectoryFixture,
                 "Python's Infinity and NaN are ignored in a key that is not read, and rejected in one that is") {
  write("config.json", R"({"limits": [-Infinity, Infinity], "theta": NaN, "text": "a \" NaN \\", "size": 8})");
  const Config config(get_directory() / "config.json");
  CHECK(config.get_positive_int("size") == 8);
  CHECK(config.get<std::string>("text") == R"(a " NaN \)");
  CHECK_THROWS_WITH(config.get_positive_number("theta", 1), ContainsSubstring("theta") && ContainsSubstring("NaN"));
}

TEST_CASE_METHOD(ModelDirectoryFixture, "stop tokens are generation_config.json's, or else config.json's") {
  CHECK(read_stop_tokens(get_directory()).empty());
  write("config.json", R"({"eos_token_id": 2})");
  write("generation_config.json", "{}");
  CHECK(read_stop_tokens(get_directory()) == std::vector{2});
  write("generation_config.json", R"({"eos_token_id": [3, 4]})");
  CHECK(read_stop_tokens(get_directory()) == std::vector{3, 4});
}

}  // namespace
}  // namespace rankwise::testing
