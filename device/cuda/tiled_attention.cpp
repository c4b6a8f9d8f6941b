// Attention from batched matmuls and our own softmax, a tile of queries at a time. It takes any type, head size and
// grouping, and keeps its log-sums as cuDNN does, so that either may follow the other.
#include <algorithm>

#include "device/cuda/attention.h"
#include "device/cuda/kernels.h"

namespace cinch::device::cuda {
namespace {

// Bounds a tile: backward keeps up to 16 bytes per score.
constexpr int64_t kScoresPerTile = 1 << 24;

// A matrix per head, `step` values apart.
struct PerHead {
  Tensor first;
  int64_t step = 0;
  bool is_key = false;  // Counted in key/value heads.
};

struct Tiles {
  Tensor scores, weights, dweights, dscores;  // [H queries, S]
  Tensor dk, dv;                              // [S, H C] f32, per query head.
};

int64_t count_keys(const Heads& heads) { return heads.earlier + heads.sequence; }

int64_t queries_per_tile(const Heads& heads) {
  const int64_t fitting = kScoresPerTile / (heads.queries.size() * count_keys(heads)) / 8 * 8;
  return std::min(heads.sequence, std::clamp<int64_t>(fitting, 8, 256));
}

Tiles carve(Scratch& scratch, const Attention& op, bool backward) {
  const Heads& heads = op.heads;
  const int64_t rows = heads.queries.size() * queries_per_tile(heads);
  return scratch.carve([&](Carver& carver) {
    Tiles tiles{carver.take(rows, count_keys(heads), DType::F32), carver.take(rows, count_keys(heads), op.qkv.dtype)};
    if (!backward) return tiles;
    tiles.dweights = carver.take(rows, count_keys(heads), DType::F32);
    tiles.dscores = carver.take(rows, count_keys(heads), op.qkv.dtype);
    tiles.dk = carver.take(count_keys(heads), op.out.cols, DType::F32);
    tiles.dv = carver.take(count_keys(heads), op.out.cols, DType::F32);
    return tiles;
  });
}

// One tile of one sequence: some queries, and the keys from the first one's window on up to the last of them.
class Tile {
 public:
  Tile(Blas& blas, const Attention& op, int64_t sequence, int64_t first_query)
      : blas_(blas),
        op_(op),
        heads_(op.heads),
        sequence_(sequence),
        queries_{first_query, std::min(first_query + queries_per_tile(heads_), heads_.sequence)},
        keys_{heads_.window > 0 ? std::max<int64_t>(0, heads_.earlier + first_query + 1 - heads_.window) / 8 * 8 : 0,
              heads_.earlier + queries_.end} {}

  Tensor own_sequence(const Tensor& tensor) const {
    return tensor.row_range(shard(tensor.rows, op_.qkv.rows / heads_.sequence, sequence_));
  }
  PerHead queries(const Tensor& tensor) const {
    return {own_sequence(tensor).view({queries_, {0, heads_.size}}), heads_.size};
  }
  PerHead keys(Range cols) const {
    return {own_sequence(op_.keys_values())
                .view({keys_, Range{0, heads_.size}.shifted(cols.begin - heads_.k_cols().begin)}),
            heads_.size, true};
  }
  PerHead key_sums(const Tensor& sums) const { return {sums.view({keys_, {0, heads_.size}}), heads_.size}; }
  Tensor whole(const Tensor& tile) const {
    return tile.view({{0, heads_.queries.size() * queries_.size()}, {0, keys_.size()}});
  }
  PerHead scores(const Tensor& tile) const {
    return {whole(tile).row_range({0, queries_.size()}), queries_.size() * tile.stride};
  }

  SoftmaxTile softmax_of(const Tiles& tiles) const {
    return {whole(tiles.scores),
            whole(tiles.weights),
            Tensor::packed(own_sequence(op_.log_sums).data, heads_.queries.size(), heads_.sequence),
            queries_,
            op_.positions.data != nullptr ? own_sequence(op_.positions) : Tensor{},
            heads_.window};
  }

  // For every query head. Heads that share a key/value head form one batch in which that operand stays put.
  void multiply(const PerHead& out, const PerHead& a, const PerHead& b, const Matmul& form) const {
    const bool shared = b.is_key && heads_.group > 1;
    const auto at = [](const PerHead& matrix, int64_t head) {
      Tensor tensor = matrix.first;
      tensor.data += head * matrix.step * size_of(tensor.dtype);
      return tensor;
    };
    for (int64_t key = 0; key < (shared ? heads_.keys().size() : 1); ++key) {
      const Range users = shared ? heads_.users_of(key) : Range{0, heads_.queries.size()};
      blas_.multiply(form.on(at(out, users.begin), at(a, users.begin), at(b, key)),
                     {users.size(), out.step, a.step, shared ? 0 : b.step});
    }
  }

  void compute_scores(const Tiles& tiles) const {
    multiply(scores(tiles.scores), queries(op_.qkv), keys(heads_.k_cols()),
             {.transpose_b = true, .scale = heads_.scale});
  }

 private:
  Blas& blas_;
  const Attention& op_;
  const Heads& heads_;
  int64_t sequence_;
  Range queries_, keys_;
};

// to [S, G C] = sums [S, H C], added up over the query heads of each key/value head.
void fold_heads(cudaStream_t stream, const Heads& heads, const Tensor& to, const Tensor& sums) {
  if (heads.group == 1) return scaled_copy(stream, to, sums, 1, false);
  const auto head = [&](const Tensor& tensor, int64_t index) {
    return tensor.col_range(Range{index, index + 1}.scaled(heads.size));
  };
  for (int64_t key = 0; key < heads.keys().size(); ++key) {
    const Range users = heads.users_of(key);
    for (int64_t user = users.begin + 1; user < users.end; ++user) {
      scaled_copy(stream, head(sums, users.begin), head(sums, user), 1, true);
    }
    scaled_copy(stream, head(to, key), head(sums, users.begin), 1, false);
  }
}

}  // namespace

void AttentionPaths::tiled_forward(const Attention& op) {
  const Heads& heads = op.heads;
  const Tiles tiles = carve(scratch_, op, false);
  for (int64_t sequence = 0; sequence < op.qkv.rows / heads.sequence; ++sequence) {
    for (int64_t first = 0; first < heads.sequence; first += queries_per_tile(heads)) {
      const Tile tile(blas_, op, sequence, first);
      tile.compute_scores(tiles);
      softmax(stream_, tile.softmax_of(tiles));
      tile.multiply(tile.queries(op.out), tile.scores(tiles.weights), tile.keys(heads.v_cols()), {});
    }
  }
}

void AttentionPaths::tiled_backward(const Attention& op, const Tensor& dqkv, const Tensor& dout) {
  const Heads& heads = op.heads;
  const Tiles tiles = carve(scratch_, op, true);
  for (int64_t sequence = 0; sequence < op.qkv.rows / heads.sequence; ++sequence) {
    // The last tile goes first, and overwrites the sums that the others add to. Only a window keeps it from covering
    // all.
    for (const Tensor& sums : {tiles.dk, tiles.dv}) {
      if (heads.window == 0) break;
      check(cudaMemsetAsync(sums.data, 0, sums.rows * sums.stride * kF32Bytes, stream_), "clearing memory");
    }
    const int64_t last = (heads.sequence - 1) / queries_per_tile(heads) * queries_per_tile(heads);
    for (int64_t first = last; first >= 0; first -= queries_per_tile(heads)) {
      const Tile tile(blas_, op, sequence, first);
      tile.compute_scores(tiles);
      tile.multiply(tile.scores(tiles.dweights), tile.queries(dout), tile.keys(heads.v_cols()), {.transpose_b = true});
      softmax_backward(
          stream_, tile.softmax_of(tiles),
          {tile.whole(tiles.dweights), tile.whole(tiles.dscores), tile.own_sequence(op.out), tile.own_sequence(dout)});
      tile.multiply(tile.queries(dqkv), tile.scores(tiles.dscores), tile.keys(heads.k_cols()), {.scale = heads.scale});
      tile.multiply(tile.key_sums(tiles.dk), tile.scores(tiles.dscores), tile.queries(op.qkv),
                    {.transpose_a = true, .scale = heads.scale, .accumulate = first != last});
      tile.multiply(tile.key_sums(tiles.dv), tile.scores(tiles.weights), tile.queries(dout),
                    {.transpose_a = true, .accumulate = first != last});
    }
    const Tensor own = op.key_gradients(dqkv).row_range(Range{sequence, sequence + 1}.scaled(count_keys(heads)));
    fold_heads(stream_, heads, own.col_range(shard(own.cols, 2, 0)), tiles.dk);
    fold_heads(stream_, heads, own.col_range(shard(own.cols, 2, 1)), tiles.dv);
  }
}

}  // namespace cinch::device::cuda
