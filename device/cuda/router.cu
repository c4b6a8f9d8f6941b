// The router: each token's choice of experts, the order of the assignments, and the router loss. A token has few
// logits, so one thread takes them all, and reads them again from the cache. A block takes a strip of tokens.
#include "device/cuda/kernels.h"
#include "device/cuda/pack.cuh"
#include "device/router_scores.h"

namespace cinch::device::cuda {
namespace {

struct Choices {
  explicit Choices(const Routing& op)
      : logits(op.logits), experts(op.experts), weights(op.weights), bias(op.bias), normalizes(op.normalizes) {}

  View<float> logits;
  View<int32_t> experts;
  View<float> weights, bias;
  bool normalizes;
};

struct Strip {
  int64_t begin, end;
};

__device__ Strip own_strip(int64_t tokens) {
  return {tokens * blockIdx.x / gridDim.x, tokens * (blockIdx.x + 1) / gridDim.x};
}

// A thread per token of a strip, up to the most. Short strips keep the sort within each brief; few keep the sums over
// them brief. No strip lies in two of the `runs` equal runs of tokens.
Grid grid_of_strips(int64_t tokens, int64_t runs = 1) {
  const int64_t strips = round_up(std::clamp<int64_t>(ceil_div(tokens, kWarp), 1, 128), runs);
  return {strips, std::clamp<int64_t>(round_up(ceil_div(tokens, strips), kWarp), kWarp, kMaxThreads)};
}

// Each pass finds the best expert that ranks after the one before, so nothing needs an array.
__device__ void choose(const Choices& op, int64_t token) {
  const RouterScores scores(op.logits.row(token), op.bias.data, op.logits.cols, op.normalizes);
  float last_rank = INFINITY;
  int last = -1;
  for (int k = 0; k < op.experts.cols; ++k) {
    float best_rank = 0;
    int best = -1;
    for (int e = 0; e < op.logits.cols; ++e) {
      const float rank = scores.rank(e);
      const bool is_free = rank < last_rank || (rank == last_rank && e > last);
      if (is_free && (best < 0 || rank > best_rank)) {
        best_rank = rank;
        best = e;
      }
    }
    op.experts.row(token)[k] = best;
    last_rank = best_rank;
    last = best;
  }
  scores.weigh(op.weights.row(token), op.experts.row(token), op.experts.cols);
}

// Routing, first half: the choices, and a counting sort within each strip.
//   reads   logits [T, E] f32
//   writes  experts and weights [T, K]; slots [T, K], counted from the strip's first assignment to the same expert;
//           tallies [strips, E] i32, each strip's assignments per expert
//   moves   4TE + 12TK bytes, so latency bounds it
__global__ void choose_kernel(Choices op, View<int32_t> slots, View<int32_t> tallies) {
  const Strip strip = own_strip(op.logits.rows);
  for (int64_t t = strip.begin + threadIdx.x; t < strip.end; t += blockDim.x) choose(op, t);
  __syncthreads();
  for (int64_t e = threadIdx.x; e < op.logits.cols; e += blockDim.x) {
    int32_t seen = 0;
    for (int64_t i = strip.begin * slots.cols; i < strip.end * slots.cols; ++i) {
      if (op.experts.data[i] == e) slots.data[i] = seen++;
    }
    tallies.row(blockIdx.x)[e] = seen;
  }
}

// Routing, second half: slots += the assignments to lower experts, and to the same expert in earlier strips.
//   reads   experts [T, K], tallies [strips, E]
//   writes  slots [T, K], counts [1, E] f32
//   moves   12TK bytes. Each block sums all tallies for itself, from the cache, which saves a launch.
__global__ void place_kernel(View<int32_t> experts, View<int32_t> tallies, View<int32_t> slots, View<float> counts) {
  auto* starts = reinterpret_cast<int32_t*>(dynamic_shared());
  int32_t* totals = starts + counts.cols;
  for (int64_t e = threadIdx.x; e < counts.cols; e += blockDim.x) {
    int32_t earlier = 0;
    int32_t total = 0;
    for (int64_t strip = 0; strip < tallies.rows; ++strip) {
      if (strip == blockIdx.x) earlier = total;
      total += tallies.row(strip)[e];
    }
    starts[e] = earlier;
    totals[e] = total;
    if (blockIdx.x == 0) counts.data[e] = static_cast<float>(total);
  }
  __syncthreads();
  if (threadIdx.x == 0) {
    int32_t lower = 0;
    for (int64_t e = 0; e < counts.cols; ++e) {
      starts[e] += lower;
      lower += totals[e];
    }
  }
  __syncthreads();
  const Strip strip = own_strip(slots.rows);
  for (int64_t i = strip.begin * slots.cols + threadIdx.x; i < strip.end * slots.cols; i += blockDim.x) {
    slots.data[i] += starts[experts.data[i]];
  }
}

// balance[b, e] = the assignments to expert e in run b of the tokens, a block for each.
//   moves   4TK bytes, which the experts' blocks share through the cache
__global__ void count_runs_kernel(View<float> balance, View<int32_t> experts) {
  const Strip run = own_strip(experts.rows);
  float count = 0;
  for (int64_t i = run.begin * experts.cols + threadIdx.x; i < run.end * experts.cols; i += blockDim.x) {
    count += experts.data[i] == static_cast<int32_t>(blockIdx.y) ? 1.0F : 0.0F;
  }
  count = block_sum(count);
  if (threadIdx.x == 0) balance.row(blockIdx.x)[blockIdx.y] = count;
}

// From the row of the block's strip on.
__device__ View<float> own_balance(View<float> balance) {
  balance.data = balance.row(balance.rows * blockIdx.x / gridDim.x);
  return balance;
}

// What turns balance_e into the load E f_e. Every thread of the block must call it.
__device__ float load_factor(const View<float>& balance) {
  float total = 0;
  for (int64_t e = threadIdx.x; e < balance.cols; e += blockDim.x) total += balance.data[e];
  total = block_sum(total);
  return total > 0 ? static_cast<float>(balance.cols) / total : 0.0F;
}

// Of one token's softmax p over all experts.
struct Softmax {
  float largest, sum;
  float load;  // sum_e(p_e E f_e)
  float gap;   // sum_e(p_e (largest - logit_e))
};

__device__ Softmax softmax_of(const float* logits, const View<float>& balance, float factor) {
  Softmax p{logits[0], 0, 0, 0};
  for (int64_t e = 1; e < balance.cols; ++e) p.largest = fmaxf(p.largest, logits[e]);
  // Summing each pack first keeps the rounding of a long row small.
  for (int64_t c = 0; c < balance.cols; c += kPack) {
    const Pack x = load(logits + c, balance.cols - c);
    const Pack counts = balance.get(0, c);
    Softmax part{};
    CINCH_EACH(i) {
      const float weight = c + i < balance.cols ? expf(x[i] - p.largest) : 0.0F;
      part.sum += weight;
      part.load += weight * counts[i];
      part.gap += weight == 0 ? 0.0F : weight * (p.largest - x[i]);  // A logit of minus infinity adds nothing.
    }
    p = {p.largest, p.sum + part.sum, p.load + part.load, p.gap + part.gap};
  }
  return {p.largest, p.sum, factor * p.load / p.sum, p.gap / p.sum};
}

// Statistics, first half: parts [strips, kRouterSums] = each strip's sums of the tokens' loss and entropy.
//   moves   4TE bytes
__global__ void terms_kernel(View<float> parts, View<float> logits, View<float> balances) {
  const View<float> balance = own_balance(balances);
  const float factor = load_factor(balance);
  const Strip strip = own_strip(logits.rows);
  float loss = 0;
  float entropy = 0;
  for (int64_t t = strip.begin + threadIdx.x; t < strip.end; t += blockDim.x) {
    const Softmax p = softmax_of(logits.row(t), balance, factor);
    const float log_sum = p.largest + logf(p.sum);
    loss += p.load + kLogSumWeight * log_sum * log_sum;
    entropy += logf(p.sum) + p.gap;
  }
  loss = block_sum(loss);
  entropy = block_sum(entropy);
  if (threadIdx.x != 0) return;
  parts.row(blockIdx.x)[0] = loss;
  parts.row(blockIdx.x)[1] = entropy;
}

// Statistics, second half, in one block: sums [1, kRouterSums + E] += the parts' means over the tokens, then counts.
//   moves   8 strips + 12E bytes
__global__ void add_statistics_kernel(View<float> sums, View<float> parts, View<float> counts, float tokens) {
  for (int i = 0; i < kRouterSums; ++i) {
    float sum = 0;
    for (int64_t strip = threadIdx.x; strip < parts.rows; strip += blockDim.x) sum += parts.row(strip)[i];
    sum = block_sum(sum);
    if (threadIdx.x == 0) sums.data[i] += sum / tokens;
  }
  for (int64_t e = threadIdx.x; e < counts.cols; e += blockDim.x) sums.data[kRouterSums + e] += counts.data[e];
}

// dlogits_e = scale * p_e * (E f_e - load + 2 kLogSumWeight logsumexp), and where e is the token's choice k,
// + weights_k * (dweights_k - weights . dweights). Weights that are not normalised give that last term to all
// logits, times p_e. The sum is rounded once.
//   reads   logits [T, E] f32, balances [B, E] f32; experts, weights and dweights [T, K]
//   writes  dlogits [T, E]
//   moves   6TE + 12TK bytes in bf16
template <typename T>
__global__ void route_backward_kernel(Choices op, View<float> balances, View<T> dlogits, View<float> dweights,
                                      float scale) {
  const View<float> balance = own_balance(balances);
  const float factor = load_factor(balance);
  const Strip strip = own_strip(dlogits.rows);
  for (int64_t t = strip.begin + threadIdx.x; t < strip.end; t += blockDim.x) {
    const Softmax p = softmax_of(op.logits.row(t), balance, factor);
    const float shift = 2 * kLogSumWeight * (p.largest + logf(p.sum)) - p.load;
    const float normalised = scale / p.sum;
    const float* weights = op.weights.row(t);
    const float* d = dweights.row(t);
    float mean = 0;
    for (int k = 0; k < dweights.cols; ++k) mean += weights[k] * d[k];
    const float to_all = op.normalizes ? 0 : mean;
    for (int64_t c = 0; c < dlogits.cols; c += kPack) {
      Pack x = op.logits.get(t, c);
      const Pack counts = balance.get(0, c);
      CINCH_EACH(i) x[i] = expf(x[i] - p.largest) * (normalised * (factor * counts[i] + shift) - to_all / p.sum);
      for (int k = 0; k < dweights.cols; ++k) {
        const int64_t place = op.experts.row(t)[k] - c;
        const float term = weights[k] * (d[k] - (mean - to_all));
        CINCH_EACH(i) x[i] += i == place ? term : 0.0F;
      }
      dlogits.put(t, c, x);
    }
  }
}

}  // namespace

void KernelStream::route(const Routing& op) {
  static_assert(2 * kMaxExperts <= kMaxSharedFloats);
  check_choices(op);
  ensure(op.slots.same_shape(op.experts) && op.slots.is_packed() && op.counts.cols == op.logits.cols,
         "a routing has room for its slots and counts");
  // The sort takes a thread per expert.
  Grid grid = grid_of_strips(op.logits.rows);
  grid.threads = std::clamp<int64_t>(round_up(op.logits.cols, kWarp), grid.threads, kMaxThreads);
  const Tensor tallies = scratch(grid.blocks, op.logits.cols, DType::I32);
  launch(choose_kernel, grid, handle(), Choices(op), op.slots, tallies);
  grid.shared_floats = 2 * op.logits.cols;
  launch(place_kernel, grid, handle(), op.experts, tallies, op.slots, op.counts);
  if (op.balance.size() > 0) {
    check_balance(op, op.balance);
    const int64_t threads = threads_for(op.experts.size() / op.balance.rows);
    launch(count_runs_kernel, {.blocks = op.balance.rows, .threads = threads, .blocks_y = op.balance.cols}, handle(),
           op.balance, op.experts);
  }
  record("routing", op.logits.bytes() + 3 * op.experts.bytes());
}

void KernelStream::router_statistics(Tensor sums, const Routing& op, Tensor balance) {
  const int64_t experts = op.logits.cols;
  check_balance(op, balance);
  ensure(sums.cols == kRouterSums + experts && op.counts.cols == experts, "the shapes of a router's statistics agree");
  if (op.logits.rows == 0) return;
  const Grid grid = grid_of_strips(op.logits.rows, balance.rows);
  const Tensor parts = scratch(grid.blocks, kRouterSums, DType::F32);
  launch(terms_kernel, grid, handle(), parts, op.logits, balance);
  launch(add_statistics_kernel, {1, 4 * kWarp}, handle(), sums, parts, op.counts,
         static_cast<float>(op.logits.rows) / op.share);
  record("router statistics", op.logits.bytes());
}

void KernelStream::route_backward(const Routing& op, Tensor balance, Tensor dlogits, Tensor dweights,
                                  float router_loss_scale) {
  check_choices(op);
  check_balance(op, balance);
  ensure(dlogits.same_shape(op.logits) && dweights.same_shape(op.weights), "the shapes of a router's gradients agree");
  if (op.logits.rows == 0) return;
  with_type(dlogits, [&]<typename T>(T) {
    launch(route_backward_kernel<T>, grid_of_strips(dlogits.rows, balance.rows), handle(), Choices(op), balance,
           dlogits, dweights, router_loss_scale / static_cast<float>(dlogits.rows));
  });
  record("routing backward", op.logits.bytes() + dlogits.bytes() + 3 * dweights.bytes());
}

}  // namespace cinch::device::cuda
