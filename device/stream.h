#pragma once

#include <cstdint>
#include <span>

#include "device/experts.h"
#include "device/matmul.h"
#include "device/tensor.h"

// The ops that a back end provides. Shapes use these letters:
//   T tokens (whole sequences, one after another)   S sequence length   W a layer's width   F MLP inner size
//   H query heads   G key/value heads   C head size   V vocabulary rows on this rank
// Activations and weights are all f32 or all bf16, but those marked "stream" may be f32 among bf16 ones. Gradients of
// weights and tensors marked f32 are always f32, as is all arithmetic. Tensors may be strided unless marked packed.
// "+=" accumulates; other outputs are overwritten. No two arguments overlap unless the op says so. Copies, zero and
// SwiGLU do nothing to zero rows.
namespace cinch::device {

// A table that holds the vocabulary's rows from `first_row` on. Tokens outside it stand for zero.
struct Embedding {
  Tensor stream;  // [T, W] stream
  Tensor table;   // [V, W]
  Tensor tokens;  // [T, 1] i32, packed
  int64_t first_row = 0;
  float scale = 1;
};

// First updated += scale * addend, if there is an addend: the residual add of the sublayer before, fused in.
// Then normed = x * rstd and y = normed * weight, where rstd = 1 / sqrt(mean(x^2) + eps) per row.
struct NormForward {
  Tensor y;            // [T, W]; may be x
  Tensor normed;       // [T, W]
  Tensor rstd;         // [T, 1] f32, packed
  Tensor x;            // [T, W] stream
  Tensor norm_weight;  // [1, W], of the type of y
  float eps = 0;
  Tensor updated;  // Starts where x does, and is wider or narrower.
  Tensor addend;
  float scale = 1;
  float boost = 1;        // Multiplies rstd.
  bool centered = false;  // x less its mean takes the place of x.
};

// If dx is dy, it is rewritten in place. Otherwise dx +=, and dy is replaced by y, which the weight gradient of the
// matmul after the norm needs and the forward pass therefore does not keep.
struct NormBackward {
  Tensor dx, dy;        // [T, W]; dx stream
  Tensor dnorm_weight;  // [1, W] +=
  Tensor normed, rstd, norm_weight;
  float boost = 1;
  bool centered = false;
};

// Moves `heads` heads between rows where each takes C columns and rows where each is padded with zeros, and applies
// RoPE to the first `rotated` of them: coordinates i and i + C/2 rotate by the angle whose cosine and sine are columns
// i and i + C/2 of `angles`. The backward pass is the inverse rotation.
struct Rope {
  Tensor to, from;  // [T, heads C] or wider by the padding. They may be the same.
  Tensor angles;    // [S, C] f32
  int64_t heads = 0;
  int64_t rotated = 0;
  bool inverse = false;
  Tensor positions;  // As in Attention: each token's row of `angles`. If empty, token t takes row t modulo S.
};

// The heads of one rank: a run of query heads, and the key/value heads that they use.
struct Heads {
  int64_t sequence = 0;  // S
  int64_t size = 0;      // C, with any padding
  Range queries;         // Among all of the layer's query heads.
  int64_t group = 1;     // Query heads per key/value head.
  float scale = 1;       // Multiplies the scores.
  int64_t window = 0;    // If not zero, a query sees only so many keys, its own included.
  int64_t earlier = 0;   // The keys that come before the first query's own. See Attention::keys.

  // Twice the keys that a query sees on average, for costs.
  int64_t span() const {
    const auto seen = [&](int64_t n) { return window > 0 && window < n ? window * (2 * n - window) : n * n; };
    return (seen(earlier + sequence) - seen(earlier)) / sequence;
  }
  Range keys() const { return {queries.begin / group, ceil_div(queries.end, group)}; }
  // Of these query heads, counted from the first: those that use the `key`th of keys().
  Range users_of(int64_t key) const {
    return intersect(Range{key, key + 1}.shifted(keys().begin).scaled(group), queries).shifted(-queries.begin);
  }
  // Columns of a fused [T, (H + 2G) C] projection.
  Range q_cols() const { return {0, queries.size() * size}; }
  Range k_cols() const { return Range{0, keys().size() * size}.shifted(q_cols().end); }
  Range v_cols() const { return k_cols().shifted(k_cols().size()); }
};

inline constexpr int64_t kNoRing = INT32_MAX;

// Causal attention within each sequence. Forward writes `out` and `log_sums`; backward reads them.
struct Attention {
  Heads heads;
  Tensor qkv;       // [T, (H + 2G) C]
  Tensor out;       // [T, H C]
  Tensor log_sums;  // [T, H] f32, packed: the log-sum-exp of each query's scores, in an order of the back end's own
  // If not empty, [T, 1] i32, packed: each token's distance from the start of its document, before which it sees
  // nothing. Every sequence starts a document. `documents` is the host's count of the zeros.
  Tensor positions;
  int64_t documents = 0;
  // If not empty, [N, 2 G C]: keys and then values, which are read instead of those in qkv, in forward alone. A token
  // sees its own row of them, which `cache_rows` gives, and as many before it as its position. A sequence need not
  // start at position zero, but its positions and rows count up.
  Tensor cache;
  Tensor cache_rows;  // [T, 1] i32, packed
  // A sequence's rows wrap around after so many positions: an even number, of at least the window plus S.
  int64_t ring = kNoRing;
  // If not empty, [earlier + S, 2 G C]: the keys and then the values of one sequence, up to those of the S queries that
  // are all of qkv. Their first document, which counts among `documents`, may start earlier. Backward writes `dkeys`.
  Tensor keys, dkeys;

  // [B (earlier + S), 2 G C], wherever they lie.
  Tensor keys_values() const {
    return keys.rows > 0 ? keys : qkv.col_range({heads.k_cols().begin, heads.v_cols().end});
  }
  Tensor key_gradients(const Tensor& dqkv) const {
    return keys.rows > 0 ? dkeys : dqkv.col_range({heads.k_cols().begin, heads.v_cols().end});
  }
};

// A target with no loss and no gradient.
inline constexpr int32_t kMasked = -1;

// Cross-entropy over a vocabulary that is split into R shards, in two steps with a sum over the shards between.
inline constexpr int64_t kLossStatistics = 3;
struct CrossEntropy {
  Tensor logits;      // [T, V], this rank's. The first step leaves them in a form that only the second reads.
  Tensor statistics;  // [T, kLossStatistics R] f32: per shard its largest logit, sum of exponentials and target logit
  Tensor targets;     // [T, 1] i32, packed
  int64_t first_row = 0;
  int64_t tensor_rank = 0;
  float z_weight = 0;  // The gradient, but not the loss, includes so much of logsumexp(logits)^2.
};

// What every optimizer step takes: packed tensors of one shape, all f32 but `copy`. The step clips and decides on the
// device, so the host need not wait for the norm: if that is not finite, nothing changes.
struct Update {
  Tensor weight, gradient;
  Tensor copy;          // If not empty, it receives the new weights, rounded.
  Tensor squared_norm;  // [1, 1], of the whole model's gradient
  double clip = 0;      // Zero for none.
  double lr = 0;
  double decay = 0;
};

// As PyTorch defines it.
struct AdamW {
  Update update;
  Tensor mean, variance;
  double beta1 = 0, beta2 = 0, eps = 0;
  int64_t step = 1;
};

// Likewise. `velocity` is empty without momentum.
struct Sgd {
  Update update;
  Tensor velocity;
  double momentum = 0, dampening = 0;
  bool nesterov = false;
};

// The first part of a Muon step. update.weight is the momentum B, and the learning rate and decay are not used:
// B = beta B + (1 - beta) g, and the gradient becomes (1 - beta) g + beta B with `nesterov`, and otherwise B.
struct Momentum {
  Update update;
  double beta = 0;
  bool nesterov = false;
};

// The second: the iteration of muon.h on each matrix, in place. Rows and columns of zeros change nothing.
struct Orthogonalization {
  std::span<const Tensor> matrices;  // f32, packed. It is fastest with the costliest first, and equal shapes together.
  Tensor scratch;                    // Packed and aligned: muon::scratch_bytes() for one matrix, or better for several.
  DType dtype = DType::F32;          // Of the matmuls.
};

struct ResidualOp;

// A queue of ops on a device. They run in order, at some time after the call; only download() and finish() wait for
// them.
class Stream {
 public:
  virtual ~Stream() = default;

  // Host memory is packed, and may be reused on return.
  virtual void upload(Tensor to, const void* from) = 0;
  virtual void download(void* to, Tensor from) = 0;
  virtual void finish() = 0;

  virtual void zero(Tensor x) = 0;
  // to = (or +=) scale * from, in any two floating types. They may be the same tensor.
  virtual void copy(Tensor to, Tensor from, float scale) = 0;
  virtual void add(Tensor to, Tensor from, float scale) = 0;
  virtual void matmul(const Matmul& op) = 0;

  // stream = scale * table[tokens]; backward takes the two gradients, and table[tokens] += scale * stream.
  virtual void embed(const Embedding& op) = 0;
  virtual void embed_backward(const Embedding& op) = 0;

  virtual void rms_norm(const NormForward& op) = 0;
  virtual void rms_norm_backward(const NormBackward& op) = 0;
  // y = normed * weight, with the bits that rms_norm gave.
  virtual void apply_norm_weight(Tensor y, Tensor normed, Tensor norm_weight) = 0;
  // Any op of residual.h.
  virtual void residual(const ResidualOp& op) = 0;

  virtual void rope(const Rope& op) = 0;
  virtual void attend(const Attention& op) = 0;
  virtual void attend_backward(const Attention& op, Tensor dqkv, Tensor dout) = 0;

  // hidden [T, F] = silu(gate) * up, where gate_up is [T, 2F].
  virtual void swiglu(Tensor hidden, Tensor gate_up) = 0;
  // In place: gate_up becomes its gradient, and dhidden becomes `hidden`, which the forward pass need not keep.
  virtual void swiglu_backward(Tensor gate_up, Tensor dhidden) = 0;

  // Reads the logits, and writes the rest.
  virtual void route(const Routing& op) = 0;
  // sums [1, kRouterSums + E] f32 += the router loss, the entropy, and then op.counts. `balance` [B, E] f32 holds the
  // counts that the loss takes f from: op.counts, their sum over ranks, or what route() wrote to op.balance.
  virtual void router_statistics(Tensor sums, const Routing& op, Tensor balance) = 0;
  // dlogits [T, E] = the gradient through op.weights, from dweights [T, K] f32, packed, plus `router_loss_scale` times
  // that of the router loss, in which f is constant. op.slots and op.counts may be empty.
  virtual void route_backward(const Routing& op, Tensor balance, Tensor dlogits, Tensor dweights,
                              float router_loss_scale) = 0;
  // rows[slots[t, k]] = x[t], where rows is [T K, W] and x is [T, W]. Slots and weights are as in Routing.
  virtual void dispatch(Tensor rows, Tensor x, Tensor slots) = 0;
  // out[t] = sum_k weights[t, k] * rows[slots[t, k]], in order of k. Empty weights are ones: dispatch's backward.
  virtual void combine(Tensor out, Tensor rows, Tensor slots, Tensor weights) = 0;
  // dweights[t, k] = rows[slots[t, k]] . dout[t], and then in place that row becomes its gradient.
  virtual void combine_backward(Tensor rows, Tensor dweights, Tensor dout, Tensor slots, Tensor weights) = 0;
  virtual void grouped_matmul(const GroupedMatmul& op) = 0;
  // Whether that can do without the host's counts, for matrices of this type whose sides are multiples of 8.
  virtual bool takes_device_counts(DType /*dtype*/) const { return false; }

  // Writes this rank's statistics, and zeros for the other ranks.
  virtual void cross_entropy_statistics(const CrossEntropy& op) = 0;
  // From the summed statistics: losses [T, 1] f32, packed; the logits become `scale` times their gradient.
  virtual void cross_entropy(const CrossEntropy& op, Tensor losses, float scale) = 0;

  // sum [1, 1] += the sum of packed x, or of its squares, both f32.
  virtual void sum_values(Tensor sum, Tensor x) = 0;
  virtual void sum_squares(Tensor sum, Tensor x) = 0;
  virtual void adamw(const AdamW& op) = 0;
  virtual void sgd(const Sgd& op) = 0;
  virtual void momentum(const Momentum& op) = 0;
  virtual void orthogonalize(const Orthogonalization& op) = 0;
};

}  // namespace cinch::device
