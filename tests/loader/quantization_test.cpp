// Reads quantized weights without a backend. tests/cli/quantized_test.cpp runs them.

#include <catch2/catch_test_macros.hpp>
#include <catch2/generators/catch_generators.hpp>
#include <catch2/matchers/catch_matchers_string.hpp>
#include <cmath>
#include <numeric>
#include <ranges>

#include "core/temporary_directory.hpp"
#include "loader/export.hpp"
#include "loader/quantization/online_tensor.hpp"
#include "loader/quantization/quantized_weight.hpp"
#include "support/quantized_tensors.hpp"
#include "support/tiny_model.hpp"

namespace rankwise::testing {
namespace {

using Catch::Matchers::ContainsSubstring;
using TensorValues = std::map<std::string, std::vector<float>>;

/// Keeps the values that its codes and scales represent.
class DequantizingWeight final : public Weight {
 public:
  using Weight::Weight;

  std::vector<float> values = std::vector<float>(get_row_count() * get_column_count(), NAN);

 private:
  void store_rows(const Matrix& /*source*/, std::span<const std::int32_t> /*targets*/) override { FAIL("it is dense"); }
  void store_quantized_rows(const QuantizedRows& source, std::span<const std::int32_t> targets) override {
    const Index width = get_column_count();
    const Index group_count = get_format().get_group_count();
    const std::vector<std::int32_t> groups = get_format().list_column_groups(width);
    for (Index i = 0; i < std::ssize(source.codes); ++i) {
      const Index row = i / width;
      const Index block = row * group_count + groups[i % width];
      const int zero_point = source.zero_points.empty() ? kSymmetricZeroPoint : source.zero_points[block];
      values[targets[row] * width + i % width] =
          decode_weight(get_format().encoding, std::to_underlying(source.codes[i]), zero_point) * source.scales[block] *
          (source.row_scales.empty() ? 1 : source.row_scales[row]);
    }
  }
};

/// Returns a rank's shard as [outputs, inputs]. It is read in chunks that split packed elements.
std::vector<float> read_quantized_shard(const WeightSource& source, const WeightSpec& spec, Shard shard = {}) {
  constexpr Index kChunkRowCount = 13;
  const auto reader = QuantizedWeightReader::try_create(source, spec, shard);
  REQUIRE(reader);
  WeightPlan plan = plan_weight(spec, shard);
  if (spec.transposed) std::swap(plan.row_count, plan.column_count);
  DequantizingWeight weight(plan.row_count, plan.column_count, reader->make_format());
  weight.get_format().validate(plan.column_count);
  for (Index first = 0; first < plan.row_count && plan.column_count > 0; first += kChunkRowCount) {
    const Range rows{first, std::min(first + kChunkRowCount, plan.row_count)};
    std::vector<std::int32_t> targets(rows.size());
    std::ranges::iota(targets, static_cast<std::int32_t>(first));
    std::vector<std::byte> codes(rows.size() * plan.column_count);
    reader->load_rows(rows, codes, weight, targets);
  }
  return weight.values;
}

std::vector<float> read_dense_shard(const WeightSource& source, const WeightSpec& spec, Shard shard) {
  const WeightPlan plan = plan_weight(spec, shard);
  std::vector<float> values(plan.row_count * plan.column_count);
  const Matrix matrix{values.data(), DType::f32, plan.row_count, plan.column_count, plan.column_count};
  for (const auto& [tensor, stored, target] : plan.copies) {
    source.read_segment(spec.get_segment(tensor), stored, matrix.slice_rows(target.rows).slice_columns(target.columns));
  }
  return values;
}

std::vector<float> select_shard_values(const TensorValues& tensors, const WeightSpec& spec, Shard shard) {
  const WeightPlan plan = plan_weight(spec, shard);
  std::vector<float> values(plan.row_count * plan.column_count);
  for (const auto& [tensor, stored, target] : plan.copies) {
    const Index width = spec.get_segment(tensor).shape.back();
    for (Index row = 0; row < stored.rows.size(); ++row) {
      std::copy_n(&tensors.at(tensor)[(stored.rows.begin + row) * width + stored.columns.begin], stored.columns.size(),
                  &values[(target.rows.begin + row) * plan.column_count + target.columns.begin]);
    }
  }
  return values;
}

/// Allows for the rounding of a global scale's reciprocal.
bool are_nearly_equal(const std::vector<float>& actual, const std::vector<float>& expected) {
  return std::ranges::equal(actual, expected, [](float a, float b) { return std::abs(a - b) <= 3e-7F * std::abs(b); });
}

QuantizationConfig parse_quantization_config(const std::string& text) {
  return read_quantization_config(Config(Json{{"quantization_config", parse_json(text)}}, "config")).value();
}

/// Returns two tensors that are concatenated along `axis`, and are sharded in units that divide no group or word.
WeightSpec make_fused_spec(Random& random, Axis axis) {
  WeightSpec spec{.use = WeightUse::linear};
  const Index common_extent = 17 + sample_uniform_index(random, 40);
  for (const char* name : {"a.weight", "b.weight"}) {
    const Index extent = 9 + sample_uniform_index(random, 80);
    spec.segments.push_back({name, axis == Axis::rows ? Shape{extent, common_extent} : Shape{common_extent, extent},
                             ShardingSpec{axis, extent, 1 + sample_uniform_index(random, 30)}});
  }
  return spec;
}

/// Checks every rank's shard, from the checkpoint and from its shards, of which a rank has only its own file.
void check_published_format(const PublishedFormat& format, const std::vector<WeightSpec>& specs, int tp_size,
                            Random& random) {
  StoredTensors stored;
  TensorValues values;
  for (const WeightSpec& spec : specs) {
    for (const TensorSegment& segment : spec.segments) {
      if (values.contains(segment.tensor)) continue;
      values[segment.tensor] = store_random_weight(stored, segment.tensor, segment.shape, format, random);
    }
  }
  const TemporaryDirectory original;
  const TemporaryDirectory sharded;
  const TemporaryDirectory merged;
  const QuantizationConfig config = parse_quantization_config(format.config);
  write_stored_tensors(original.get_path(), stored);
  const Checkpoint checkpoint(original.get_path(), {}, config);
  write_shards(checkpoint, specs, tp_size, sharded.get_path(), [](Index, Index) {});
  write_merged(*open_tensor_store(sharded.get_path()), merged.get_path(), [](Index, Index) {});
  CHECK((read_stored_tensors(merged.get_path()) == stored));

  for (int rank = 0; rank < tp_size; ++rank) {
    const Shard shard{rank, tp_size};
    const TemporaryDirectory host;
    for (const std::string& name :
         {fmt::format("rank-{:05}-of-{:05}.safetensors", rank, tp_size), std::string("rankwise-shards.json")}) {
      std::filesystem::copy(sharded.get_path() / name, host.get_path());
    }
    Checkpoint local(host.get_path(), {}, config);
    local.select_shard(shard);
    for (const WeightSpec& spec : specs) {
      const std::vector<float> expected = select_shard_values(values, spec, shard);
      CHECK(are_nearly_equal(read_quantized_shard(checkpoint, spec, shard), expected));
      CHECK(are_nearly_equal(read_quantized_shard(local, spec, shard), expected));
      CHECK(are_nearly_equal(read_dense_shard(checkpoint, spec, shard), expected));
    }
  }
}

TEST_CASE("every published format gives each rank its codes and scales, wherever a shard boundary falls") {
  Random random(1);
  for (const PublishedFormat& format : list_published_formats()) {
    for (const Axis axis : {Axis::rows, Axis::columns}) {
      if (format.storage == Storage::nvfp4 && axis == Axis::columns) continue;  // See the next test.
      const auto tp_size = static_cast<int>(2 + sample_uniform_index(random, 4));
      CAPTURE(format.config, axis, tp_size);
      check_published_format(format, {make_fused_spec(random, axis)}, tp_size, random);
    }
  }
}

TEST_CASE("an NVFP4 tensor stays quantized if it is split by input, but two that are concatenated there do not") {
  Random random(4);
  const PublishedFormat format = make_compressed_tensors(Storage::nvfp4, "tensor_group", 1, 16);
  WeightSpec spec = make_fused_spec(random, Axis::columns);
  CHECK_FALSE(
      QuantizedWeightReader::try_create(RandomWeights(DType::f32, parse_quantization_config(format.config)), spec, {}));
  spec.segments.pop_back();
  check_published_format(format, {spec}, 3, random);
}

TEST_CASE("stacked experts are sharded separately, in MXFP4 and in block FP8") {
  Random random(2);
  for (const PublishedFormat& format : {make_mxfp4(), make_block_fp8()}) {
    std::vector<WeightSpec> specs;
    for (int expert = 0; expert < 3; ++expert) {
      const ShardingSpec rows{.axis = Axis::rows, .extent = 50, .unit_size = 12, .rotation = expert};
      const ShardingSpec columns{.axis = Axis::columns, .extent = 96, .unit_size = 48, .rotation = expert};
      specs.push_back({.segments = {{"experts.up", {3, 50, 64}, rows, expert}}, .use = WeightUse::linear});
      specs.push_back({.segments = {{"experts.down", {3, 21, 96}, columns, expert}}, .use = WeightUse::linear});
    }
    CAPTURE(format.config);
    check_published_format(format, specs, 3, random);
  }
}

TEST_CASE("fused tensors with different activation orders are dequantized, and invalid group indices are rejected") {
  Random random(3);
  const PublishedFormat format = make_gptq(8, true);
  const WeightSpec spec = make_fused_spec(random, Axis::rows);
  StoredTensors stored;
  for (const TensorSegment& segment : spec.segments)
    store_random_weight(stored, segment.tensor, segment.shape, format, random);
  const TemporaryDirectory directory;
  const auto is_quantized = [&] {
    write_stored_tensors(directory.get_path(), stored);
    const Checkpoint checkpoint(directory.get_path(), {}, parse_quantization_config(format.config));
    return QuantizedWeightReader::try_create(checkpoint, spec, {}).has_value();
  };
  CHECK(is_quantized());
  stored["b.g_idx"].bytes[0] = stored["b.g_idx"].bytes[0] == 0 ? '\1' : '\0';
  CHECK_FALSE(is_quantized());
  stored["b.g_idx"].bytes[0] = 100;
  CHECK_THROWS_WITH(is_quantized(), ContainsSubstring("b.g_idx has group indices from 0 to 100"));
  stored.erase("b.g_idx");
  CHECK_THROWS_WITH(is_quantized(), ContainsSubstring("b.g_idx is missing"));
  stored["a.qweight"].type = "F32";
  CHECK_THROWS_WITH(is_quantized(), ContainsSubstring("a.qweight has dtype F32"));
}

/// A checkpoint of one f32 tensor, "w.weight", that is quantized as it loads.
class OnlineCheckpoint {
 public:
  OnlineCheckpoint(const Shape& shape, const std::vector<float>& values, WeightEncoding encoding)
      : spec_{.segments = {{"w.weight", shape}}, .use = WeightUse::linear} {
    write_stored_tensors(directory_.get_path(), {{"w.weight", make_f32_tensor(shape, values)}});
    checkpoint_ = std::make_unique<Checkpoint>(directory_.get_path(), NamingRules{}, make_online_config(encoding));
  }

  WeightSpec& get_spec() { return spec_; }
  std::vector<float> read_shard(Shard shard = {}) const { return read_quantized_shard(*checkpoint_, spec_, shard); }

 private:
  TemporaryDirectory directory_;
  WeightSpec spec_;
  std::unique_ptr<Checkpoint> checkpoint_;
};

std::vector<float> make_normal_values(Index count) {
  Random random(count);
  std::vector<float> values(count);
  for (float& value : values) value = static_cast<float>(0.05 * sample_normal(random));
  return values;
}

constexpr std::array kOnlineEncodings{WeightEncoding::fp8_e4m3, WeightEncoding::int8, WeightEncoding::int4};

TEST_CASE("--quantize gives the same values at any tp_size, and for a transposed stack") {
  constexpr Index kRowCount = 30;
  const Index column_count = GENERATE(96, 104, 50);
  const std::vector<float> values = make_normal_values(kRowCount * column_count);
  std::vector<float> stack(2 * values.size());
  for (Index i = 0; i < std::ssize(values); ++i) {
    stack[values.size() + i % column_count * kRowCount + i / column_count] = values[i];
  }
  for (const WeightEncoding encoding : kOnlineEncodings) {
    CAPTURE(encoding, column_count);
    OnlineCheckpoint plain({kRowCount, column_count}, values, encoding);
    const TensorValues expected{{"w.weight", plain.read_shard()}};
    plain.get_spec().segments.front().sharding = {Axis::columns, column_count, 20};
    OnlineCheckpoint stacked({2, column_count, kRowCount}, stack, encoding);
    stacked.get_spec().transposed = true;
    stacked.get_spec().segments.front().sharding = {Axis::rows, column_count, 20};
    stacked.get_spec().segments.front().outer_index = 1;
    for (const Shard shard : {Shard{0, 3}, Shard{1, 3}, Shard{2, 3}, Shard{7, 8}}) {
      CHECK((plain.read_shard(shard) == select_shard_values(expected, plain.get_spec(), shard)));
      CHECK((stacked.read_shard(shard) == plain.read_shard(shard)));
    }
  }
}

TEST_CASE("--quantize rounds each value to the nearest 8-bit code") {
  constexpr Index kSize = 4000;
  const std::vector<float> values = make_normal_values(kSize);
  const float max_magnitude = std::max(std::ranges::max(values), -std::ranges::min(values));
  const std::vector<float> int8 = OnlineCheckpoint({1, kSize}, values, WeightEncoding::int8).read_shard();
  const std::vector<float> fp8 = OnlineCheckpoint({1, kSize}, values, WeightEncoding::fp8_e4m3).read_shard();
  constexpr float kScaleRounding = 1 + 0x1p-7F;  // A scale is rounded up to bf16.
  CHECK(std::ranges::equal(int8, values, [&](float actual, float value) {
    return std::abs(actual - value) <= max_magnitude * kScaleRounding / 127 / 2;
  }));
  CHECK(std::ranges::equal(fp8, values, [&](float actual, float value) {
    return std::abs(actual - value) <= std::max(std::abs(value) / 16, max_magnitude * kScaleRounding / 448 * 0x1p-10F);
  }));
}

TEST_CASE("encode_fp8 inverts decode_weight, rounds ties to even, and saturates") {
  const auto decode = [](int code) { return decode_weight(WeightEncoding::fp8_e4m3, static_cast<std::uint8_t>(code)); };
  for (int code = 0; code < 126; ++code) {
    const float midpoint = (decode(code) + decode(code + 1)) / 2;
    CHECK(encode_fp8(-decode(code)) == 128 + code);
    CHECK(int{encode_fp8(std::nextafter(midpoint, 0.0F))} == code);
    CHECK(encode_fp8(midpoint) == code + code % 2);
    CHECK(encode_fp8(std::nextafter(midpoint, INFINITY)) == code + 1);
  }
  CHECK(decode(encode_fp8(INFINITY)) == 448);
}

TEST_CASE("--quantize int4 has a lower error than mapping each group's largest magnitude to -8, as Q4_0 does") {
  constexpr Index kSize = 160;
  const std::vector<float> values = make_normal_values(kSize * kSize);
  std::vector<float> baseline;
  for (const auto group : values | std::views::chunk(32)) {
    const float scale = std::ranges::max(group, {}, [](float value) { return std::abs(value); }) / -8;
    for (const float value : group) baseline.push_back(std::min(std::round(value / scale), 7.0F) * scale);
  }
  const std::vector<float> actual = OnlineCheckpoint({kSize, kSize}, values, WeightEncoding::int4).read_shard();
  CHECK(compute_relative_error(actual, values) < 0.97 * compute_relative_error(baseline, values));
}

TEST_CASE("--quantize keeps zeros, handles extreme magnitudes, and rejects values that are not finite") {
  for (const WeightEncoding encoding : kOnlineEncodings) {
    CAPTURE(encoding);
    const auto quantize_constant = [&](float value) {
      return OnlineCheckpoint({1, 32}, std::vector(32, value), encoding).read_shard().back();
    };
    CHECK(quantize_constant(0) == 0);
    CHECK(quantize_constant(1e-40F) == 0);
    for (const float value : {1e-20F, -1e30F}) CHECK(std::abs(quantize_constant(value) / value - 1) < 0.01F);
    for (const float value : {NAN, -INFINITY}) {
      CHECK_THROWS_WITH(quantize_constant(value), ContainsSubstring("w.weight contains a NaN or an infinity"));
    }
  }
}

}  // namespace
}  // namespace rankwise::testing
