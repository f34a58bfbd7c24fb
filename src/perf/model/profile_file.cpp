#include "core/error.hpp"
#include "core/json.hpp"
#include "loader/config.hpp"
#include "loader/quantization/online_tensor.hpp"
#include "perf/model/hardware_profile.hpp"

namespace rankwise {
namespace {

constexpr int kVersion = 1;
constexpr std::string_view kFormat = "rankwise hardware profile";
constexpr int kMaxDeviceCount = 1 << 20;

Index read_byte_count(const Config& section, const char* key) { return section.get_in_range<Index>(key, 1, 1LL << 53); }

std::string read_single_line(const Config& section, const char* key) {
  auto value = section.get<std::string>(key);
  std::ranges::replace_if(value, [](unsigned char character) { return character < ' '; }, ' ');
  return value;
}

OperationRates read_rates(const Config& rates, bool has_flops) {
  constexpr double kMaxRate = 1e24;
  return {rates.get_in_range("overhead_seconds", 0.0, 1.0), rates.get_in_range("bytes_per_second", 1.0, kMaxRate),
          has_flops ? rates.get_in_range("flops_per_second", 1.0, kMaxRate) : 0};
}

AllReduceCurve read_curve(const Config& section) {
  AllReduceCurve curve{.rank_count = section.get_in_range("ranks", 2, kMaxDeviceCount)};
  curve.host_count = section.get_in_range("hosts", 1, curve.rank_count);
  for (const Config& point : section.get_section_list("points")) {
    const Index bytes = read_byte_count(point, "bytes");
    require(curve.points.empty() || bytes > curve.points.back().bytes, R"("points" should grow in "bytes")");
    curve.points.push_back({bytes, point.get_in_range("seconds", 0.0, 1e6), point.get("noisy", false)});
  }
  require(curve.points.size() >= 2, "a curve needs two \"points\" or more");
  return curve;
}

std::string get_gemm_key(WeightEncoding encoding) { return fmt::format("{}_products", get_encoding_name(encoding)); }

HardwareProfile read_profile(const Config& file) {
  require(file.get<std::string>("format") == kFormat, R"("format" should be "{}")", kFormat);
  const int version = file.get<int>("version");
  require(version == kVersion, "it has version {}, and this rankwise reads version {}", version, kVersion);
  const auto device = file.get<std::string>("device");
  require(device == "cpu" || device == "cuda", "\"device\" should be cpu or cuda");
  const std::optional<DType> dtype = parse_dtype(file.get<std::string>("dtype"));
  require(dtype.has_value(), "\"dtype\" should be f32, f16 or bf16");
  HardwareProfile profile{.name = read_single_line(file, "name"),
                          .source = read_single_line(file, "source"),
                          .is_gpu = device == "cuda",
                          .dtype = *dtype,
                          .memory_bytes = read_byte_count(file, "memory_bytes"),
                          .devices_per_host = file.get_in_range("devices_per_host", 1, kMaxDeviceCount),
                          .gemm = read_rates(file.get_section("products"), true),
                          .attention = read_rates(file.get_section("attention"), true),
                          .other = read_rates(file.get_section("other"), false)};
  if (file.has("ranks_per_host")) profile.ranks_per_host = file.get_in_range("ranks_per_host", 1, kMaxDeviceCount);
  for (const WeightEncoding encoding : kProfiledEncodings) {
    const std::string key = get_gemm_key(encoding);
    if (file.has(key)) profile.quantized_gemm[encoding] = read_rates(file.get_section(key), true);
  }
  for (const Config& curve : file.get_section_list("all_reduce")) profile.all_reduce.push_back(read_curve(curve));
  if (!file.has("direct_all_reduce")) return profile;
  for (const Config& curve : file.get_section_list("direct_all_reduce")) {
    profile.direct_all_reduce.push_back(read_curve(curve));
  }
  return profile;
}

Json serialize_curves(const std::vector<AllReduceCurve>& curves) {
  Json json = Json::array();
  for (const AllReduceCurve& curve : curves) {
    Json points;
    for (const auto& [bytes, seconds, is_noisy] : curve.points) {
      points.push_back({{"bytes", bytes}, {"seconds", seconds}});
      if (is_noisy) points.back()["noisy"] = true;
    }
    json.push_back({{"ranks", curve.rank_count}, {"hosts", curve.host_count}, {"points", points}});
  }
  return json;
}

Json serialize_rates(const OperationRates& rates) {
  Json json{{"overhead_seconds", rates.overhead_seconds}, {"bytes_per_second", rates.bytes_per_second}};
  if (rates.flops_per_second > 0) json["flops_per_second"] = rates.flops_per_second;
  return json;
}

}  // namespace

HardwareProfile load_profile(const std::string& preset_or_path) {
  if (const std::optional<HardwareProfile> preset = find_preset(preset_or_path)) return *preset;
  require(std::filesystem::exists(preset_or_path),
          "the profile '{}' is neither a file nor a preset ({}); `rankwise profile -o FILE` writes one", preset_or_path,
          list_preset_names());
  const Config file(read_json(preset_or_path), "it");
  try {
    return read_profile(file);
  } catch (const Error& error) {
    fail("{} is not a usable profile: {}; `rankwise profile -o FILE` writes one", preset_or_path, error.what());
  }
}

std::string serialize_profile(const HardwareProfile& profile) {
  Json json{{"format", kFormat},
            {"version", kVersion},
            {"name", profile.name},
            {"source", profile.source},
            {"device", profile.is_gpu ? "cuda" : "cpu"},
            {"dtype", get_dtype_name(profile.dtype)},
            {"memory_bytes", profile.memory_bytes},
            {"devices_per_host", profile.devices_per_host}};
  if (profile.ranks_per_host) json["ranks_per_host"] = *profile.ranks_per_host;
  json["products"] = serialize_rates(profile.gemm);
  for (const auto& [encoding, rates] : profile.quantized_gemm) json[get_gemm_key(encoding)] = serialize_rates(rates);
  json["attention"] = serialize_rates(profile.attention);
  json["other"] = serialize_rates(profile.other);
  json["all_reduce"] = serialize_curves(profile.all_reduce);
  if (!profile.direct_all_reduce.empty()) json["direct_all_reduce"] = serialize_curves(profile.direct_all_reduce);
  return json.dump(2) + "\n";
}

}  // namespace rankwise
