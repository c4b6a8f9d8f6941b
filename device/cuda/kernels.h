#pragma once

#include <cuda_runtime_api.h>

#include <cstdint>

#include "device/cuda/grouped_gemm.h"
#include "device/stream.h"

// Our own kernels, each enqueued on `stream`. The ops' contracts are in stream.h. No kernel uses atomics, and each sums
// in a fixed order, so they all repeat bit for bit.
namespace cinch::device::cuda {

// The ops that are our kernels alone, each defined beside its kernel. CudaStream adds those that call libraries, whose
// headers stay away from nvcc.
class KernelStream : public Stream {
 public:
  virtual cudaStream_t handle() const = 0;

  void apply_norm_weight(Tensor y, Tensor normed, Tensor norm_weight) override;
  void swiglu(Tensor hidden, Tensor gate_up) override;
  void swiglu_backward(Tensor gate_up, Tensor dhidden) override;
  void embed(const Embedding& op) override;
  void embed_backward(const Embedding& op) override;
  void rms_norm(const NormForward& op) override;
  void rms_norm_backward(const NormBackward& op) override;
  void residual(const ResidualOp& op) override;
  void rope(const Rope& op) override;
  void route(const Routing& op) override;
  void router_statistics(Tensor sums, const Routing& op, Tensor balance) override;
  void route_backward(const Routing& op, Tensor balance, Tensor dlogits, Tensor dweights,
                      float router_loss_scale) override;
  void dispatch(Tensor rows, Tensor x, Tensor slots) override;
  void combine(Tensor out, Tensor rows, Tensor slots, Tensor weights) override;
  void combine_backward(Tensor rows, Tensor dweights, Tensor dout, Tensor slots, Tensor weights) override;
  void cross_entropy_statistics(const CrossEntropy& op) override;
  void cross_entropy(const CrossEntropy& op, Tensor losses, float scale) override;
  void adamw(const AdamW& op) override;
  void sgd(const Sgd& op) override;
  void momentum(const Momentum& op) override;

 protected:
  virtual int64_t multiprocessors() const = 0;
  // It lasts until the next op.
  virtual Tensor scratch(int64_t rows, int64_t cols, DType dtype) = 0;
  // Tells the profiler the least that the op just enqueued must move.
  virtual void record(const char* name, int64_t bytes) = 0;
};

void scaled_copy(cudaStream_t stream, Tensor to, Tensor from, float scale, bool accumulate);

// Some values of each of several heads, in bf16 and in whole packs of 8: `first` has those of the first head.
struct HeadValues {
  Tensor first;
  int64_t pitch = 0;
};
// Copies or adds them. Rows and values that `from` lacks are zeros.
void copy_heads(cudaStream_t stream, const HeadValues& to, const HeadValues& from, int64_t heads, bool accumulate);

inline constexpr int64_t kSquareParts = 512;
// `parts` is scratch for that many f32.
void sum_up(cudaStream_t stream, Tensor sum, Tensor x, bool squared, float* parts);
// to = from / max(sqrt(squares), muon::kLeastNorm), where `from` and `squares` [1, 1] are f32.
void normalize(cudaStream_t stream, Tensor to, Tensor from, Tensor squares);

// The causal softmax of some consecutive queries of one sequence, for all H heads. Tiles are [H queries, keys], where
// `keys` ends with the last of the queries. Scores come scaled, in f32; weights are of the activations' type.
struct SoftmaxTile {
  Tensor scores, weights;
  Tensor log_sums;  // [H, S] f32
  Range queries;
  Tensor positions;  // The sequence's, or empty.
  int64_t window = 0;
};
void softmax(cudaStream_t stream, const SoftmaxTile& tile);

// From the scores and the weights' gradient (f32), it writes the weights again, and the scores' gradient.
struct SoftmaxGradient {
  Tensor dweights, dscores;
  Tensor out, dout;  // [S, H C]
};
void softmax_backward(cudaStream_t stream, const SoftmaxTile& tile, const SoftmaxGradient& gradient);

// Fills the table from op.counts. Whatever those are, no group leaves its tensors.
void list_groups(cudaStream_t stream, const GroupTable& table, const GroupedMatmul& op);

// Attention with op.cache. Its log-sums are [H, T], as on the other paths.
void attend_cached(cudaStream_t stream, const Attention& op);

// The rows of an i32 table [kDocumentRows, D + 1] of D consecutive documents: the tokens at which they start, their
// lengths, and their offsets in values within four tensors. The last column is where they end.
enum DocumentRow {
  kStarts,
  kLengths,
  kKeyLengths,
  kQOffsets,
  kKvOffsets,
  kOutOffsets,
  kDqOffsets,
  kDkvOffsets,
  kDoutOffsets,
  kDocumentRows
};
struct RowStrides {
  int32_t q, kv, out, dq, dkv, dout;
};
// Fills that table from document `first` on. After the last come fillers of one row each, while the tensors' `rows`
// last, and then empty ones. The keys have `earlier` more rows in front.
void list_documents(cudaStream_t stream, Tensor table, Tensor positions, int64_t first, int64_t rows, int64_t earlier,
                    const RowStrides& strides);
// Moves those documents' log-sums from op.log_sums, which is [sequences, H, S], to `apart`, which is [D, H, S] with
// zeros after each document; or back.
void move_log_sums(cudaStream_t stream, const Attention& op, Tensor table, Tensor apart, bool to_apart);

}  // namespace cinch::device::cuda
