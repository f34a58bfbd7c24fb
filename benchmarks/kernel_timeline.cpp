// Profiles a GPU step per kernel, with overlapping launches and inside CUDA graphs. The driver injects this library:
//
//   g++ -std=c++23 -shared -fPIC -I CUPTI/include benchmarks/kernel_timeline.cpp -L CUPTI/lib -lcupti -o timeline.so
//   CUDA_INJECTION64_PATH=$PWD/timeline.so build/rankwise bench MODEL CASE --no-limit
//
// A kernel's cost is the time from its predecessor's end to its own end, and its lead is how long before its
// predecessor's end it started. Rows are means over the second half of the run, by kernel, grid and predecessor.

#include <cupti.h>
#include <cxxabi.h>

#include <algorithm>
#include <cstdint>
#include <cstdlib>
#include <map>
#include <print>
#include <regex>
#include <string>
#include <vector>

namespace {

constexpr std::size_t kBufferBytes = 32 << 20;
constexpr double kMinReportedFraction = 0.002;

struct Launch {
  std::string kernel;
  std::string grid;
  std::int64_t start_ns;
  std::int64_t end_ns;
};

struct Totals {
  std::size_t first_index = 0;
  int count = 0;
  double cost_us = 0;
  double lead_us = 0;
};

std::vector<Launch> launches;

void allocate_buffer(std::uint8_t** buffer, std::size_t* bytes, std::size_t* max_record_count) {
  *buffer = static_cast<std::uint8_t*>(std::malloc(kBufferBytes));
  *bytes = kBufferBytes;
  *max_record_count = 0;
}

void read_buffer(CUcontext /*context*/, std::uint32_t /*stream*/, std::uint8_t* buffer, std::size_t /*capacity*/,
                 std::size_t bytes) {
  for (CUpti_Activity* record = nullptr; cuptiActivityGetNextRecord(buffer, bytes, &record) == CUPTI_SUCCESS;) {
    const auto& kernel = *reinterpret_cast<const CUpti_ActivityKernel9*>(record);
    launches.push_back(
        {kernel.name,
         std::to_string(kernel.gridX) + "x" + std::to_string(kernel.gridY) + "x" + std::to_string(kernel.gridZ),
         static_cast<std::int64_t>(kernel.start), static_cast<std::int64_t>(kernel.end)});
  }
  std::free(buffer);
}

std::string shorten_name(const std::string& mangled) {
  char* const demangled = abi::__cxa_demangle(mangled.c_str(), nullptr, nullptr, nullptr);
  const std::string name = demangled != nullptr ? demangled : mangled;
  std::free(demangled);
  return std::regex_replace(name, std::regex(R"(void |\w+::|\(anonymous namespace\)::|__nv_|\([^a].*)"), "");
}

void print_report() {
  cuptiActivityFlushAll(CUPTI_ACTIVITY_FLAG_FLUSH_FORCED);
  std::ranges::sort(launches, {}, &Launch::end_ns);
  std::map<std::string, Totals> rows;
  double total_us = 0;
  for (std::size_t i = launches.size() / 2 + 2; i < launches.size(); ++i) {
    std::string key;
    for (std::size_t predecessor_index = 0; predecessor_index < 3; ++predecessor_index) {
      key += launches[i - predecessor_index].kernel + launches[i - predecessor_index].grid;
    }
    Totals& totals = rows.try_emplace(key, Totals{i}).first->second;
    const double cost_us = static_cast<double>(launches[i].end_ns - launches[i - 1].end_ns) / 1e3;
    ++totals.count;
    totals.cost_us += cost_us;
    totals.lead_us += static_cast<double>(launches[i - 1].end_ns - launches[i].start_ns) / 1e3;
    total_us += cost_us;
  }
  std::map<std::size_t, Totals> ordered_rows;
  for (const auto& [key, totals] : rows) ordered_rows[totals.first_index] = totals;
  std::println(stderr, " share  cost us  lead us  grid       kernel");
  for (const auto& [index, totals] : ordered_rows) {
    if (totals.cost_us < kMinReportedFraction * total_us) continue;
    std::println(stderr, "{:5.1f}% {:8.2f} {:8.2f}  {:<10} {:.60}", 100 * totals.cost_us / total_us,
                 totals.cost_us / totals.count, totals.lead_us / totals.count, launches[index].grid,
                 shorten_name(launches[index].kernel));
  }
}

}  // namespace

extern "C" int InitializeInjection() {  // NOLINT(readability-identifier-naming): the driver looks for this name.
  cuptiActivityRegisterCallbacks(allocate_buffer, read_buffer);
  cuptiActivityEnable(CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL);
  return std::atexit(print_report) == 0 ? 1 : 0;
}
