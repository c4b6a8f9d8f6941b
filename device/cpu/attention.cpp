// Causal attention in tiles, with a running softmax: scores exist only as one [keys, queries] tile per thread, and
// the backward pass computes them again. Queries lie along the vector lanes, so the softmax needs no sum across
// lanes, and the head size, which is rarely a multiple of the vector, is padded only for dk and dv.
// With documents or a window, a tile of queries starts at the first key that its first query sees.
#include <algorithm>
#include <cmath>
#include <cstring>
#include <limits>
#include <utility>

#include "device/cpu/attention_job.h"

#include "device/cpu/kernels.h"
#include "device/cpu/threads.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "device/cpu/attention.cpp"
#include <hwy/foreach_target.h>  // NOLINT(bugprone-suspicious-include)

#include "device/cpu/tile_matmul-inl.h"

HWY_BEFORE_NAMESPACE();
namespace cinch::device::cpu::HWY_NAMESPACE {

// Hands out consecutive, vector-aligned pieces of a job's scratch.
class Scratch {
 public:
  explicit Scratch(float* start) : next_(start) {}
  float* take(int64_t count) { return std::exchange(next_, next_ + round_up(count, kWidestVector)); }

 private:
  float* next_;
};

// Strided rows would collide in the cache, so operands are packed, into the words of dot-inl.h.
// to [n, words of C] = from [n, C]
void pack_rows(float* to, const Tensor& from) {
  const int64_t bytes = from.cols * size_of(from.dtype);
  for (int64_t r = 0; r < from.rows; ++r) std::memcpy(to + r * bytes / kF32Bytes, row_bytes(from, r), bytes);
}

// to [words of n, stride] = from [n, C], padded with zeros.
template <typename T>
void pack_columns(float* to, int64_t stride, const Tensor& from) {
  constexpr int64_t kPerWord = kF32Bytes / sizeof(T);
  for (int64_t r = 0; r < from.rows; r += kPerWord, to += stride) {
    const T* first = row<T>(from, r);
    const T* second = r + 1 < from.rows ? first + from.stride : nullptr;
    for_lanes(from.cols, [=](auto d, int64_t i) HWY_ATTR {
      const auto values = load(d, first + i);
      store(kPerWord == 1 ? values : pair_of(d, values, second != nullptr ? load(d, second + i) : hn::Zero(d)), d,
            to + i);
    });
    std::fill(to + from.cols, to + stride, 0.0F);
  }
}

// to [words of C, kQueryTile] = from [n, C] transposed, with zeros for the queries beyond n.
void pack_transposed(float* to, const Tensor& from) {
  const int64_t words = from.cols * size_of(from.dtype) / kF32Bytes;
  if (from.rows < kQueryTile) std::fill_n(to, words * kQueryTile, 0.0F);
  for (int64_t q = 0; q < from.rows; ++q) {
    const std::byte* source = row_bytes(from, q);
    for (int64_t c = 0; c < words; ++c) std::memcpy(to + c * kQueryTile + q, source + c * kF32Bytes, kF32Bytes);
  }
}

// to [n, C] = from [C, kQueryTile] transposed, times each query's scale. It spoils `from`.
template <typename T>
void unpack_transposed(const Tensor& to, float* from, const float* scales) {
  T* narrowed = reinterpret_cast<T*>(from);
  for (int64_t at = 0; at < to.cols * kQueryTile; at += kLanes) {
    store(hn::Load(kWide, from + at) * hn::Load(kWide, scales + at % kQueryTile), kWide, narrowed + at);
  }
  for (int64_t q = 0; q < to.rows; ++q) {
    T* target = row<T>(to, q);
    for (int64_t c = 0; c < to.cols; ++c) std::memcpy(target + c, narrowed + c * kQueryTile + q, sizeof(T));
  }
}

// A tile's three matmuls. Its keys start on a whole word.
template <typename Dot>
struct Tile {
  Range keys;
  int64_t size;

  static int64_t words(int64_t values) { return ceil_div(values, Dot::kPerWord); }

  // out [keys, kQueryTile] = scale * rows [keys, C] * columns [C, kQueryTile]. Rows of `filler` follow, up to a whole
  // word.
  void per_key(float* out, const float* rows, const float* columns, float scale, float filler) const {
    const int64_t depth = words(size);
    tile_matmul<Dot>({out, rows + keys.begin * depth, columns, keys.size(), kQueryTile, depth, depth, 1, false, scale});
    std::fill_n(out + keys.size() * kQueryTile, keys.size() % Dot::kPerWord * kQueryTile, filler);
  }
  // out [C, kQueryTile] += columns [keys, C] transposed * weights [keys, kQueryTile]
  void sum_over_keys(float* out, const float* columns, const float* weights) const {
    tile_matmul<Dot>(
        {out, columns + words(keys.begin) * size, weights, size, kQueryTile, words(keys.size()), 1, size, true});
  }
  // out [keys, padded] += weights [keys, kQueryTile] * columns [queries, padded]
  void sum_over_queries(float* out, const float* weights, const float* columns, int64_t queries) const {
    const int64_t padded = round_up(size, kLanes);
    tile_matmul<Dot>(
        {out + keys.begin * padded, weights, columns, keys.size(), padded, words(queries), words(kQueryTile), 1, true});
  }
};

// Both count among the keys.
int64_t first_key(const AttentionJob& job, int64_t query) {
  const int64_t back =
      job.positions.data == nullptr ? query : *row<int32_t>(job.positions, query - (job.k.rows - job.q.rows));
  const int64_t first = std::max<int64_t>(0, query - back);
  return job.window > 0 ? std::max(first, query + 1 - job.window) : first;
}

// Hides each key from the queries before it, and from those whose document or window starts after it.
void mask(float* scores, Range keys, Range queries, const AttentionJob& job) {
  for (int64_t key = std::max(keys.begin, queries.begin + 1); key < keys.end; ++key) {
    std::fill_n(scores + (key - keys.begin) * kQueryTile, key - queries.begin, -INFINITY);
  }
  const int64_t end = std::min(keys.end, first_key(job, queries.end - 1));
  for (int64_t key = keys.begin, later = queries.begin; key < end; ++key) {
    while (first_key(job, later) <= key) ++later;
    std::fill_n(scores + (key - keys.begin) * kQueryTile + (later - queries.begin), queries.end - later, -INFINITY);
  }
}

// Replaces a column of a tile with value(offset), as words along the keys.
template <typename Dot, typename Value>
HWY_INLINE void rewrite_as_words(float* tile, int64_t keys, int64_t query, const Value& value) {
  for (int64_t key = 0; key < keys; key += Dot::kPerWord) {
    Vector word = value(key * kQueryTile + query);
    if constexpr (Dot::kPerWord == 2) word = pair_of(kWide, word, value((key + 1) * kQueryTile + query));
    hn::Store(word, kWide, tile + key / Dot::kPerWord * kQueryTile + query);
  }
}

// Each query's softmax so far.
struct Running {
  float *largest, *sums;  // [kQueryTile]
  float* out;             // [C, kQueryTile]
};

// Turns a tile's scores into weights, and brings the running softmax up to date.
template <typename Dot>
void fold_softmax(const Tile<Dot>& tile, float* scores, const Running& running) {
  const int64_t keys = tile.keys.size();
  for (int64_t q = 0; q < kQueryTile; q += kLanes) {
    const Vector before = hn::Load(kWide, running.largest + q);
    Vector now = before;
    for (int64_t k = 0; k < keys; ++k) now = hn::Max(now, hn::Load(kWide, scores + k * kQueryTile + q));
    const Vector shrink = fast_exp(kWide, before - now);
    Vector sum = hn::Zero(kWide);
    rewrite_as_words<Dot>(scores, keys, q, [&](int64_t at) HWY_ATTR {
      const Vector weight = fast_exp(kWide, hn::Load(kWide, scores + at) - now);
      sum += weight;
      return weight;
    });
    hn::Store(now, kWide, running.largest + q);
    hn::Store(hn::MulAdd(hn::Load(kWide, running.sums + q), shrink, sum), kWide, running.sums + q);
    for (float* value = running.out + q; value < running.out + tile.size * kQueryTile; value += kQueryTile) {
      hn::Store(hn::Load(kWide, value) * shrink, kWide, value);
    }
  }
}

template <typename Dot, typename T = typename Dot::Element>
void forward_job_by(const AttentionJob& job) {
  const int64_t length = job.q.rows;
  const int64_t size = job.q.cols;
  Scratch scratch(job.scratch);
  const int64_t keys = job.k.rows + job.later_k.rows;
  float* k = scratch.take(keys * size);
  float* v = scratch.take(keys * size);
  float* q = scratch.take(size * kQueryTile);
  float* scores = scratch.take(kKeyTile * kQueryTile);
  const Running running{scratch.take(kQueryTile), scratch.take(kQueryTile), scratch.take(size * kQueryTile)};
  pack_rows(k, job.k);
  pack_columns<T>(v, size, job.v);
  pack_rows(k + job.k.size() / Dot::kPerWord, job.later_k);
  pack_columns<T>(v + job.v.size() / Dot::kPerWord, size, job.later_v);

  for (int64_t first = job.part * kQueryTile; first < length; first += job.parts * kQueryTile) {
    const Range queries{first, std::min(first + kQueryTile, length)};
    pack_transposed(q, job.q.row_range(queries));
    std::fill_n(running.out, size * kQueryTile, 0.0F);
    // Finite, since a query may see none of its first tiles.
    std::fill_n(running.largest, kQueryTile, std::numeric_limits<float>::lowest());
    std::fill_n(running.sums, kQueryTile, 0.0F);
    const Range among_keys = queries.shifted(keys - length);
    const int64_t start = first_key(job, among_keys.begin) / Dot::kPerWord * Dot::kPerWord;
    for (int64_t key = start; key < among_keys.end; key += kKeyTile) {
      const Tile<Dot> tile{{key, std::min(key + kKeyTile, among_keys.end)}, size};
      tile.per_key(scores, k, q, job.scale, -INFINITY);
      mask(scores, tile.keys, among_keys, job);
      fold_softmax(tile, scores, running);
      tile.sum_over_keys(running.out, v, scores);
    }
    for (int64_t i = 0; i < queries.size(); ++i) {
      *row(job.log_sums, first + i) = running.largest[i] + std::log(running.sums[i]);
      running.sums[i] = 1 / running.sums[i];
    }
    unpack_transposed<T>(job.out.row_range(queries), running.out, running.sums);
  }
}

void forward_job(const AttentionJob& job) {
  with_dot(job.q, [&]<typename Dot>(Dot) HWY_ATTR { forward_job_by<Dot>(job); });
}

// For a decoding step, whose one query cannot fill a tile: with a head's values along the lanes.
void one_query_job(const AttentionJob& job) {
  const int64_t keys = job.k.rows + job.later_k.rows;
  float* scores = job.scratch;
  for (const auto& [out, k] : {std::pair(scores, job.k), std::pair(scores + job.k.rows, job.later_k)}) {
    if (k.rows == 0) continue;
    few_rows_matmul({.out = Tensor::packed(reinterpret_cast<std::byte*>(out), 1, k.rows),
                     .a = job.q,
                     .b = k,
                     .transpose_b = true,
                     .scale = job.scale});
  }
  const float largest = *std::max_element(scores, scores + keys);
  const float sum = sum_lanes(keys, [=](auto d, int64_t key) HWY_ATTR {
    return store(fast_exp(d, load(d, scores + key) - hn::Set(d, largest)), d, scores + key);
  });
  *row(job.log_sums, 0) = largest + std::log(sum);
  with_type(job.v, [&]<typename T>(T) HWY_ATTR {
    const T* v = row<T>(job.v, 0);
    const int64_t jump = keys == job.v.rows ? 0 : row<T>(job.later_v, 0) - row<T>(job.v, job.v.rows);
    for_lanes(job.v.cols, [=, wrap = job.v.rows, stride = job.v.stride, out = row<T>(job.out, 0)](auto d,
                                                                                                  int64_t c) HWY_ATTR {
      const auto add = [=](auto total, int64_t key) HWY_ATTR {
        return hn::MulAdd(load(d, v + (key * stride + (key < wrap ? 0 : jump)) + c), hn::Set(d, scores[key]), total);
      };
      auto even = hn::Zero(d);
      auto odd = even;
      for (int64_t key = 0; key + 1 < keys; key += 2) {
        even = add(even, key);
        odd = add(odd, key + 1);
      }
      store((odd + (keys % 2 == 1 ? add(even, keys - 1) : even)) * hn::Set(d, 1 / sum), d, out + c);
    });
  });
}

// A tile's scores s and the gradients dp of its weights, and what backward makes of them: the weights p, and the
// scores' gradients p * (dp - out . dout). In f32 those two take the others' place.
struct Gradients {
  float *scores, *dweights;  // [keys, kQueryTile]. The second becomes the scores' gradients, as words along the keys.
  float *weights, *dscores;  // As words along the queries.
  float *log_sums, *dots;    // [kQueryTile]
};

template <typename Dot, typename T = typename Dot::Element>
void softmax_backward(const Gradients g, int64_t keys) {
  for (int64_t q = 0; q < kQueryTile; q += kLanes) {
    const Vector log_sum = hn::Load(kWide, g.log_sums + q);
    const Vector dot = hn::Load(kWide, g.dots + q);
    rewrite_as_words<Dot>(g.dweights, keys, q, [&](int64_t at) HWY_ATTR {
      const Vector weight = fast_exp(kWide, hn::Load(kWide, g.scores + at) - log_sum);
      const Vector dscore = weight * (hn::Load(kWide, g.dweights + at) - dot);
      store(weight, kWide, reinterpret_cast<T*>(g.weights) + at);
      if constexpr (Dot::kPerWord > 1) store(dscore, kWide, reinterpret_cast<T*>(g.dscores) + at);
      return dscore;
    });
  }
}

template <typename Dot, typename T = typename Dot::Element>
void backward_job_by(const AttentionJob& job) {
  constexpr bool kPairs = Dot::kPerWord > 1;
  constexpr int64_t kTile = kKeyTile * kQueryTile;
  const int64_t length = job.q.rows;
  const int64_t keys = job.k.rows;
  const int64_t size = job.q.cols;
  const int64_t padded = round_up(size, kLanes);
  Scratch scratch(job.scratch);
  float* k = scratch.take(keys * size / Dot::kPerWord);
  float* v = scratch.take(keys * size / Dot::kPerWord);
  float* k_columns = kPairs ? scratch.take(Tile<Dot>::words(keys) * size) : k;
  float* q_transposed = scratch.take(size * kQueryTile);
  float* dout_transposed = scratch.take(size * kQueryTile);
  float* dq = scratch.take(size * kQueryTile);
  float* q_columns = scratch.take(kQueryTile * padded);
  float* dout_columns = scratch.take(kQueryTile * padded);
  float* scores = scratch.take(kTile);
  float* dweights = scratch.take(kTile);
  const Gradients g{scores,
                    dweights,
                    kPairs ? scratch.take(kTile / 2) : scores,
                    kPairs ? scratch.take(kTile / 2) : dweights,
                    scratch.take(kQueryTile),
                    scratch.take(kQueryTile)};
  float* dk = job.key_gradients;
  float* dv = dk + keys * padded;
  pack_rows(k, job.k);
  pack_rows(v, job.v);
  if (kPairs) pack_columns<T>(k_columns, size, job.k);
  std::fill_n(dk, 2 * keys * padded, 0.0F);

  for (int64_t first = job.part * kQueryTile; first < length; first += job.parts * kQueryTile) {
    const Range queries{first, std::min(first + kQueryTile, length)};
    pack_transposed(q_transposed, job.q.row_range(queries));
    pack_transposed(dout_transposed, job.dout.row_range(queries));
    pack_transposed(g.log_sums, job.log_sums.row_range(queries));
    pack_columns<T>(q_columns, padded, job.q.row_range(queries));
    pack_columns<T>(dout_columns, padded, job.dout.row_range(queries));
    std::fill_n(dq, size * kQueryTile, 0.0F);
    std::fill_n(g.dots, kQueryTile, 0.0F);
    for (int64_t i = 0; i < queries.size(); ++i) {
      g.dots[i] = sum_lanes(size, [out = row<T>(job.out, first + i), dout = row<T>(job.dout, first + i)](
                                      auto d, int64_t c) HWY_ATTR { return load(d, out + c) * load(d, dout + c); });
    }
    const Range among_keys = queries.shifted(keys - length);
    const int64_t start = first_key(job, among_keys.begin) / Dot::kPerWord * Dot::kPerWord;
    for (int64_t key = start; key < among_keys.end; key += kKeyTile) {
      const Tile<Dot> tile{{key, std::min(key + kKeyTile, among_keys.end)}, size};
      tile.per_key(scores, k, q_transposed, job.scale, -INFINITY);
      tile.per_key(dweights, v, dout_transposed, 1, 0);
      mask(scores, tile.keys, among_keys, job);
      softmax_backward<Dot>(g, tile.keys.size());
      tile.sum_over_queries(dv, g.weights, dout_columns, queries.size());
      tile.sum_over_queries(dk, g.dscores, q_columns, queries.size());
      tile.sum_over_keys(dq, k_columns, dweights);
    }
    std::fill_n(g.dots, kQueryTile, job.scale);
    unpack_transposed<T>(job.dq.row_range(queries), dq, g.dots);
  }
}

void backward_job(const AttentionJob& job) {
  with_dot(job.q, [&]<typename Dot>(Dot) HWY_ATTR { backward_job_by<Dot>(job); });
}

// Sums rows of dk / scale and dv [S, C] over the consecutive jobs that share their key/value head.
void gather_key_gradients(const Tensor& dk, const Tensor& dv, float scale, const float* first_job, int64_t jobs,
                          int64_t job_floats) {
  const int64_t padded = round_up(dk.cols, kLanes);
  with_type(dk, [&]<typename T>(T) HWY_ATTR {
    for (int64_t r = 0; r < 2 * dk.rows; ++r) {
      T* to = r < dk.rows ? row<T>(dk, r) : row<T>(dv, r - dk.rows);
      const float* from = first_job + r * padded;
      for_lanes(dk.cols, [=, factor = r < dk.rows ? scale : 1](auto d, int64_t i) HWY_ATTR {
        auto sum = load(d, from + i);
        for (int64_t job = 1; job < jobs; ++job) sum += load(d, from + job * job_floats + i);
        store(sum * hn::Set(d, factor), d, to + i);
      });
    }
  });
}

}  // namespace cinch::device::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace cinch::device::cpu {

HWY_EXPORT(forward_job);
HWY_EXPORT(one_query_job);
HWY_EXPORT(backward_job);
HWY_EXPORT(gather_key_gradients);

namespace {

// Numbers the jobs by sequence, then head, then part. A head is split into parts only if that evens out the threads.
class Jobs {
 public:
  explicit Jobs(const Attention& op) : op_(op), heads_(op.heads.queries.size()) {
    ensure(op.qkv.rows % op.heads.sequence == 0, "attention takes whole sequences");
    ensure(op.heads.size * size_of(op.qkv.dtype) % kF32Bytes == 0, "a head is whole words");
    // In whole tiles, so that the scratch does not grow with every token.
    for (int64_t sequence = 0; op.cache.data != nullptr && sequence < sequences(); ++sequence) {
      longest_cache_ = std::max(longest_cache_, round_up(cached_positions(sequence).size(), kKeyTile));
    }
    const int64_t threads = omp_get_max_threads();
    const int64_t all_heads = sequences() * heads_;
    const auto busy = [&] { return 5 * all_heads * parts_ >= 4 * round_up(all_heads * parts_, threads); };
    while (!busy() && parts_ < op.heads.sequence / (2 * kQueryTile)) ++parts_;
  }

  int64_t sequences() const { return op_.qkv.rows / op_.heads.sequence; }
  int64_t count() const { return sequences() * heads_ * parts_; }
  int64_t padded_head() const {
    return std::max(op_.heads.earlier + op_.heads.sequence, longest_cache_) * round_up(op_.heads.size, kWidestVector);
  }
  int64_t scratch_floats() const {
    return 2 * padded_head() + (5 * round_up(op_.heads.size, kWidestVector) + 3 * kKeyTile + 3) * kQueryTile;
  }

  // One sequence's rows of a head.
  Tensor view(const Tensor& tensor, int64_t sequence, int64_t head) const {
    return tensor.view({shard(tensor.rows, sequences(), sequence), Range{head, head + 1}.scaled(op_.heads.size)});
  }

  // The jobs of one sequence that use this rank's key/value head `key`.
  Range sharing(int64_t sequence, int64_t key) const {
    return op_.heads.users_of(key).shifted(sequence * heads_).scaled(parts_);
  }

  // Calls run(job, index) for every job, in parallel. Backward passes its two gradients.
  template <typename Run>
  void run_all(float* scratch, const Tensor& dqkv, const Tensor& dout, const Run& run) const {
    const bool pays = op_.cache.data == nullptr || op_.out.size() * longest_cache_ >= 2 * kElementsPerThread;
#pragma omp parallel for schedule(dynamic) if (pays)
    for (int64_t index = 0; index < count(); ++index) {
      const Heads& heads = op_.heads;
      const int64_t sequence = index / parts_ / heads_;
      const int64_t head = index / parts_ % heads_;
      const int64_t key = (heads.queries.begin + head) / heads.group - heads.keys().begin;
      AttentionJob job{
          .q = view(op_.qkv, sequence, head),
          .k = view(op_.keys_values(), sequence, key),
          .v = view(op_.keys_values(), sequence, heads.keys().size() + key),
          .out = view(op_.out, sequence, head),
          .log_sums = op_.log_sums.view({Range{sequence, sequence + 1}.scaled(heads.sequence), {head, head + 1}}),
          .window = heads.window,
          .scale = heads.scale,
          .part = index % parts_,
          .parts = parts_,
          .scratch = scratch + omp_get_thread_num() * scratch_floats()};
      if (op_.cache.data != nullptr) {
        const Range cols = Range{key, key + 1}.scaled(heads.size);
        const auto [rows, later] = cached_rows(sequence);
        job.k = op_.cache.view({rows, cols});
        job.v = op_.cache.view({rows, cols.shifted(heads.k_cols().size())});
        job.later_k = op_.cache.view({later, cols});
        job.later_v = op_.cache.view({later, cols.shifted(heads.k_cols().size())});
      } else if (op_.positions.data != nullptr) {
        job.positions = op_.positions.row_range(Range{sequence, sequence + 1}.scaled(heads.sequence));
      }
      if (dqkv.data != nullptr) {
        job.dq = view(dqkv, sequence, head);
        job.dout = view(dout, sequence, head);
      }
      run(job, index);
    }
  }

 private:
  // Those that a sequence's tokens see. Tiles start at an even one, so that a ring wraps between words.
  Range cached_positions(int64_t sequence) const {
    const Heads& heads = op_.heads;
    const int64_t position = *row<int32_t>(op_.positions, sequence * heads.sequence);
    const int64_t first = heads.window > 0 ? std::max<int64_t>(0, position + 1 - heads.window) : 0;
    return {heads.sequence > 1 ? first / 2 * 2 : first, position + heads.sequence};
  }

  // Their rows up to the ring's end, and from its start on.
  std::pair<Range, Range> cached_rows(int64_t sequence) const {
    const Range positions = cached_positions(sequence);
    const int64_t base =
        *row<int32_t>(op_.cache_rows, sequence * op_.heads.sequence) - (positions.end - op_.heads.sequence) % op_.ring;
    const Range places = Range{0, positions.size()}.shifted(positions.begin % op_.ring);
    return {Range{places.begin, std::min(places.end, op_.ring)}.shifted(base),
            Range{0, std::max<int64_t>(0, places.end - op_.ring)}.shifted(base)};
  }

  const Attention& op_;
  int64_t heads_;
  int64_t longest_cache_ = 0;
  int64_t parts_ = 1;
};

}  // namespace

void CpuStream::attend(const Attention& op) {
  const Jobs jobs(op);
  jobs.run_all(workspace_.floats(omp_get_max_threads() * jobs.scratch_floats()), {}, {},
               [decodes = op.heads.sequence == 1 && op.heads.earlier == 0](const AttentionJob& job, int64_t /*index*/) {
                 decodes ? HWY_DYNAMIC_DISPATCH(one_query_job)(job) : HWY_DYNAMIC_DISPATCH(forward_job)(job);
               });
}

void CpuStream::attend_backward(const Attention& op, Tensor dqkv, Tensor dout) {
  const Jobs jobs(op);
  const int64_t job_floats = 2 * jobs.padded_head();
  float* key_gradients = workspace_.floats(jobs.count() * job_floats + omp_get_max_threads() * jobs.scratch_floats());
  jobs.run_all(key_gradients + jobs.count() * job_floats, dqkv, dout, [&](AttentionJob& job, int64_t index) {
    job.key_gradients = key_gradients + index * job_floats;
    HWY_DYNAMIC_DISPATCH(backward_job)(job);
  });
  const int64_t keys = op.heads.keys().size();
  parallel_for(jobs.sequences() * keys, job_floats, [&](int64_t i) {
    const Range users = jobs.sharing(i / keys, i % keys);
    const Tensor dk = jobs.view(op.key_gradients(dqkv), i / keys, i % keys);
    const Tensor dv = jobs.view(op.key_gradients(dqkv), i / keys, keys + i % keys);
    HWY_DYNAMIC_DISPATCH(gather_key_gradients)
    (dk, dv, op.heads.scale, key_gradients + users.begin * job_floats, users.size(), job_floats);
  });
}

}  // namespace cinch::device::cpu
#endif
