#pragma once

#include <algorithm>
#include <functional>
#include <map>
#include <optional>
#include <span>
#include <variant>
#include <vector>

#include "device/stream.h"

// What a unit's phases and a program's ops have in common.
namespace cinch::model {

// The host's copies of small f32 tensors, by address. One is good for as long as phases name its tensor.
using ReadBacks = std::map<const std::byte*, std::vector<float>>;

// What is known of a micro-batch only when it runs.
struct Pass {
  device::Stream& stream;
  float loss_scale = 0;                // One over the step's counted tokens, so that gradients are only ever summed.
  float mean_scale = 0;                // One over the step's micro-batches, on all replicas.
  ReadBacks* read_backs = nullptr;     // Null where values mean nothing: in a warm-up, or in counting costs.
  std::span<const int32_t> positions;  // The host's copy, where there are documents.
  double lr = 0;                       // In the update: the schedule's,
  int64_t update = 1;                  // and its number among those that were not skipped.
  bool takes_norms = false;            // With Execution::norms: whether this step does.

  // How many have tokens among those.
  int64_t documents(Range tokens) const {
    return positions.empty() ? 0 : 1 + std::ranges::count(positions.subspan(tokens.begin + 1, tokens.size() - 1), 0);
  }
  // Waits for the device.
  void read_back(const device::Tensor& tensor) const;
};

using Kernel = std::function<void(const Pass&, std::span<const device::Tensor>)>;

struct Compute {
  Kernel run;
  bool is_linear = false;          // See linear_of().
  bool sizes_collectives = false;  // It must run even where a pass is abandoned, and only the collectives go on.
  // Within a stage, a unit's last phase may fuse into the next unit's first. The former is then operands[0] +=
  // *residual_scale * operands[1], and `with_residual` gives the latter's `run` for its own operands followed by those.
  std::optional<float> residual_scale;
  std::function<Kernel(float scale)> with_residual;
  std::optional<size_t> opaque_operand;  // See with_opaque().
};

using ListParts = std::function<void(const Pass&, std::span<const device::Tensor>, std::vector<device::AllToAllPart>&)>;

// On the one operand, in place. An all-to-all instead has `parts`, which cuts up its second operand to fill its first.
// Within a unit's part, a collective overlaps later ops until one of them names its buffers.
template <typename CollectiveType>
struct Communication {
  CollectiveType collective{};
  ListParts parts;
};

// Compute or communication on some operands, of which the first is a result.
template <typename OperandType, typename CollectiveType>
struct BasicOp {
  const char* name = "";
  std::vector<OperandType> operands;
  std::variant<Compute, Communication<CollectiveType>> work;
  bool training_only = false;  // In the forward part, but of no use to evaluation.

  // One of the two is null.
  const Compute* compute() const { return std::get_if<0>(&work); }
  const Communication<CollectiveType>* communication() const { return std::get_if<1>(&work); }
};

}  // namespace cinch::model
