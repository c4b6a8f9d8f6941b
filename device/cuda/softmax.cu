// Softmaxes, a block per row: the loss over a chunk of logits, and attention over a tile of scores.
// Each reads its row twice and writes it once.
#include "device/cuda/kernels.h"
#include "device/cuda/pack.cuh"

namespace cinch::device::cuda {
namespace {

struct Vocabulary {
  int64_t first_row, tensor_rank;
};

template <typename T>
__global__ void statistics_kernel(View<T> logits, View<float> statistics, View<int32_t> targets, Vocabulary own) {
  const int64_t r = blockIdx.x;
  const Exponentials found = block_exponentials(logits.row(r), logits.cols);
  if (threadIdx.x != 0) return;
  float* row = statistics.row(r);
  for (int64_t i = 0; i < statistics.cols; ++i) row[i] = 0;
  const int64_t target = targets.data[r] - own.first_row;
  row += kLossStatistics * own.tensor_rank;
  row[0] = found.largest;
  row[1] = found.sum;
  row[2] = target >= 0 && target < logits.cols ? widen(logits.row(r)[target]) : 0.0F;
}

template <typename T>
__global__ void loss_kernel(View<T> logits, View<float> statistics, View<int32_t> targets, Vocabulary own,
                            View<float> losses, float scale, float z_weight) {
  const int64_t r = blockIdx.x;
  if (targets.data[r] == kMasked) {
    if (threadIdx.x == 0) losses.data[r] = 0;
    CINCH_OWN_PACKS(c, logits.cols) logits.put(r, c, Pack{});
    return;
  }
  const float* row = statistics.row(r);
  float largest = row[0];
  for (int64_t at = 0; at < statistics.cols; at += kLossStatistics) largest = fmaxf(largest, row[at]);
  float sum = 0;
  float target_logit = 0;
  for (int64_t at = 0; at < statistics.cols; at += kLossStatistics) {
    sum += row[at + 1] * expf(row[at] - largest);
    target_logit += row[at + 2];
  }
  if (threadIdx.x == 0) losses.data[r] = (largest - target_logit) + logf(sum);

  const float factor = scale * (1 + 2 * z_weight * (largest + logf(sum))) / sum;
  const int64_t target = targets.data[r] - own.first_row;
  CINCH_OWN_PACKS(c, logits.cols) {
    Pack x = logits.get(r, c);
    CINCH_EACH(i) x[i] = __expf(x[i] - largest) * factor - (c + i == target ? scale : 0.0F);
    logits.put(r, c, x);
  }
}

// The columns of a tile's row that its query sees, both included.
struct Seen {
  int64_t first, last;

  __device__ bool contains(int64_t col) const { return col >= first && col <= last; }
};

struct Queries {
  explicit Queries(const SoftmaxTile& tile)
      : first(tile.queries.begin),
        first_key(tile.queries.end - tile.scores.cols),
        window(tile.window),
        positions(tile.positions) {}

  __device__ Seen seen_by(int64_t query) const {
    const int64_t last = query - first_key;
    int64_t back = positions.data == nullptr || positions.data[query] > last ? last : positions.data[query];
    if (window > 0 && window <= back) back = window - 1;
    return {last - back, last};
  }

  int64_t first, first_key, window;
  View<int32_t> positions;
};

// Blocks are (query, head).
template <typename T>
__global__ void softmax_kernel(View<T> weights, View<float> scores, View<float> log_sums, Queries queries) {
  const int64_t r = int64_t{blockIdx.y} * gridDim.x + blockIdx.x;
  const int64_t query = queries.first + blockIdx.x;
  const Seen seen = queries.seen_by(query);
  const Exponentials found = block_exponentials(scores.row(r) + seen.first, seen.last + 1 - seen.first);
  if (threadIdx.x == 0) log_sums.row(blockIdx.y)[query] = found.largest + logf(found.sum);
  const float factor = 1 / found.sum;
  CINCH_OWN_PACKS(c, scores.cols) {
    Pack x = scores.get(r, c);
    CINCH_EACH(i) x[i] = seen.contains(c + i) ? __expf(x[i] - found.largest) * factor : 0.0F;
    weights.put(r, c, x);
  }
}

template <typename T>
struct Gradients {
  View<float> dweights;
  View<T> dscores, out, dout;
};

// dscores = weights * (dweights - out . dout)
template <typename T>
__global__ void softmax_backward_kernel(View<T> weights, View<float> scores, View<float> log_sums, Queries queries,
                                        Gradients<T> g) {
  const int64_t r = int64_t{blockIdx.y} * gridDim.x + blockIdx.x;
  const int64_t query = queries.first + blockIdx.x;
  const Seen seen = queries.seen_by(query);
  const int64_t size = g.out.cols / gridDim.y;
  float dot = 0;
  CINCH_OWN_PACKS(c, size) {
    const Stored<T> out = fetch(g.out.row(query) + blockIdx.y * size + c, size - c);
    const Stored<T> dout = fetch(g.dout.row(query) + blockIdx.y * size + c, size - c);
    CINCH_EACH(i) dot += out[i] * dout[i];
  }
  dot = block_sum(dot);
  const float log_sum = log_sums.row(blockIdx.y)[query];
  CINCH_OWN_PACKS(c, scores.cols) {
    const Stored<float> score = scores.fetch(r, c);
    Pack d = g.dweights.get(r, c);
    Pack p;
    CINCH_EACH(i) {
      p[i] = seen.contains(c + i) ? __expf(score[i] - log_sum) : 0.0F;
      d[i] = p[i] * (d[i] - dot);
    }
    weights.put(r, c, p);
    g.dscores.put(r, c, d);
  }
}

Grid grid_of(const SoftmaxTile& tile) {
  return {tile.queries.size(), threads_for(tile.scores.cols), 0, tile.log_sums.rows};
}

}  // namespace

void KernelStream::cross_entropy_statistics(const CrossEntropy& op) {
  with_type(op.logits, [&]<typename T>(T) {
    launch(statistics_kernel<T>, {op.logits.rows, threads_for(op.logits.cols)}, handle(), op.logits, op.statistics,
           op.targets, Vocabulary{op.first_row, op.tensor_rank});
  });
  record("loss statistics", op.logits.bytes());
}

void KernelStream::cross_entropy(const CrossEntropy& op, Tensor losses, float scale) {
  with_type(op.logits, [&]<typename T>(T) {
    launch(loss_kernel<T>, {op.logits.rows, threads_for(op.logits.cols)}, handle(), op.logits, op.statistics,
           op.targets, Vocabulary{op.first_row, op.tensor_rank}, losses, scale, op.z_weight);
  });
  record("loss gradient", 2 * op.logits.bytes());
}

void softmax(cudaStream_t stream, const SoftmaxTile& tile) {
  with_type(tile.weights, [&]<typename T>(T) {
    launch(softmax_kernel<T>, grid_of(tile), stream, tile.weights, tile.scores, tile.log_sums, Queries(tile));
  });
}

void softmax_backward(cudaStream_t stream, const SoftmaxTile& tile, const SoftmaxGradient& gradient) {
  with_type(tile.weights, [&]<typename T>(T) {
    launch(softmax_backward_kernel<T>, grid_of(tile), stream, tile.weights, tile.scores, tile.log_sums, Queries(tile),
           Gradients<T>{gradient.dweights, gradient.dscores, gradient.out, gradient.dout});
  });
}

}  // namespace cinch::device::cuda
