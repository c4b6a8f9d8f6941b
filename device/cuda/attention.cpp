#include "device/cuda/attention.h"

#include <algorithm>

#include "core/text.h"
#include "device/cuda/kernels.h"

namespace cinch::device::cuda {
namespace {

// cuDNN builds plans for larger ones, but documents none.
constexpr int64_t kLargestCudnnHead = 256;

// On sm100, backward takes one shape of head over 128: these many values in queries and keys, and in values.
constexpr int64_t kSplitKeys = 192;
constexpr int64_t kSplitValues = 128;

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
bool offsets_fit(const SdpaShape& shape) {
  const int64_t stride = std::max({shape.qkv_stride, shape.out_stride, shape.dqkv_stride, shape.dout_stride});
  const int64_t farthest = std::max(shape.packed_tokens * stride, (shape.earlier + shape.packed_tokens) *
                                                                      std::max(shape.kv_stride, shape.dkv_stride));
  return shape.packed_tokens == 0 || farthest * (shape.query_heads / shape.key_heads) <= INT32_MAX;
}

int64_t rows_of(const SdpaShape& shape) {
  return shape.packed_tokens > 0 ? shape.packed_tokens : shape.batch * shape.sequence;
}

}  // namespace

AttentionPaths::AttentionPaths(cudaStream_t stream, Blas& blas, Scratch& scratch, bool deterministic)
    : stream_(stream), blas_(blas), scratch_(scratch), deterministic_(deterministic), cudnn_(open_sdpa(stream)) {}

AttentionPaths::Planned AttentionPaths::plan(SdpaShape shape, bool on_copies) {
  if (on_copies) {
    shape.qkv_stride = shape.out_stride = shape.query_heads * shape.head_size;
    shape.kv_stride = 2 * shape.key_heads * shape.head_size;
    shape.dqkv_stride = shape.dout_stride = shape.backward ? shape.out_stride : 0;
    shape.dkv_stride = shape.backward ? shape.kv_stride : 0;
  }
  Planned planned{.shape = shape, .on_copies = on_copies};
  // In backward, the frontend starts the engine's workspace right after an f32 per query and head, with no padding.
  if (shape.backward && shape.batch * shape.query_heads * shape.sequence % 4 != 0) {
    planned.refusal = "backward needs tokens times heads to be a multiple of 4";
  } else if (!offsets_fit(shape)) {
    planned.refusal = "a micro-batch of documents is too large for 32-bit offsets";
  } else {
    planned.plan = cudnn_->plan(shape, planned.refusal);
  }
  return planned;
}

// A plan is for a fixed count of documents, so that none is built after the warm-up. Where a call cannot be filled up
// with empty ones, its fillers need rows, which only copies have. On sm80, and when deterministic, each document costs
// the workspace of a whole sequence, and a call must take fewer.
AttentionPaths::Planned AttentionPaths::plan_for_documents(SdpaShape shape, bool on_copies) {
  const int64_t sequences = shape.batch;
  shape.batch = sequences * kDocumentsPerCall;
  if (!cudnn_->takes_empty_documents()) {
    on_copies = true;
    shape.packed_tokens += shape.batch - 1;
  }
  Planned many = plan(shape, on_copies);
  if (!many.plan || many.plan->workspace_bytes() <= sequences * kDocumentsWorkspace) return many;
  shape.batch = std::max(sequences, shape.batch * sequences * kDocumentsWorkspace / many.plan->workspace_bytes());
  Planned few = plan(shape, on_copies);
  const bool saves = few.plan && few.plan->workspace_bytes() < many.plan->workspace_bytes() / 10 * 9;
  return saves ? std::move(few) : std::move(many);
}

AttentionPaths::Planned AttentionPaths::choose_plan(const SdpaShape& shape) {
  const bool packed = shape.packed_tokens > 0;
  Planned whole = packed ? plan_for_documents(shape, false) : plan(shape, false);
  if (whole.plan || !shape.backward || shape.head_size <= kSplitValues || shape.head_size > kSplitKeys) return whole;
  SdpaShape split = shape;
  split.head_size = kSplitKeys;
  split.value_size = kSplitValues;
  if (!packed) split.batch = 1;  // It keeps the copies small.
  Planned parts = packed ? plan_for_documents(split, true) : plan(split, true);
  return parts.plan ? std::move(parts) : std::move(whole);
}

AttentionPaths::Room AttentionPaths::make_room(const Planned& planned) {
  const SdpaShape& shape = planned.shape;
  return scratch_.carve([&](Carver& carver) {
    Room room{carver.take(1, ceil_div(planned.plan->workspace_bytes(), kF32Bytes), DType::F32)};
    if (shape.packed_tokens > 0) {
      room.documents = carver.take(kDocumentRows, shape.batch + 1, DType::I32);
      room.log_sums = carver.take(1, shape.batch * shape.query_heads * shape.sequence, DType::F32);
    }
    const auto copy = [&](int64_t cols, int64_t earlier = 0) {
      return cols > 0 ? carver.take(earlier + rows_of(shape), cols, DType::BF16) : Tensor{};
    };
    if (planned.on_copies) {
      room.copies = {copy(shape.qkv_stride),  copy(shape.kv_stride, shape.earlier),  copy(shape.out_stride),
                     copy(shape.dqkv_stride), copy(shape.dkv_stride, shape.earlier), copy(shape.dout_stride)};
    }
    return room;
  });
}

// For documents, as many calls as the host's count of them needs. Where they lie is found on the device.
void AttentionPaths::call(const Planned& planned, const Attention& op, const Operands& operands, const Room& room) {
  const SdpaShape& shape = planned.shape;
  const auto& [q, kv, out, dq, dkv, dout] = operands;
  const auto values = [&](const Tensor& tensor) {
    return tensor.data == nullptr ? nullptr : tensor.col_range({shape.key_heads * shape.head_size, tensor.cols}).data;
  };
  SdpaTensors tensors{q.data,  kv.data,  values(kv),  out.data, op.log_sums.data,
                      dq.data, dkv.data, values(dkv), dout.data};
  if (shape.packed_tokens == 0) return planned.plan->run(tensors, room.workspace.data);

  const auto row = [&](int64_t index) { return room.documents.row_range({index, index + 1}).data; };
  tensors.log_sums = room.log_sums.data;
  tensors.lengths = row(kLengths);
  tensors.key_lengths = row(kKeyLengths);
  tensors.q_offsets = row(kQOffsets);
  tensors.kv_offsets = row(kKvOffsets);
  tensors.out_offsets = row(kOutOffsets);
  tensors.dq_offsets = row(kDqOffsets);
  tensors.dkv_offsets = row(kDkvOffsets);
  tensors.dout_offsets = row(kDoutOffsets);
  const auto narrow = [](int64_t stride) { return static_cast<int32_t>(stride); };
  const RowStrides strides{narrow(shape.qkv_stride),  narrow(shape.key_stride()),  narrow(shape.out_stride),
                           narrow(shape.dqkv_stride), narrow(shape.dkey_stride()), narrow(shape.dout_stride)};
  // No call writes the gradients of keys that lie before the first document.
  if (shape.backward && shape.earlier > 0)
    check(cudaMemset2DAsync(dkv.data, dkv.stride * 2, 0, dkv.cols * 2, shape.earlier, stream_), "clearing memory");
  ensure(op.documents >= op.qkv.rows / shape.sequence, "every sequence starts a document");
  for (int64_t first = 0; first < op.documents; first += shape.batch) {
    list_documents(stream_, room.documents, op.positions, first, shape.packed_tokens, shape.earlier, strides);
    if (shape.backward) move_log_sums(stream_, op, room.documents, room.log_sums, true);
    planned.plan->run(tensors, room.workspace.data);
    if (!shape.backward) move_log_sums(stream_, op, room.documents, room.log_sums, false);
  }
}

// Given the log-sums, the scores' gradient is a sum over the values' columns. So where a plan takes fewer of those than
// a head has, each part of them gives its own dv, and a term of dq and dk.
void AttentionPaths::call_on_copies(const Planned& planned, const Attention& op, const Operands& given,
                                    const Room& room) {
  const SdpaShape& shape = planned.shape;
  const Operands& copies = room.copies;
  const int64_t size = op.heads.size;
  const int64_t part = shape.value_size > 0 ? shape.value_size : shape.head_size;
  const int64_t v = shape.key_heads;
  const auto own = [&](const Tensor& tensor, int64_t head, Range values) {
    return HeadValues{tensor.col_range(values.shifted(head * size)), size};
  };
  const auto copy = [&](const Tensor& tensor, int64_t head, int64_t count) {
    return HeadValues{tensor.col_range(Range{0, count}.shifted(head * shape.head_size)), shape.head_size};
  };
  copy_heads(stream_, copy(copies.q, 0, shape.head_size), own(given.q, 0, {0, size}), shape.query_heads, false);
  copy_heads(stream_, copy(copies.kv, 0, shape.head_size), own(given.kv, 0, {0, size}), shape.key_heads, false);
  for (int64_t first = 0; first < size; first += part) {
    const Range values{first, std::min(first + part, size)};
    copy_heads(stream_, copy(copies.kv, v, part), own(given.kv, v, values), shape.key_heads, false);
    if (shape.backward) {
      copy_heads(stream_, copy(copies.out, 0, part), own(given.out, 0, values), shape.query_heads, false);
      copy_heads(stream_, copy(copies.dout, 0, part), own(given.dout, 0, values), shape.query_heads, false);
    }
    call(planned, op, copies, room);
    if (shape.backward) {
      copy_heads(stream_, own(given.dq, 0, {0, size}), copy(copies.dq, 0, size), shape.query_heads, first > 0);
      copy_heads(stream_, own(given.dkv, 0, {0, size}), copy(copies.dkv, 0, size), shape.key_heads, first > 0);
      copy_heads(stream_, own(given.dkv, v, values), copy(copies.dkv, v, part), shape.key_heads, false);
    } else {
      copy_heads(stream_, own(given.out, 0, values), copy(copies.out, 0, part), shape.query_heads, false);
    }
  }
}

bool AttentionPaths::run_cudnn(const Attention& op, const Tensor& dqkv, const Tensor& dout) {
  const Heads& heads = op.heads;
  if (op.qkv.dtype != DType::BF16) return false;
  const bool aligned = heads.size % 8 == 0 && is_aligned(op.qkv) && is_aligned(op.out) && is_aligned(dqkv) &&
                       is_aligned(dout) && is_aligned(op.keys) && is_aligned(op.dkeys);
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
                        .window = heads.window,
                        .earlier = heads.earlier,
                        .kv_stride = op.keys.stride,
                        .dkv_stride = op.dkeys.stride};
  const auto [entry, is_new] = plans_.try_emplace(shape);
  Planned& planned = entry->second;
  if (is_new) planned = choose_plan(shape);
  if (!planned.plan) {
    if (is_new) refusals_.insert("cuDNN: " + printable(planned.refusal));
    return false;
  }

  const Room room = make_room(planned);
  const int64_t step = std::min(op.qkv.rows, rows_of(planned.shape));
  for (Range rows{0, step}; rows.end <= op.qkv.rows; rows = rows.shifted(step)) {
    const auto cut = [&](const Tensor& tensor) { return tensor.data == nullptr ? tensor : tensor.row_range(rows); };
    const auto keys = [&](const Tensor& tensor) { return tensor.row_range({rows.begin, heads.earlier + rows.end}); };
    const Operands given{
        cut(op.qkv), keys(op.keys_values()), cut(op.out), cut(dqkv), backward ? keys(op.key_gradients(dqkv)) : Tensor{},
        cut(dout)};
    Attention own = op;
    own.log_sums = cut(op.log_sums);
    planned.on_copies ? call_on_copies(planned, own, given, room) : call(planned, own, given, room);
  }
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
