#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "core/error.h"
#include "core/parameter.h"
#include "device/stream.h"

namespace cinch::model {

// What backward computes again, rather than keep: nothing, the MLP's hidden values, or all but the norms' results.
enum class Recompute { None, Cheap, Full };

// How the model is run. None of it changes a result beyond rounding.
struct Execution {
  bool on_gpu = false;
  device::DType dtype = device::DType::F32;  // Of weights and activations.
  Recompute recompute = Recompute::None;

  // cuDNN's attention and the tensor cores take heads of a multiple of 16 bytes.
  int64_t head_multiple() const { return dtype == device::DType::BF16 ? 8 : 1; }
  // Logits exist for at most this many tokens at a time. Each chunk passes over the head's whole gradient, which a GPU
  // needs more tokens to pay for.
  int64_t loss_chunk() const { return on_gpu ? 2048 : 256; }
};

// What a unit is built for: the size of a micro-batch, and its share of a tensor-parallel group.
struct Placement {
  Execution execution;
  int64_t tokens = 1;
  int64_t sequence = 1;
  int share = 0;
  int shares = 1;

  Range part_of(int64_t count) const { return cinch::share(count, shares, share); }
};

// Names a box of a tensor that has no address yet. The plan gives it one, for as long as phases name it.
struct Ref {
  enum class Space {
    Buffer,  // The unit's own, per micro-batch.
    Weight,
    WeightGradient,
    Slice,  // Shared between units, per micro-batch. The box counts from the slice's first coordinate.
    SliceGradient,
    Table,    // Constant.
    Tokens,   // [T, 1] i32
    Targets,  // [T, 1] i32
    Losses,   // [T, 1]
  };

  Space space = Space::Buffer;
  int index = 0;  // Within the space.
  Box box;

  int64_t width() const { return box.cols.size(); }
  Ref rows(Range range) const { return {space, index, {range.shifted(box.rows.begin), box.cols}}; }
  Ref cols(Range range) const { return {space, index, {box.rows, range.shifted(box.cols.begin)}}; }
};

// A value, its gradient, and where the value is found again when weight gradients are computed.
struct Activation {
  Ref value, gradient, saved;

  Activation rows(Range range) const { return {value.rows(range), gradient.rows(range), saved.rows(range)}; }
  Activation cols(Range range) const { return {value.cols(range), gradient.cols(range), saved.cols(range)}; }
};

// What is known of a micro-batch only when it runs.
struct Pass {
  device::Stream& stream;
  float loss_scale;  // One over the step's counted tokens, so that gradients are only ever summed.
};

// One op on its operands. Without `run` it is an exchange: its one operand is summed over the tensor group.
struct Phase {
  std::vector<Ref> operands;
  std::function<void(const Pass&, std::span<const device::Tensor>)> run;
  bool training_only = false;  // In the forward part, but of no use to evaluation.

  // Within a stage, a unit's last phase may fuse into the next unit's first. The former is then operands[0] +=
  // *residual_scale * operands[1], and `with_residual` gives the latter's `run` for its own operands followed by those.
  std::optional<float> residual_scale;
  std::function<decltype(run)(float scale)> with_residual;
};

// A phase that calls op(pass, tensors...) with one tensor for each of `refs`.
template <typename Op, typename... Refs>
Phase phase(Op op, const Refs&... refs) {
  return {{refs...}, [op](const Pass& pass, std::span<const device::Tensor> tensors) {
            [&]<size_t... kIndex>(std::index_sequence<kIndex...>) { op(pass, tensors[kIndex]...); }
            (std::index_sequence_for<Refs...>());
          }};
}

Phase zero_phase(const Ref& x);
Phase copy_phase(const Ref& to, const Ref& from, float scale = 1);
Phase add_phase(const Ref& to, const Ref& from, float scale = 1);

struct WeightPart {
  Parameter parameter;
  Box box;
};

// One packed matrix on the device: boxes of parameters, stacked by rows.
struct Weight {
  std::vector<WeightPart> parts;
  bool replicated = false;  // Every share computes the whole gradient, so only one of them may contribute it.

  int64_t rows() const;
  int64_t cols() const { return parts.front().box.cols.size(); }
};

struct Buffer {
  Box box;
  bool statistics = false;  // Packed f32, rather than activations.
};

// Constant f32 values that the host computes once. Tables of one name are one table.
struct Table {
  std::string name;
  int64_t rows = 0;
  int64_t cols = 0;
  std::function<float(int64_t row, int64_t col)> value;
};

// The residual stream, the one slice of a Pre-LN model. Coordinates that nothing has written are zero.
inline constexpr int kStream = 0;

// In backward, a read adds to the slice's gradient, an update rewrites it, and a creation leaves it zero.
enum class Access { Create, Read, Update };

struct SliceAccess {
  int slice = kStream;
  Range cols;
  Access access = Access::Read;
};

// A piece of the model that is never cut between stages, as data: what it holds, touches and runs.
// The functions that make a unit add to it in forward order.
struct Unit {
  std::string name;
  // In half layers: -1 for the embedding, 2l for the attention of layer l, 2l + 1 for its MLP, 2L for the head.
  int position = 0;
  Placement placement;

  // Per token, in the forward pass: two per weight, and causal attention. `skipped` of them multiply known zeros.
  int64_t flops = 0;
  int64_t skipped_flops = 0;

  std::vector<Weight> weights;
  std::vector<Table> tables;
  std::vector<Buffer> buffers;
  std::vector<SliceAccess> slices;

  std::vector<Phase> forward;
  std::vector<Phase> backward;         // The gradients of inputs and gains, in the order of running.
  std::vector<Phase> weight_gradient;  // Matrix products alone, on the unit's own buffers, at any time after backward.

  // [T, cols] unless `rows` is given. Its content starts undefined.
  Ref buffer(int64_t cols, int64_t rows = 0);
  Ref statistics(int64_t cols, int64_t rows = 0);
  Activation weight(Weight weight);
  Ref table(Table table);
  Activation slice(int slice, Range cols, Access access);
  Ref per_token(Ref::Space space) const;

  // Runs `phase` before all backward phases added so far.
  void prepend_backward(Phase phase) { backward.insert(backward.begin(), std::move(phase)); }
  // Sums partial results over the tensor group, if there is one.
  void sum_forward(const Ref& partial);
  void sum_backward(const Ref& partial);

  // Runs `phases` again at the start of backward, so that the buffers that they name, but for `kept`, need not live
  // until then. Trailing phases whose first operand backward never uses are left out. Call it last.
  void recompute(std::vector<Phase> phases, const Ref& kept);
};

}  // namespace cinch::model
