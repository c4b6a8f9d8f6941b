// What cuDNN needs around a call: a table of packed documents, their log-sums, and padded copies of heads.
#include "device/cuda/kernels.h"
#include "device/cuda/pack.cuh"

namespace cinch::device::cuda {
namespace {

// One block. Each thread counts the documents that start in its strip of tokens, and so learns their numbers.
__global__ void list_kernel(View<int32_t> table, View<int32_t> positions, int first, int rows, int earlier,
                            RowStrides strides) {
  __shared__ int counts[kMaxThreads];
  const int thread = static_cast<int>(threadIdx.x);
  const int tokens = static_cast<int>(positions.rows);
  const int strip = (tokens + kMaxThreads - 1) / kMaxThreads;
  const int begin = thread * strip;
  const int end = begin + strip < tokens ? begin + strip : tokens;
  int32_t* starts = table.row(kStarts);
  int count = 0;
  for (int t = begin; t < end; ++t) count += t == 0 || positions.data[t] == 0 ? 1 : 0;
  counts[thread] = count;
  __syncthreads();

  int index = -first;
  int first_filler = -first;
  for (int other = 0; other < kMaxThreads; ++other) {
    index += other < thread ? counts[other] : 0;
    first_filler += counts[other];
  }
  for (int i = thread; i < table.cols; i += kMaxThreads) {
    if (i >= first_filler) starts[i] = i - first_filler < rows - tokens ? tokens + i - first_filler : rows;
  }
  for (int t = begin; t < end; ++t) {
    if (t > 0 && positions.data[t] != 0) continue;
    if (index >= 0 && index < table.cols) starts[index] = t;
    ++index;
  }
  __syncthreads();

  for (int i = thread; i < table.cols; i += kMaxThreads) {
    const int32_t start = starts[i];
    const int32_t length = i + 1 < table.cols ? starts[i + 1] - start : 0;
    const int32_t back = start > 0 ? 0 : positions.data[0] < earlier ? positions.data[0] : earlier;
    table.row(kLengths)[i] = length;
    table.row(kKeyLengths)[i] = back + length;
    table.row(kQOffsets)[i] = start * strides.q;
    table.row(kKvOffsets)[i] = (earlier + start - back) * strides.kv;
    table.row(kOutOffsets)[i] = start * strides.out;
    table.row(kDqOffsets)[i] = start * strides.dq;
    table.row(kDkvOffsets)[i] = (earlier + start - back) * strides.dkv;
    table.row(kDoutOffsets)[i] = start * strides.dout;
  }
}

// Blocks are (document, head). A filler has no log-sums in `joined`.
__global__ void log_sums_kernel(View<float> joined, View<float> apart, View<int32_t> table, int64_t sequence,
                                bool to_apart) {
  const int64_t start = table.row(kStarts)[blockIdx.x];
  const int64_t length = start < joined.rows ? table.row(kLengths)[blockIdx.x] : 0;
  const int64_t in_joined = (start / sequence * gridDim.y + blockIdx.y) * sequence + start % sequence;
  float* own = apart.data + (int64_t{blockIdx.x} * gridDim.y + blockIdx.y) * sequence;
  if (to_apart) {
    for (int64_t i = threadIdx.x; i < sequence; i += blockDim.x) own[i] = i < length ? joined.data[in_joined + i] : 0;
  } else {
    for (int64_t i = threadIdx.x; i < length; i += blockDim.x) joined.data[in_joined + i] = own[i];
  }
}

// A thread per pack of all heads. It reads and writes each value once.
__global__ void copy_heads_kernel(View<bf16> to, int64_t to_pitch, View<bf16> from, int64_t from_pitch, int64_t heads,
                                  bool accumulate) {
  const auto [row, col] = own_pack(heads * to.cols);
  if (row >= to.rows) return;
  const int64_t head = static_cast<uint32_t>(col) / static_cast<uint32_t>(to.cols);
  const int64_t value = col - head * to.cols;
  bf16* place = to.row(row) + head * to_pitch + value;
  const bool exists = row < from.rows && value < from.cols;
  const Stored<bf16> term = exists ? fetch(from.row(row) + head * from_pitch + value, kPack) : Stored<bf16>{};
  const Stored<bf16> old = accumulate ? fetch(place, kPack) : Stored<bf16>{};
  Pack sum;
  CINCH_EACH(i) sum[i] = old[i] + term[i];
  store(place, kPack, sum);
}

}  // namespace

void list_documents(cudaStream_t stream, Tensor table, Tensor positions, int64_t first, int64_t rows, int64_t earlier,
                    const RowStrides& strides) {
  launch(list_kernel, {1, kMaxThreads}, stream, table, positions, static_cast<int>(first), static_cast<int>(rows),
         static_cast<int>(earlier), strides);
}

void move_log_sums(cudaStream_t stream, const Attention& op, Tensor table, Tensor apart, bool to_apart) {
  const Grid grid{table.cols - 1, threads_for(op.heads.sequence), 0, op.heads.queries.size()};
  launch(log_sums_kernel, grid, stream, op.log_sums, apart, table, op.heads.sequence, to_apart);
}

void copy_heads(cudaStream_t stream, const HeadValues& to, const HeadValues& from, int64_t heads, bool accumulate) {
  ensure(to.first.cols % kPack == 0 && from.first.cols % kPack == 0, "heads are copied in whole packs");
  launch(copy_heads_kernel, grid_of_packs({nullptr, to.first.rows, heads * to.first.cols}), stream, to.first, to.pitch,
         from.first, from.pitch, heads, accumulate);
}

}  // namespace cinch::device::cuda
