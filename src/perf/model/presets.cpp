// docs/internals/cost-model.md gives the source of every value here.

#include <fmt/ranges.h>

#include <algorithm>
#include <cctype>
#include <ranges>

#include "perf/model/hardware_profile.hpp"

namespace rankwise {
namespace {

constexpr Index kKibibyte = 1 << 10;
constexpr Index kMebibyte = 1 << 20;
constexpr Index kGibibyte = 1 << 30;
constexpr int kGpusPerHost = 8;

/// The fraction of a link's published bandwidth, or of a GPU's published FLOP rate, that is taken to be achievable.
constexpr double kAchievableFraction = 0.8;

/// Extends `curve` from its last point to `max_bytes`, with a bandwidth of `bytes_per_second`.
AllReduceCurve extend_curve(AllReduceCurve curve, double bytes_per_second, Index max_bytes = kGibibyte) {
  const AllReduceCurve::Point last = curve.points.back();
  curve.points.push_back({max_bytes, last.seconds + static_cast<double>(max_bytes - last.bytes) / bytes_per_second});
  return curve;
}

/// `bytes_per_second` counts the bytes of the message, not those on a link.
AllReduceCurve make_single_host_curve(double bytes_per_second) {
  return extend_curve({kGpusPerHost, 1, {{8 * kKibibyte, 17e-6}}}, bytes_per_second);
}

/// `link_bytes_per_second` is the published bandwidth in one direction. A ring sends 2 (n - 1) / n of the message.
AllReduceCurve make_ring_curve(double link_bytes_per_second) {
  return make_single_host_curve(kAchievableFraction * link_bytes_per_second * kGpusPerHost / (2 * (kGpusPerHost - 1)));
}

/// The direct all-reduce sends n - 1 copies of the message.
AllReduceCurve make_direct_curve(double link_bytes_per_second) {
  return extend_curve({kGpusPerHost, 1, {{8 * kKibibyte, 6e-6}}},
                      kAchievableFraction * link_bytes_per_second / (kGpusPerHost - 1), 512 * kKibibyte);
}

AllReduceCurve make_two_host_curve(double bytes_per_second) {
  return extend_curve(
      {2 * kGpusPerHost, 2, {{8, 34.7e-6}, {8 * kKibibyte, 46.5e-6}, {128 * kKibibyte, 53.3e-6}, {kMebibyte, 84.5e-6}}},
      bytes_per_second);
}

HardwareProfile make_h100_profile() {
  return {
      .name = "h100",
      .source = "H100 80GB SXM, 8 a host; rates fitted to this runtime's steps on one GPU, all-reduce times published",
      .is_gpu = true,
      .memory_bytes = 78 * kGibibyte,
      .devices_per_host = kGpusPerHost,
      .ranks_per_host = kGpusPerHost,
      .gemm = {2.6e-6, 3090e9, 703e12},
      .attention = {2.6e-6, 3090e9, 535e12},
      .other = {2.6e-6, 3090e9},
      .all_reduce = {make_single_host_curve(275e9), make_two_host_curve(197e9)},
      .direct_all_reduce = {make_direct_curve(450e9)}};
}

/// A GPU whose rates are given as multiples of the H100's.
struct GpuSpecification {
  std::string_view name;
  std::string_view description;
  Index free_gibibytes = 0;
  double bandwidth_ratio = 1;
  double flops_ratio = 1;
  std::vector<AllReduceCurve> all_reduce;
  std::vector<AllReduceCurve> direct_all_reduce;
};

HardwareProfile scale_h100_profile(const GpuSpecification& gpu) {
  HardwareProfile profile = make_h100_profile();
  profile.name = gpu.name;
  profile.source = fmt::format("{}; the h100 preset scaled by published rates, never measured", gpu.description);
  profile.memory_bytes = gpu.free_gibibytes * kGibibyte;
  for (OperationRates* rates : {&profile.gemm, &profile.attention, &profile.other}) {
    rates->bytes_per_second *= gpu.bandwidth_ratio;
    rates->flops_per_second *= gpu.flops_ratio;
  }
  profile.all_reduce = gpu.all_reduce;
  profile.direct_all_reduce = gpu.direct_all_reduce;
  return profile;
}

std::vector<HardwareProfile> list_presets() {
  // The H100 has a published bandwidth of 3,350 GB/s, and a measured peak of 798 TFLOP/s.
  const auto get_bandwidth_ratio = [](double gigabytes_per_second) { return gigabytes_per_second / 3350; };
  const auto get_flops_ratio = [](double teraflops) { return kAchievableFraction * teraflops / 798; };
  const HardwareProfile h100 = make_h100_profile();
  // GeForce GPUs have no peer access, so a message crosses PCIe twice, through host memory.
  return {h100,
          scale_h100_profile({"a100",
                              "A100 80GB SXM, 8 a host",
                              78,
                              1700.0 / 3090,
                              get_flops_ratio(312),
                              {make_single_host_curve(137e9), make_two_host_curve(87e9)},
                              {make_direct_curve(300e9)}}),
          scale_h100_profile({"h200", "H200 141GB SXM, 8 a host, 4,800 GB/s", 138, get_bandwidth_ratio(4800), 1,
                              h100.all_reduce, h100.direct_all_reduce}),
          scale_h100_profile({"b200",
                              "B200 180GB HGX, 8 a host, 8,000 GB/s, 2,250 TFLOP/s",
                              176,
                              get_bandwidth_ratio(8000),
                              get_flops_ratio(2250),
                              {make_ring_curve(900e9), h100.all_reduce.back()},
                              {make_direct_curve(900e9)}}),
          scale_h100_profile({"l40s",
                              "L40S 48GB, 8 a host on PCIe 4, 864 GB/s, 362 TFLOP/s",
                              43,
                              get_bandwidth_ratio(864),
                              get_flops_ratio(362),
                              {make_ring_curve(32e9)}}),
          scale_h100_profile({"rtx4090",
                              "GeForce RTX 4090 24GB, 8 a host on PCIe 4, 1,008 GB/s, 165 TFLOP/s",
                              23,
                              get_bandwidth_ratio(1008),
                              get_flops_ratio(165.2),
                              {make_ring_curve(32e9 / 2)}}),
          scale_h100_profile({"rtx5090",
                              "GeForce RTX 5090 32GB, 8 a host on PCIe 5, 1,792 GB/s, 210 TFLOP/s",
                              30,
                              get_bandwidth_ratio(1792),
                              get_flops_ratio(209.6),
                              {make_ring_curve(64e9 / 2)}})};
}

}  // namespace

std::optional<HardwareProfile> find_preset(std::string_view name) {
  std::string normalized_name;
  for (const unsigned char character : name) {
    if (!std::string_view(" -_").contains(static_cast<char>(character))) {
      normalized_name += static_cast<char>(std::tolower(character));
    }
  }
  const std::vector<HardwareProfile> presets = list_presets();
  const auto found = std::ranges::find(presets, normalized_name, &HardwareProfile::name);
  return found == presets.end() ? std::nullopt : std::optional(*found);
}

std::string list_preset_names() {
  return fmt::to_string(fmt::join(list_presets() | std::views::transform(&HardwareProfile::name), ", "));
}

}  // namespace rankwise
