#pragma once

#include <array>
#include <cstdint>
#include <limits>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "device/traits.h"

// What the planner assumes of the hardware.
namespace cinch::parallel {

// Ops that run at one throughput.
enum OpKind {
  kMatmul,
  kWeightMatmul,  // Accumulates a weight's gradient.
  kExpertMatmul,
  kAttention,
  kAttentionBackward,
  kNorm,
  kRope,
  kSwiglu,
  kSoftmax,
  kRouting,
  kCopy,
  kUpdate,
  kOpKinds
};
inline constexpr std::array<const char*, kOpKinds> kOpKindNames{
    "product", "weight_product", "expert_product", "attention", "attention_backward", "norm", "rotation", "swiglu",
    "softmax", "routing",        "copy",           "update"};

// Amounts of work, or the seconds that one of each takes.
struct Work {
  double calls = 0;
  double flops = 0;
  double bytes = 0;

  Work& operator+=(const Work& other) {
    return *this = {calls + other.calls, flops + other.flops, bytes + other.bytes};
  }
  double dot(const Work& other) const { return calls * other.calls + flops * other.flops + bytes * other.bytes; }
};

// One rank's speed under some conditions.
struct Speed {
  device::DType dtype = device::DType::F32;
  int threads = 1;
  int neighbours = 0;  // Ranks that were as busy on the same machine.
  std::array<Work, kOpKinds> seconds;
};

// Rates are the bytes per second that each rank sends.
struct Link {
  double latency = 0;
  double transfer = 0;   // From one rank to another.
  double broadcast = 0;  // In an all-gather.
  double sum = 0;        // In a reduce-scatter.
  double cpu_share = 0;  // Of a message's time, for which it keeps a CPU from computing.
};

inline constexpr int64_t kUnlimited = std::numeric_limits<int64_t>::max();

struct Machine {
  std::string name;
  bool on_gpu = false;
  bool measured = false;
  int cores = 0;                // Of a node of CPUs, if known.
  int ranks_per_node = 0;       // Zero puts all on one.
  int64_t memory = kUnlimited;  // For one rank's tensors.
  // In bf16, attention's backward pass takes a slower path for larger heads.
  int64_t largest_fused_head = kUnlimited;
  int64_t largest_split_head = 0;  // Up to this size, that path is two fused calls.
  bool grouped_matmul = false;     // In bf16, one kernel multiplies for all experts, from counts on the device.
  std::vector<Speed> speeds;
  Link inside, between;  // Nodes.
  // Of a GPU, for the tensors and all else together. It follows from `memory`, and is not stored.
  int64_t free_memory = kUnlimited;

  // A mixed cluster's ranks in order, as runs of one kind. Only the machine's own links and nodes count.
  std::vector<Machine> kinds;
  int ranks = 0;              // Of such a run.
  double relative_speed = 1;  // A factor on `speeds`.

  const device::Traits& traits() const { return device::traits_of(on_gpu); }
  // The nearest of `speeds` for a job of `ranks`, scaled to the threads. Zero threads share a node's cores evenly.
  std::optional<Speed> speed(device::DType dtype, int threads, int ranks) const;
};

std::vector<std::string> built_in_machines();
// Also a list of GPUs and their counts, such as h100:4,a100:12.
std::optional<Machine> built_in_machine(const std::string& name);
// Zero for a machine of one kind, which has any number.
int described_ranks(const Machine& machine);
// The built-in description that is nearest to the ranks' GPUs, by the names that their drivers give.
std::string machine_of_gpus(const std::vector<std::string>& gpus);

std::string machine_json(const Machine& machine);
// Throws an InputError that says what is wrong with the text.
Machine parse_machine(std::string_view json);

}  // namespace cinch::parallel
