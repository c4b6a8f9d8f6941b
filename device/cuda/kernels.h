#pragma once

#include <cuda_runtime_api.h>

#include <cstdint>

#include "device/stream.h"

// Our own kernels, each enqueued on `stream`. The ops' contracts are in stream.h. No kernel uses atomics, and each sums
// in a fixed order, so they all repeat bit for bit.
namespace cinch::device::cuda {

void scaled_copy(cudaStream_t stream, Tensor to, Tensor from, float scale, bool accumulate);
void apply_norm_weight(cudaStream_t stream, Tensor y, Tensor normed, Tensor norm_weight);
void swiglu(cudaStream_t stream, Tensor hidden, Tensor gate_up);
void swiglu_backward(cudaStream_t stream, Tensor gate_up, Tensor dhidden);
void embed(cudaStream_t stream, const Embedding& op);
void embed_backward(cudaStream_t stream, const Embedding& op);
void rope(cudaStream_t stream, const Rope& op);

void rms_norm(cudaStream_t stream, const NormForward& op);
// `parts` is f32 scratch [strips, W]: each block of threads takes one strip of rows.
void rms_norm_backward(cudaStream_t stream, const NormBackward& op, Tensor parts);

// Likewise, with a column for each of the op's sums.
void residual(cudaStream_t stream, const ResidualOp& op, Tensor parts);

// How many strips the router's kernels cut the tokens into.
int64_t router_strips(int64_t tokens);
// `tallies` is i32 scratch [strips, E].
void route(cudaStream_t stream, const Routing& op, Tensor tallies);
// `parts` is f32 scratch [strips, kRouterSums].
void router_statistics(cudaStream_t stream, Tensor sums, const Routing& op, Tensor balance, Tensor parts);
void route_backward(cudaStream_t stream, const Routing& op, Tensor balance, Tensor dlogits, Tensor dweights,
                    float router_loss_scale);

void dispatch(cudaStream_t stream, Tensor rows, Tensor x, Tensor slots);
void combine(cudaStream_t stream, Tensor out, Tensor rows, Tensor slots, Tensor weights);
void combine_backward(cudaStream_t stream, Tensor rows, Tensor dweights, Tensor dout, Tensor slots, Tensor weights);

void cross_entropy_statistics(cudaStream_t stream, const CrossEntropy& op);
void cross_entropy(cudaStream_t stream, const CrossEntropy& op, Tensor losses, float scale);

inline constexpr int64_t kSquareParts = 512;
// `parts` is scratch for that many f32.
void sum_squares(cudaStream_t stream, Tensor sum, Tensor x, float* parts);
void adamw(cudaStream_t stream, const AdamW& op);
void sgd(cudaStream_t stream, const Sgd& op);
void momentum(cudaStream_t stream, const Momentum& op);
// to = from / max(sqrt(squares), muon::kLeastNorm), where `from` and `squares` [1, 1] are f32.
void normalize(cudaStream_t stream, Tensor to, Tensor from, Tensor squares);

// The causal softmax of some consecutive queries of one sequence, for all H heads. Tiles are [H queries, keys], where
// `keys` ends with the last of the queries. Scores come scaled, in f32; weights are of the activations' type.
struct SoftmaxTile {
  Tensor scores, weights;
  Tensor log_sums;  // [H, S] f32
  Range queries;
  Tensor positions;  // The sequence's, or empty.
};
void softmax(cudaStream_t stream, const SoftmaxTile& tile);

// From the scores and the weights' gradient (f32), it writes the weights again, and the scores' gradient.
struct SoftmaxGradient {
  Tensor dweights, dscores;
  Tensor out, dout;  // [S, H C]
};
void softmax_backward(cudaStream_t stream, const SoftmaxTile& tile, const SoftmaxGradient& gradient);

// Attention with op.cache. Its log-sums are [H, T], as on the other paths.
void attend_cached(cudaStream_t stream, const Attention& op);

// The rows of an i32 table [kDocumentRows, D + 1] of D consecutive documents: the tokens at which they start, their
// lengths, and their offsets in values within four tensors. The last column is where they end.
enum DocumentRow { kStarts, kLengths, kQkvOffsets, kOutOffsets, kDqkvOffsets, kDoutOffsets, kDocumentRows };
struct RowStrides {
  int32_t qkv, out, dqkv, dout;
};
// Fills that table from document `first` on. Those after the last are empty.
void list_documents(cudaStream_t stream, Tensor table, Tensor positions, int64_t first, const RowStrides& strides);
// Moves those documents' log-sums from op.log_sums, which is [sequences, H, S], to `apart`, which is [D, H, S] with
// zeros after each document; or back.
void move_log_sums(cudaStream_t stream, const Attention& op, Tensor table, Tensor apart, bool to_apart);

}  // namespace cinch::device::cuda
