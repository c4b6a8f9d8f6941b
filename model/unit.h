#pragma once

#include <algorithm>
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
#include "device/traits.h"
#include "model/op.h"

namespace cinch::model {

// What backward computes again, rather than keep: nothing, the MLP's hidden values, or all but the norms' results.
enum class Recompute { None, Cheap, Full };

// Which ends of the model are cut by rows of the vocabulary into parts, on stages of their own.
enum class Spread { None, Head, Both };

// How the model is run. Only `documents` changes a result beyond rounding.
struct Execution {
  bool on_gpu = false;
  device::DType dtype = device::DType::F32;         // Of weights and activations.
  device::DType stream_dtype = device::DType::F32;  // Of the residual stream and its gradient: `dtype`, or f32.
  Recompute recompute = Recompute::None;
  bool documents = false;  // Attention stops, and positions restart, where Space::Positions holds a zero.
  // If not zero, passes continue sequences whose keys and values are kept for up to this many tokens, and the head
  // gives no losses, but logits where a pass has sequences of one token. It is for the forward part alone, on one rank.
  int64_t cached_tokens = 0;
  int64_t cached_sequences = 1;
  bool scores_documents = false;  // Evaluation can have `documents` on request, though training has none.
  bool norms = false;             // A step can take the norms of each layer.

  // One sequence after another, and last a row for the tokens that pad a pass. No pass has more tokens.
  int64_t cache_rows() const { return std::max(cached_sequences * cached_tokens + 1, device::kFewRows); }
  const device::Traits& traits() const { return device::traits_of(on_gpu); }
  device::DType muon_dtype() const { return traits().muon_in_bf16 ? dtype : device::DType::F32; }
  // Of heads and inner sizes.
  int64_t extent_multiple() const { return dtype == device::DType::BF16 ? traits().bf16_multiple : 1; }

  // With documents, cuDNN needs far more workspace unless heads are a multiple of twice that.
  int64_t head_multiple() const { return documents && extent_multiple() > 1 ? 16 : extent_multiple(); }
};

// What a unit is built for: the size of a micro-batch, and its tensor-, expert- and context-parallel ranks.
struct Placement {
  Execution execution;
  int64_t tokens = 1;  // T: this context-parallel rank's part of each sequence, one sequence after another.
  int64_t sequence = 1;
  int tensor_rank = 0;
  int tensor_size = 1;
  Spread spread = Spread::None;
  int expert_rank = 0;
  int expert_size = 1;
  bool splits_stream = false;  // By tokens, over the tensor group: sequence parallelism.
  int context_rank = 0;
  int context_size = 1;

  Range part_of(int64_t count) const { return cinch::shard(count, tensor_size, tensor_rank); }
  // The tokens of which this rank has the residual stream. Only branches and the vocabulary see all.
  Range stream_rows() const { return splits_stream ? member_rows(tokens, tensor_size, tensor_rank) : Range{0, tokens}; }
  int64_t sequences() const { return tokens / shard(sequence, context_size, context_rank).size(); }
  // Of any context-parallel rank.
  int64_t most_tokens() const { return sequences() * ceil_div(sequence, context_size); }
};

// Names a box of a tensor that has no address yet. The plan gives it one, for as long as phases name it.
struct Ref {
  enum class Space {
    Buffer,  // The unit's own, per micro-batch.
    Weight,
    WeightGradient,
    Slice,  // Shared between units, per micro-batch. The box counts from the slice's first coordinate.
    SliceGradient,
    Table,       // Outlives the pass.
    RouterSums,  // [layers, kRouterSums + E] f32, over a step. Neither evaluation nor recomputation adds to it.
    StreamSums,  // [1, layers] f32, likewise: the sum over tokens of the stream's mean square after each.
    Tokens,      // [T, 1] i32
    Targets,     // [T, 1] i32
    Positions,   // [T, 1] i32
    CacheRows,   // [T, 1] i32
    Losses,      // [T, 1]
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

enum class Collective {
  TensorAllReduce,
  TensorAllGather,
  TensorReduceScatter,
  ContextAllReduce,
  ContextAllGather,
  ContextReduceScatter,
  ReplicaAllReduce,  // Over the same rank of every replica.
  ExpertAllGather,   // Each expert-parallel rank brings one row.
  ExpertAllToAll,
};

using Phase = BasicOp<Ref, Collective>;

// A phase that calls op(pass, tensors...) with one tensor for each of `refs`.
template <typename Op, typename... Refs>
Phase phase(const char* name, Op op, const Refs&... refs) {
  return {name, {refs...}, Compute{[op](const Pass& pass, std::span<const device::Tensor> tensors) {
            [&]<size_t... kIndex>(std::index_sequence<kIndex...>) { op(pass, tensors[kIndex]...); }
            (std::index_sequence_for<Refs...>());
          }}};
}

// One that is a call of the stream with just those tensors.
template <typename... Tensors, typename... Refs>
Phase phase(const char* name, void (device::Stream::*op)(Tensors...), const Refs&... refs) {
  return phase(
      name, [op](const Pass& pass, Tensors... tensors) { (pass.stream.*op)(tensors...); }, refs...);
}

// One whose kernel takes its operands as a list.
inline Phase list_phase(const char* name, std::vector<Ref> operands, Kernel run) {
  return {name, std::move(operands), Compute{std::move(run)}};
}

Phase communication(Collective collective, const Ref& operand);

inline Phase for_training(Phase phase) {
  phase.training_only = true;
  return phase;
}

// Notes that the phase leaves this operand in a form of the back end's own, which the self-test must not compare.
Phase with_opaque(Phase phase, const Ref& operand);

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
  // Its gradient is taken over the stream's rows. Unless those are split, only one tensor-parallel rank may contribute
  // it.
  bool replicated = false;
  bool of_experts = false;
  // Each part is padded with zeros to multiples of these.
  int64_t row_multiple = 1;
  int64_t col_multiple = 1;
  bool is_wide = false;    // f32 among bf16 weights.
  bool is_frozen = false;  // All of it, so no phase names its gradient.

  int64_t rows_of(const WeightPart& part) const { return round_up(part.box.rows.size(), row_multiple); }
  int64_t rows() const;
  int64_t cols() const { return round_up(parts.front().box.cols.size(), col_multiple); }
};

struct Buffer {
  Box box;
  std::optional<device::DType> dtype;  // Packed values of this type, rather than activations.
};

// Constant f32 or i32 values that the host computes once or, without `value`, a place where passes leave theirs. Tables
// of one name are one table.
struct Table {
  enum class Kind { Constant, KvCache, Logits };

  std::string name;
  int64_t rows = 0;
  int64_t cols = 0;
  std::function<double(int64_t row, int64_t col)> value;
  device::DType dtype = device::DType::F32;
  Kind kind = Kind::Constant;
};

// The residual stream, the one slice of a Pre-LN model. Coordinates that nothing has written are zero.
inline constexpr int kStream = 0;
// What the parts of a spread head know of each token's softmax, in f32.
inline constexpr int kSoftmax = 1;

// A residual design numbers its further slices from here.
inline constexpr int kFirstOwnSlice = 2;

inline bool holds_statistics(int slice) { return slice == kSoftmax; }

enum class Access {
  Create,      // Backward leaves its gradient zero.
  Read,        // Backward adds to the gradient.
  Update,      // Backward rewrites it.
  SharedRead,  // A read that runs beside other stages' reads, rather than after them.
  Contribute,  // Creates one term of a sum, which the next stage to read the slice takes.
};

// A slice is the same on all ranks of a tensor group, unless it is split. Then a tensor-parallel rank need only have
// the right values in the columns that it uses, and the gradient is the sum of all ranks'.
struct Split {
  int64_t period = 0;  // Zero if it is not split.
  Range owned;         // In each period, the columns that this tensor-parallel rank alone answers for between stages.
};

struct SliceAccess {
  int slice = kStream;
  Range cols;
  Range rows;  // Of the T tokens. A unit's refs count from the first of them.
  Access access = Access::Read;
  Split split;
  device::DType dtype = device::DType::F32;  // Of the slice and its gradient.
};

// A piece of the model that is never cut between stages, as data: what it holds, touches and runs.
// The functions that make a unit add to it in forward order.
struct Unit {
  std::string name;
  // In sublayers: -1 for the embedding, 2l for the attention of layer l, 2l + 1 for its MLP, 2L for the head.
  int position = 0;
  int layer = -1;
  Placement placement;

  // Per token, in the forward pass: two per weight, and causal attention. `skipped` of them multiply known zeros.
  int64_t flops = 0;
  int64_t skipped_flops = 0;
  int64_t frozen_flops = 0;  // What frozen weights save of backward.

  std::vector<Weight> weights;
  std::vector<Table> tables;
  std::vector<Buffer> buffers;
  std::vector<SliceAccess> slices;

  std::vector<Phase> forward;
  std::vector<Phase> backward;         // The gradients of inputs and norm weights, in the order of running.
  std::vector<Phase> weight_gradient;  // On the unit's own buffers and with no collective, at any time after backward.

  // [T, cols] unless `rows` is given. Its content starts undefined.
  Ref buffer(int64_t cols, int64_t rows = 0);
  Ref stream_buffer(int64_t cols, int64_t rows = 0);  // Of the residual stream's type and, unless given, its rows.
  Ref statistics(int64_t cols, int64_t rows = 0);     // f32
  Ref indices(int64_t cols);                          // i32
  Activation weight(Weight weight);
  // One that multiplies the stream itself, so that its rounding would compound over the layers: of the stream's type.
  Activation stream_weight(const Parameter& parameter);
  Ref table(Table table);
  // Of the residual stream's type and rows; or of all tokens, in another type.
  Activation slice(int slice, Range cols, Access access);
  Activation whole_slice(int slice, Range cols, Access access, device::DType dtype);
  // Of a value for all tokens.
  Ref stream_rows(const Ref& all) const { return all.rows(placement.stream_rows()); }
  Activation stream_rows(const Activation& all) const { return all.rows(placement.stream_rows()); }
  Ref per_token(Ref::Space space) const;

  device::DType dtype_of(const Ref& ref) const;
  // Each gives its argument, or else a copy of the value that the forward part makes here, in that type.
  Ref as_activation(const Ref& value);
  Activation as_stream(const Activation& weight);

  // Runs `phase` before all backward phases added so far.
  void prepend_backward(Phase phase) { backward.insert(backward.begin(), std::move(phase)); }
  // Collectives of the tensor group, where they are needed. The first sums all rows of partial results, and the next
  // two at least the stream's rows. The last two complete a value of which each rank has the stream's rows.
  void sum_forward(const Ref& partial);
  void reduce_forward(const Ref& partial);
  void reduce_backward(const Ref& partial);
  void gather_forward(const Ref& all);
  void gather_backward(const Ref& all);

  // Runs `phases` again at the start of backward, so that the buffers that they name, but for `kept`, need not live
  // until then. Trailing phases whose first operand backward never uses are left out, as are those whose result is a
  // slice or a sum. Call it before any later phase uses those buffers in backward.
  void recompute(std::vector<Phase> phases, const Ref& kept);
};

}  // namespace cinch::model
