#include "device/cuda/attention.h"

#include "core/text.h"

namespace cinch::device::cuda {
namespace {

// cuDNN builds plans for larger ones, but documents none.
constexpr int64_t kLargestCudnnHead = 256;

bool is_aligned(const Tensor& tensor) {
  return reinterpret_cast<uintptr_t>(tensor.data) % 16 == 0 && tensor.stride % 8 == 0;
}

// cuDNN gives every key/value head as many query heads, which a tensor-parallel share need not.
bool has_even_groups(const Heads& heads) {
  return heads.keys().size() == 1 || (heads.queries.begin % heads.group == 0 && heads.queries.end % heads.group == 0);
}

}  // namespace

AttentionPaths::AttentionPaths(cudaStream_t stream, Blas& blas, Scratch& scratch, bool deterministic)
    : scratch_(scratch), deterministic_(deterministic), tiled_(stream, blas, scratch), cudnn_(open_sdpa(stream)) {}

bool AttentionPaths::run_cudnn(const Attention& op, const Tensor& dqkv, const Tensor& dout) {
  const Heads& heads = op.heads;
  if (op.qkv.dtype != DType::BF16) return false;
  const bool aligned =
      heads.size % 8 == 0 && is_aligned(op.qkv) && is_aligned(op.out) && is_aligned(dqkv) && is_aligned(dout);
  const char* obstacle = !cudnn_                          ? "this build has no cuDNN"
                         : heads.size > kLargestCudnnHead ? "heads are over 256"
                         : !aligned                       ? "its tensors are not aligned"
                         : !has_even_groups(heads)        ? "parallel.tensor splits a group of heads unevenly"
                                                          : nullptr;
  if (obstacle != nullptr) {
    refusals_.insert(obstacle);
    return false;
  }
  const bool backward = dqkv.data != nullptr;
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
                        .deterministic = deterministic_ && backward};
  const auto [entry, is_new] = plans_.try_emplace(shape);
  if (is_new) {
    std::string refusal;
    entry->second = cudnn_->plan(shape, refusal);
    if (!entry->second) refusals_.insert("cuDNN: " + printable(refusal));
  }
  if (!entry->second) return false;

  const auto from = [](const Tensor& tensor, Range cols) {
    return tensor.data == nullptr ? nullptr : tensor.col_range(cols).data;
  };
  entry->second->run({op.qkv.data, from(op.qkv, heads.k_cols()), from(op.qkv, heads.v_cols()), op.out.data,
                      op.log_sums.data, dqkv.data, from(dqkv, heads.k_cols()), from(dqkv, heads.v_cols()), dout.data},
                     scratch_.bytes(entry->second->workspace_bytes()));
  return true;
}

bool AttentionPaths::forward(const Attention& op) {
  ensure(op.log_sums.is_packed(), "log-sums are packed");
  const bool by_cudnn = run_cudnn(op, {}, {});
  if (!by_cudnn) tiled_.forward(op);
  return by_cudnn;
}

bool AttentionPaths::backward(const Attention& op, const Tensor& dqkv, const Tensor& dout) {
  const bool by_cudnn = run_cudnn(op, dqkv, dout);
  if (!by_cudnn) tiled_.backward(op, dqkv, dout);
  return by_cudnn;
}

}  // namespace cinch::device::cuda
