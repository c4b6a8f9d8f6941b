#include "device/cuda/attention.h"

#include "core/text.h"
#include "device/cuda/kernels.h"

namespace cinch::device::cuda {
namespace {

// cuDNN builds plans for larger ones, but documents none.
constexpr int64_t kLargestCudnnHead = 256;

// For each sequence of a micro-batch: the documents that one call takes, and the workspace that may be spent on them.
constexpr int64_t kDocumentsPerCall = 16;
constexpr int64_t kDocumentsWorkspace = 256 << 20;

bool is_aligned(const Tensor& tensor) {
  return reinterpret_cast<uintptr_t>(tensor.data) % 16 == 0 && tensor.stride % 8 == 0;
}

// cuDNN gives every key/value head as many query heads, which a tensor-parallel shard need not.
bool has_even_groups(const Heads& heads) {
  return heads.keys().size() == 1 || (heads.queries.begin % heads.group == 0 && heads.queries.end % heads.group == 0);
}

// cuDNN multiplies the keys' offsets by the size of a group.
bool offsets_fit(const Attention& op, const Tensor& dqkv, const Tensor& dout) {
  const int64_t stride = std::max({op.qkv.stride, op.out.stride, dqkv.stride, dout.stride});
  return op.positions.data == nullptr || op.qkv.rows * stride * op.heads.group <= INT32_MAX;
}

}  // namespace

AttentionPaths::AttentionPaths(cudaStream_t stream, Blas& blas, Scratch& scratch, bool deterministic)
    : stream_(stream), blas_(blas), scratch_(scratch), deterministic_(deterministic), cudnn_(open_sdpa(stream)) {}

AttentionPaths::Planned AttentionPaths::plan(const SdpaShape& shape) {
  Planned planned{.shape = shape};
  // In backward, the frontend starts the engine's workspace right after an f32 per query and head, with no padding.
  if (shape.backward && shape.batch * shape.query_heads * shape.sequence % 4 != 0) {
    planned.refusal = "backward needs tokens times heads to be a multiple of 4";
    return planned;
  }
  planned.plan = cudnn_->plan(shape, planned.refusal);
  return planned;
}

// A plan is for a fixed count of documents, so that none is built after the warm-up. On sm80, and when deterministic,
// each of them costs the workspace of a whole sequence, and a call must take fewer.
AttentionPaths::Planned AttentionPaths::plan_for_documents(SdpaShape shape) {
  const int64_t sequences = shape.batch;
  shape.batch = sequences * kDocumentsPerCall;
  Planned many = plan(shape);
  if (!many.plan || many.plan->workspace_bytes() <= sequences * kDocumentsWorkspace) return many;
  shape.batch = std::max(sequences, shape.batch * sequences * kDocumentsWorkspace / many.plan->workspace_bytes());
  Planned few = plan(shape);
  const bool saves = few.plan && few.plan->workspace_bytes() < many.plan->workspace_bytes() / 10 * 9;
  return saves ? std::move(few) : std::move(many);
}

// As many calls as the host's count of documents needs. Where they lie is found on the device.
void AttentionPaths::run_documents(const Planned& planned, const Attention& op, SdpaTensors tensors) {
  const SdpaShape& shape = planned.shape;
  Tensor table;
  Tensor log_sums;
  const Tensor workspace = scratch_.carve([&](Carver& carver) {
    table = carver.take(kDocumentRows, shape.batch + 1, DType::I32);
    log_sums = carver.take(1, shape.batch * shape.query_heads * shape.sequence, DType::F32);
    return carver.take(1, ceil_div(planned.plan->workspace_bytes(), kF32Bytes), DType::F32);
  });
  const auto row = [&](int64_t index) { return table.row_range({index, index + 1}).data; };
  tensors.log_sums = log_sums.data;
  tensors.lengths = row(kLengths);
  tensors.qkv_offsets = row(kQkvOffsets);
  tensors.out_offsets = row(kOutOffsets);
  tensors.dqkv_offsets = row(kDqkvOffsets);
  tensors.dout_offsets = row(kDoutOffsets);
  const RowStrides strides{static_cast<int32_t>(shape.qkv_stride), static_cast<int32_t>(shape.out_stride),
                           static_cast<int32_t>(shape.dqkv_stride), static_cast<int32_t>(shape.dout_stride)};
  ensure(op.documents >= op.qkv.rows / shape.sequence, "every sequence starts a document");
  for (int64_t first = 0; first < op.documents; first += shape.batch) {
    list_documents(stream_, table, op.positions, first, strides);
    if (shape.backward) move_log_sums(stream_, op, table, log_sums, true);
    planned.plan->run(tensors, workspace.data);
    if (!shape.backward) move_log_sums(stream_, op, table, log_sums, false);
  }
}

bool AttentionPaths::run_cudnn(const Attention& op, const Tensor& dqkv, const Tensor& dout) {
  const Heads& heads = op.heads;
  if (op.qkv.dtype != DType::BF16) return false;
  const bool aligned =
      heads.size % 8 == 0 && is_aligned(op.qkv) && is_aligned(op.out) && is_aligned(dqkv) && is_aligned(dout);
  const char* obstacle = !cudnn_                          ? "this build has no cuDNN"
                         : heads.size > kLargestCudnnHead ? "heads are over 256"
                         : !aligned                       ? "its tensors are not aligned"
                         : !has_even_groups(heads)        ? "parallel.tensor splits a group of heads unevenly"
                         : !offsets_fit(op, dqkv, dout)   ? "a micro-batch of documents is too large for 32-bit offsets"
                                                          : nullptr;
  if (obstacle != nullptr) {
    refusals_.insert(obstacle);
    return false;
  }
  const bool backward = dqkv.data != nullptr;
  const bool packed = op.positions.data != nullptr;
  const SdpaShape shape{.batch = op.qkv.rows / heads.sequence,
                        .sequence = heads.sequence,
                        .query_heads = heads.queries.size(),
                        .key_heads = heads.keys().size(),
                        .head_size = heads.size,
                        .qkv_stride = op.qkv.stride,
                        .out_stride = op.out.stride,
                        .dqkv_stride = dqkv.stride,
                        .dout_stride = dout.stride,
                        .scale = heads.scale,
                        .backward = backward,
                        .deterministic = deterministic_ && backward,
                        .packed_tokens = packed ? op.qkv.rows : 0,
 .window = heads.window};
  const auto [entry, is_new] = plans_.try_emplace(shape);
  Planned& planned = entry->second;
  if (is_new) planned = packed ? plan_for_documents(shape) : plan(shape);
  if (!planned.plan) {
    if (is_new) refusals_.insert("cuDNN: " + printable(planned.refusal));
    return false;
  }

  const auto from = [](const Tensor& tensor, Range cols) {
    return tensor.data == nullptr ? nullptr : tensor.col_range(cols).data;
  };
  const SdpaTensors tensors{
      op.qkv.data, from(op.qkv, heads.k_cols()), from(op.qkv, heads.v_cols()), op.out.data, op.log_sums.data,
      dqkv.data,   from(dqkv, heads.k_cols()),   from(dqkv, heads.v_cols()),   dout.data};
  packed ? run_documents(planned, op, tensors)
         : planned.plan->run(tensors, scratch_.bytes(planned.plan->workspace_bytes()));
  return true;
}

bool AttentionPaths::forward(const Attention& op) {
  ensure(op.log_sums.is_packed(), "log-sums are packed");
  if (op.cache.data != nullptr) {
    attend_cached(stream_, op);
    return false;
  }
  const bool by_cudnn = run_cudnn(op, {}, {});
  if (!by_cudnn) tiled_forward(op);
  return by_cudnn;
}

bool AttentionPaths::backward(const Attention& op, const Tensor& dqkv, const Tensor& dout) {
  const bool by_cudnn = run_cudnn(op, dqkv, dout);
  if (!by_cudnn) tiled_backward(op, dqkv, dout);
  return by_cudnn;
}

}  // namespace cinch::device::cuda
