#include "parallel/plan/machine.h"

#include <fmt/core.h>

#include <algorithm>
#include <cmath>
#include <numeric>
#include <sstream>
#include <tuple>

#include "core/parse_number.h"
#include "core/text.h"
#include "core/transformed.h"
#include "parallel/plan/layout.h"

namespace cinch::parallel {
namespace {

using device::DType;

constexpr int64_t kGiB = int64_t{1} << 30;

// What large kernels sustain, in TFLOP/s and GB/s: about three quarters of the data sheets' figures.
struct DataSheet {
  const char* name;
  const char* mark;  // In the driver's name for it.
  double bf16, fp32, attention, bandwidth;
  int64_t gib;  // Less 3 for the driver and the libraries.
  int64_t largest_fused_head, largest_split_head;
  double inside, network;  // NVLink, or else PCIe; without peer access, as on the 4090, through the host.
};

constexpr std::array kGpus{DataSheet{"a100", "A100", 260, 17, 240, 1600, 76, 128, 0, 230, 22},
                           DataSheet{"h100", "H100", 720, 48, 650, 2700, 76, 256, 0, 360, 45},
                           DataSheet{"h200", "H200", 740, 48, 670, 3800, 136, 256, 0, 360, 45},
                           DataSheet{"b200", "B200", 1500, 60, 1250, 6200, 175, 128, 192, 680, 45},
                           DataSheet{"a100-40gb", "-40GB", 260, 17, 240, 1220, 36, 128, 0, 230, 22},
                           DataSheet{"l40s", "L40S", 270, 68, 250, 680, 41, 128, 0, 22, 11},
                           DataSheet{"rtx4090", "RTX 4090", 140, 62, 130, 790, 20, 128, 0, 11, 2.8}};

Speed gpu_speed(const DataSheet& gpu, DType dtype) {
  constexpr double kLaunch = 3e-6;
  const double per_byte = 1e-9 / gpu.bandwidth;
  Speed speed{.dtype = dtype};
  speed.seconds.fill({kLaunch, 0, per_byte});
  // In bf16, small matmuls are slower by the ratios that benchmarks/drivers/matmul_rates.py fits for an H100. In f32,
  // arithmetic hides most of the memory traffic, and attention is made of separate matmuls.
  const bool bf16 = dtype == DType::BF16;
  const double attention = 1e-12 / (bf16 ? gpu.attention : gpu.fp32 / 2);
  speed.seconds[kMatmul] = speed.seconds[kWeightMatmul] = speed.seconds[kExpertMatmul] =
      bf16 ? Work{14.5e-6, 1e-12 / (1.22 * gpu.bf16), per_byte / 0.83} : Work{kLaunch, 1e-12 / gpu.fp32, per_byte / 3};
  speed.seconds[kRouting].calls *= 2;
  speed.seconds[kAttention] = {kLaunch, attention, per_byte / 3};
  speed.seconds[kAttentionBackward] = {3 * kLaunch, attention * 1.15, per_byte};
  return speed;
}

Machine gpu_machine(const DataSheet& gpu) {
  // A transfer keeps to a few multiprocessors, which can fill PCIe but not NVLink.
  const double transfer = std::max(gpu.inside / 3.6, std::min(gpu.inside, 25.0));
  return {.name = gpu.name,
          .on_gpu = true,
          .ranks_per_node = 8,
          .memory = gpu.gib * kGiB,
          .largest_fused_head = gpu.largest_fused_head,
          .largest_split_head = gpu.largest_split_head,
          .grouped_matmul = true,
          .speeds = {gpu_speed(gpu, DType::BF16), gpu_speed(gpu, DType::F32)},
          .inside = {8e-6, transfer * 1e9, gpu.inside * 1e9, gpu.inside * 1e9},
          .between = {20e-6, gpu.network * 1e9, gpu.network * 1e9, gpu.network * 1e9}};
}

// One AVX2 core for each rank, whatever its threads: only the proportions matter to a plan.
Machine nominal_cpu() {
  Speed speed;
  speed.seconds.fill({1e-6, 0, 1 / 15e9});
  speed.seconds[kMatmul] = speed.seconds[kWeightMatmul] = speed.seconds[kExpertMatmul] = {2e-6, 1 / 85e9, 1 / 15e9};
  speed.seconds[kAttention] = speed.seconds[kAttentionBackward] = {2e-6, 1 / 80e9, 1 / 15e9};
  // With bf16 instructions, matmuls are twice as fast.
  Speed bf16 = speed;
  bf16.dtype = DType::BF16;
  for (Work& seconds : bf16.seconds) seconds.flops /= 2;
  return {.name = "cpu",
          .speeds = {speed, bf16},
          .inside = {5e-6, 4e9, 4e9, 3e9, 1},
          .between = {30e-6, 1e9, 1e9, 1e9, 0.5}};
}

std::optional<Machine> gpu_named(std::string_view name) {
  const auto* gpu = std::ranges::find(kGpus, name, &DataSheet::name);
  return gpu == kGpus.end() ? std::nullopt : std::optional(gpu_machine(*gpu));
}

Link slower_of(const Link& a, const Link& b) {
  return {std::max(a.latency, b.latency), std::min(a.transfer, b.transfer), std::min(a.broadcast, b.broadcast),
          std::min(a.sum, b.sum)};
}

// All links are as slow as the slowest kind's, and no node has two kinds.
std::optional<Machine> listed_gpus(const std::string& list) {
  std::optional<Machine> cluster;
  std::istringstream runs(list + ",");
  for (std::string run; std::getline(runs, run, ',');) {
    const size_t colon = run.find(':');
    std::optional<Machine> kind = gpu_named(run.substr(0, colon));
    if (!kind || colon == std::string::npos) return std::nullopt;
    if (!cluster) cluster = kind;
    kind->ranks = parse_number<int>(run.substr(colon + 1)).value_or(0);
    if (kind->ranks < 1 || kind->ranks > kMaxRanks - described_ranks(*cluster)) return std::nullopt;
    cluster->memory = std::min(cluster->memory, kind->memory);
    cluster->inside = slower_of(cluster->inside, kind->inside);
    cluster->between = slower_of(cluster->between, kind->between);
    if (!cluster->kinds.empty()) cluster->ranks_per_node = std::gcd(cluster->ranks_per_node, described_ranks(*cluster));
    cluster->kinds.push_back(std::move(*kind));
  }
  cluster->name = list;
  return cluster;
}

// A later mark is the more particular.
std::string nearest_gpu(const std::string& gpu) {
  const auto known = std::find_if(kGpus.rbegin(), kGpus.rend(),
                                  [&](const DataSheet& one) { return gpu.find(one.mark) != std::string::npos; });
  return known == kGpus.rend() ? "h100" : known->name;
}

}  // namespace

std::optional<Speed> Machine::speed(DType dtype, int threads, int ranks) const {
  const int on_node = ranks_per_node > 0 ? std::min(ranks, ranks_per_node) : ranks;
  const int asked = threads > 0 ? threads : std::max(1, cores / on_node);
  // Ranks that outnumber the cores take turns.
  const double effective = cores > 0 ? std::min<double>(asked, static_cast<double>(cores) / on_node) : 1;
  const auto distance = [&](const Speed& speed) {
    return std::tuple(speed.dtype != dtype, std::abs(std::log(speed.threads / effective)),
                      std::abs(speed.neighbours + 1 - on_node));
  };
  Speed nearest = std::ranges::min(speeds, {}, distance);
  if (nearest.dtype != dtype) return std::nullopt;
  for (Work& seconds : nearest.seconds) {
    seconds.calls /= relative_speed;
    seconds.flops *= nearest.threads / effective / relative_speed;
    seconds.bytes *= nearest.threads / effective / relative_speed;
  }
  return nearest;
}

std::vector<std::string> built_in_machines() {
  std::vector<std::string> names{"cpu"};
  for (const DataSheet& gpu : kGpus) names.emplace_back(gpu.name);
  return names;
}

std::optional<Machine> built_in_machine(const std::string& name) {
  if (name == "cpu") return nominal_cpu();
  return name.find(':') == std::string::npos ? gpu_named(name) : listed_gpus(name);
}

int described_ranks(const Machine& machine) {
  int ranks = 0;
  for (const Machine& kind : machine.kinds) ranks += kind.ranks;
  return ranks;
}

std::string machine_of_gpus(const std::vector<std::string>& gpus) {
  const std::vector<std::string> names = transformed(gpus, nearest_gpu);
  std::vector<std::string> runs;
  for (auto run = names.begin(); run != names.end();) {
    const auto end = std::find_if(run, names.end(), [&](const std::string& name) { return name != *run; });
    runs.push_back(fmt::format("{}:{}", *run, end - run));
    run = end;
  }
  return runs.size() > 1 ? join(runs, ",") : nearest_gpu(gpus.empty() ? "" : gpus[0]);
}

}  // namespace cinch::parallel
