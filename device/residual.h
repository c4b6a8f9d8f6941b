#pragma once

#include <variant>

#include "device/bookkeeping.h"
#include "device/pointwise.h"
#include "device/qk_norm.h"
#include "device/stream.h"

// The ops of the residual designs that keep more than one stream. Letters and conventions are those of stream.h.
// Each works on one token at a time, and rows/ has that work once for all back ends.
// NOLINTBEGIN(modernize-avoid-c-arrays): kernels take these by value, and std::array is for the host alone.
namespace cinch::device {

// Hyper-connections have N streams. A token's routes are N weights to read with, N to write with, and a matrix
// [to, from] that mixes the streams.
inline constexpr int kStreams = 4;
inline constexpr int kRoutes = kStreams * (kStreams + 2);
// Unconstrained, stream i has its N + 2 projections from column i times this on. Constrained, they are in route order.
inline constexpr int kProjectionPitch = 8;
inline constexpr int kSmallTensors = 4;

struct StreamRouting {
  bool constrained = false;  // mHC rather than HC.
  Tensor kept;               // [T, (N + 1) W]: the streams as they were, and then the branch's output
  Tensor projections;        // [T, N kProjectionPitch] f32: of the raw streams with the routing matrix
  Tensor routes;             // [T, kRoutes + N] f32: then each stream's 1 / rms
  // Packed. HC: mix_static, write_static, mix_scale, write_scale. mHC: bias, scale, and two empty ones.
  Tensor small[kSmallTensors];
};

// Writes the routes, the streams' part of `kept`, and the branch's input.
struct ReadStreams {
  StreamRouting routing;
  Tensor streams[kStreams];  // [T, W]
  Tensor input;              // [T, W]
};

// Keeps `output`, and overwrites the streams with their mix plus their part of scale * output.
struct WriteStreams {
  Tensor kept, routes;
  Tensor streams[kStreams];
  Tensor output;  // [T, W]
  float scale = 1;
};

// The output's gradient alone.
struct WriteStreamsBackward {
  Tensor routes;
  Tensor dstreams[kStreams];
  Tensor doutput;
  float scale = 1;
};

// All the rest of both: it rewrites the streams' gradients, but for what reaches them through the projections.
struct ReadStreamsBackward {
  StreamRouting routing;
  Tensor dstreams[kStreams];
  Tensor dinput;
  Tensor dprojections;           // Of the activations' type.
  Tensor dsmall[kSmallTensors];  // +=
  float scale = 1;
};

// AttnRes: out = sum_i p_i Y_i over K sources, where p = softmax((query * key_gain) . rms(Y_i)). The scores see a
// source cut or padded with zeros to W, and the sum to the width of `out`, which is at least W.
struct MixSources {
  Tensor out;
  Tensor earlier;  // All sources but the last, side by side. Columns beyond `out` are not read.
  Tensor widths;   // [1, K - 1] f32: theirs
  Tensor last;
  Tensor query, key_gain;  // [1, W]
  Tensor scores;           // [T, 3 K] f32: the weights p, the logits, and each 1 / rms
  float eps = 0;
};

// `forward.out` is the output's gradient. All results are +=.
struct MixSourcesBackward {
  MixSources forward;
  Tensor dearlier, dlast, dquery, dkey_gain;
};

// MoDA: turns the results of attend() into those of one softmax over the sequence and the token's own list. With them,
// attend_backward() gives the sequence's part of the gradients.
struct AttendList {
  Attention attention;
  Tensor list;           // [T, pairs 2 G C]: the keys and then the values of each pair, for all the layer's heads
  int64_t size = 0;      // C, without padding
  int64_t kv_heads = 0;  // G
};

// Adds the list's part.
struct AttendListBackward {
  AttendList forward;
  Tensor dqkv, dout, dlist;
};

struct ResidualOp {
  std::variant<ReadStreams, WriteStreams, WriteStreamsBackward, ReadStreamsBackward, MixSources, MixSourcesBackward,
               AttendList, AttendListBackward, Activate, ActivateBackward, AddBias, BiasGradient, QkNorm,
               QkNormBackward, RingRows, BalanceExperts>
      op;
};

// How an op falls into items that can run side by side.
struct Spread {
  const char* name = "";
  Tensor rows;        // Of the activations' type: a row for each item, as wide as its vectors.
  int64_t bytes = 0;  // The least that the whole op moves.
  int64_t notes = 0;  // The f32 values of scratch for an item.
  int64_t sums = 0;   // The f32 values that are summed over all items.
};
Spread spread_of(const ResidualOp& op);

inline constexpr int kSmallValues = kRoutes + 3;
inline constexpr int kSinkhornRounds = 20;
// The small tensors, the routes, their gradients, a value for each stream, and Sinkhorn's divisors.
inline constexpr int kRoutingNotes = kSmallValues + 2 * kRoutes + kStreams + 2 * kSinkhornRounds * kStreams;

}  // namespace cinch::device
// NOLINTEND(modernize-avoid-c-arrays)
