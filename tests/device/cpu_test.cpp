#include <array>
#include <cmath>
#include <numeric>

#include "tests/device/cpu_ops.h"
#include "tests/support/passes.h"

namespace cinch::test {
namespace {

INSTANTIATE_TEST_SUITE_P(Threads, CpuOps, testing::ValuesIn(kThreadCounts));

TEST_P(CpuOps, Matmuls) {
  const Matrix x = random(13, 21);
  const Matrix w = random(30, 21);
  const Matrix before = random(13, 30);
  for (const int form : {0, 1, 2, 3}) {
    const bool transpose_a = form / 2 == 1;
    const bool transpose_b = form % 2 == 1;
    device::Matmul op{output(13, 30),
                      put(transpose_a ? x.transposed() : x),
                      put(transpose_b ? w : w.transposed()),
                      transpose_a,
                      transpose_b,
                      0.5};
    ops().matmul(op);
    EXPECT_LT(error(op.out, 0.5 * linear(x, w)), kTolerance);
    op.out = put(before);
    op.accumulate = true;
    ops().matmul(op);
    EXPECT_LT(error(op.out, before + 0.5 * linear(x, w)), kTolerance);
  }
}

// The sizes leave every kind of remainder of a tile, a panel and a block.
TEST_P(CpuOps, MatmulsOfManyRows) {
  for (const auto& [rows, cols, depth] : {std::array{24, 1, 1},
                                          {25, 7, 3},
                                          {26, 9, 515},
                                          {29, 16, 18},
                                          {34, 141, 37},
                                          {63, 264, 21},
                                          {27, 2100, 5},
                                          {40, 9, 515},
                                          {37, 16, 18},
                                          {38, 2100, 5}}) {
    const Matrix x = random(rows, depth);
    const Matrix w = random(cols, depth);
    const Matrix before = random(rows, cols);
    for (const bool transpose_b : {false, true}) {
      device::Matmul op{output(rows, cols), put(x), put(transpose_b ? w : w.transposed()), false, transpose_b, 0.5};
      ops().matmul(op);
      EXPECT_LT(error(op.out, 0.5 * linear(x, w)), kTolerance) << rows;
      op.out = put(before);
      op.accumulate = true;
      ops().matmul(op);
      EXPECT_LT(error(op.out, before + 0.5 * linear(x, w)), kTolerance) << rows;
    }
  }
}

TEST_P(CpuOps, Copies) {
  for (const auto& [rows, cols] : kShapes) {
    const Matrix x = random(rows, cols);
    const Tensor y = output(rows, cols);
    ops().copy(y, put(x), 2);
    ops().add(y, put(x), -0.5);
    EXPECT_LT(error(y, 1.5 * x), kTolerance);
    ops().zero(y);
    EXPECT_EQ(get(y).norm(), 0);
  }
}

TEST_P(CpuOps, EmbeddingKeepsToItsRows) {
  for (const auto& [count, width] : kShapes) {
    std::vector<int32_t> tokens(count);
    Matrix one_hot(count, 4);
    for (int64_t t = 0; t < count; ++t) {
      tokens[t] = static_cast<int32_t>((3 + 5 * t) % 9);
      if (Range{2, 6}.contains(tokens[t])) one_hot.at(t, tokens[t] - 2) = 3;
    }
    const Matrix table = random(4, width);
    const Matrix dy = random(count, width);
    const device::Embedding forward{output(count, width), put(table), ids(tokens), 2, 3};
    ops().embed(forward);
    EXPECT_LT(error(forward.stream, linear(one_hot, table.transposed())), kTolerance);
    ops().embed_backward({put(dy), forward.table, ids(tokens), 2, 3});
    EXPECT_LT(error(forward.table, table + linear(one_hot.transposed(), dy.transposed())), kTolerance);
  }
}

TEST_P(CpuOps, RmsNorm) {
  constexpr float kEps = 0.125;
  for (const auto& shape : kShapes) {
    const Matrix x = random(shape.first, shape.second);
    const Matrix norm_weight = random(1, x.cols);
    const Matrix dy = random(x.rows, x.cols);
    const device::NormForward forward{
        output(x.rows, x.cols), output(x.rows, x.cols), output(x.rows, 1, 0), put(x), put(norm_weight), kEps};
    ops().rms_norm(forward);
    EXPECT_LT(error(forward.y, rms_norm(x, norm_weight, kEps)), kTolerance);

    const device::NormBackward in_place{put(dy),        {},           put(Matrix(1, x.cols)),
                                        forward.normed, forward.rstd, forward.norm_weight};
    ops().rms_norm_backward(
        {in_place.dx, in_place.dx, in_place.dnorm_weight, forward.normed, forward.rstd, forward.norm_weight});
    const Matrix dx = get(in_place.dx);
    const Matrix dnorm_weight = get(in_place.dnorm_weight);
    EXPECT_LT(gradient_error(dx, x, [&](const Matrix& v) { return dot(rms_norm(v, norm_weight, kEps), dy); }),
              kTolerance);
    EXPECT_LT(gradient_error(dnorm_weight, norm_weight, [&](const Matrix& v) { return dot(rms_norm(x, v, kEps), dy); }),
              kTolerance);

    const device::NormBackward adding{put(x),         put(dy),      in_place.dnorm_weight,
                                      forward.normed, forward.rstd, forward.norm_weight};
    ops().rms_norm_backward(adding);
    EXPECT_LT(error(adding.dx, x + dx), kTolerance);
    EXPECT_LT(error(adding.dnorm_weight, 2 * dnorm_weight), kTolerance);
    EXPECT_EQ(get(adding.dy).values, get(forward.y).values);
  }
}

TEST_P(CpuOps, NormWithTheResidualAddFusedIn) {
  for (const int64_t added : {13, 40}) {
    const Matrix before = random(9, 45);
    const Matrix addend = random(9, added);
    const Matrix norm_weight = random(1, 27);
    const Tensor stream = put(before);
    const device::NormForward op{output(9, 27),
                                 output(9, 27),
                                 output(9, 1, 0),
                                 stream.col_range({0, 27}),
                                 put(norm_weight),
                                 0,
                                 stream.col_range({0, added}),
                                 put(addend),
                                 0.5};
    ops().rms_norm(op);
    Matrix after = before;
    after.set_columns(0, before.columns({0, added}) + 0.5 * addend);
    EXPECT_LT(error(stream, after), kTolerance);
    EXPECT_LT(error(op.y, rms_norm(after.columns({0, 27}), norm_weight, 0)), kTolerance);
    const Tensor again = output(9, 27);
    ops().apply_norm_weight(again, op.normed, op.norm_weight);
    EXPECT_EQ(get(again).values, get(op.y).values);
  }
}

TEST_P(CpuOps, RopeAndItsInverse) {
  for (const int64_t size : {2, 10, 30, 58}) {
    constexpr int64_t kSequence = 50;
    Matrix units(kSequence, size);
    for (int64_t i = 0; i < kSequence * size; ++i) units.values[i] = i % size < size / 2 ? 1 : 0;
    const Tensor angles = put(rope(units, kSequence, size, 100));
    const Matrix x = random(2 * kSequence, 3 * size);
    const Tensor rotated = put(x);
    ops().rope({rotated, rotated, angles, 3, 3});
    EXPECT_LT(error(rotated, rope(x, kSequence, size, 100)), kTolerance);
    ops().rope({rotated, rotated, angles, 3, 3, true});
    EXPECT_LT(error(rotated, x), kTolerance);

    // Padded by 3, with the last head left as it is.
    Matrix wanted(x.rows, 3 * (size + 3));
    for (int64_t head = 0; head < 3; ++head) {
      const Matrix own = x.columns(Range{head, head + 1}.scaled(size));
      wanted.set_columns(head * (size + 3), head < 2 ? rope(own, kSequence, size, 100) : own);
    }
    const device::Rope padding{output(wanted.rows, wanted.cols), put(x), angles, 3, 2};
    ops().rope(padding);
    EXPECT_LT(error(padding.to, wanted), kTolerance);
    const Tensor back = output(x.rows, x.cols);
    ops().rope({back, padding.to, angles, 3, 2, true});
    EXPECT_LT(error(back, x), kTolerance);
  }
}

TEST_P(CpuOps, SwiGlu) {
  for (const auto& shape : kShapes) {
    const int64_t inner = shape.second;
    Matrix x = random(shape.first, 2 * inner, 3);
    x.values[0] = -200;
    const Matrix dy = random(x.rows, inner);
    const auto forward = [&](const Matrix& v) { return swiglu(v.columns({0, inner}), v.columns({inner, 2 * inner})); };
    const Tensor gate_up = put(x);
    const Tensor hidden = output(x.rows, inner);
    ops().swiglu(hidden, gate_up);
    EXPECT_LT(error(hidden, forward(x)), kTolerance);
    const Tensor dhidden = put(dy);
    ops().swiglu_backward(gate_up, dhidden);
    EXPECT_LT(gradient_error(get(gate_up), x, [&](const Matrix& v) { return dot(forward(v), dy); }), kTolerance);
    EXPECT_EQ(get(dhidden).values, get(hidden).values);
  }
}

TEST_P(CpuOps, Attention) {
  // Sequences around both tile sizes, heads that share keys, and runs of heads that start inside a group.
  const std::vector<device::Heads> cases{
      {1, 2, {0, 1}, 1, 1},      {7, 6, {0, 4}, 2, 0.5F},     {32, 30, {0, 2}, 1, 0.2F}, {33, 16, {1, 3}, 2, 0.25F},
      {97, 10, {2, 7}, 3, 0.3F}, {200, 38, {0, 1}, 1, 0.15F}, {41, 134, {3, 4}, 4, 0.1F}};
  for (const device::Heads& heads : cases) {
    SCOPED_TRACE(testing::Message() << "sequence " << heads.sequence << ", head size " << heads.size);
    const Matrix qkv = random(2 * heads.sequence, heads.v_cols().end);
    const Matrix dout = random(qkv.rows, heads.q_cols().size());
    const auto forward = [&](const Matrix& v) {
      return attention(v.columns(heads.q_cols()), v.columns(heads.k_cols()), v.columns(heads.v_cols()), heads.sequence,
                       heads.size, heads.scale,
                       [&](int64_t i) { return (heads.queries.begin + i) / heads.group - heads.keys().begin; });
    };
    const device::Attention op{heads, put(qkv), output(dout.rows, dout.cols), output(qkv.rows, heads.queries.size())};
    ops().attend(op);
    EXPECT_LT(error(op.out, forward(qkv)), kTolerance);
    const Tensor dqkv = output(qkv.rows, qkv.cols);
    ops().attend_backward(op, dqkv, put(dout));
    EXPECT_LT(gradient_error(get(dqkv), qkv, [&](const Matrix& v) { return dot(forward(v), dout); }), kTolerance);
  }
}

// A rounding of such a score is more than the exponential's whole range.
TEST_P(CpuOps, AttentionWithHugeScores) {
  const device::Heads heads{40, 8, {0, 1}, 1, 0.3F};
  const device::Attention op{heads, put(random(40, 24, 1e6)), output(40, 8), output(40, 1)};
  const Tensor dqkv = output(40, 24);
  ops().attend(op);
  ops().attend_backward(op, dqkv, put(random(40, 8)));
  EXPECT_NEAR(get(op.out).at(0, 0) / get(op.qkv).at(0, 16), 1, kTolerance);
  EXPECT_TRUE(std::isfinite(get(op.out).norm() + get(dqkv).norm()));
}

Matrix rows_of(const Matrix& x, Range rows) { return x.transposed().columns(rows).transposed(); }

// Applies `alone` to each document's rows.
Matrix per_document(const Matrix& x, const std::vector<int64_t>& lengths, const std::function<Matrix(Matrix)>& alone) {
  Matrix joined;
  for (const int64_t length : lengths) {
    const Matrix own = alone(rows_of(x, {joined.rows, joined.rows + length}));
    joined.values.insert(joined.values.end(), own.values.begin(), own.values.end());
    joined.rows += length;
    joined.cols = own.cols;
  }
  return joined;
}

Matrix attend_alone(const Matrix& qkv, const device::Heads& heads) {
  return attention(qkv.columns(heads.q_cols()), qkv.columns(heads.k_cols()), qkv.columns(heads.v_cols()), qkv.rows,
                   heads.size, heads.scale,
                   [&](int64_t i) { return (heads.queries.begin + i) / heads.group - heads.keys().begin; });
}

TEST_P(CpuOps, AttentionAndRopeWithinDocuments) {
  // Boundaries on and beside the edges of tiles, and queries that see nothing of their tile's first keys.
  const std::vector<int64_t> lengths{1, 1, 30, 33, 140, 5, 210, 31, 97, 1, 80, 1};
  const device::Heads heads{210, 10, {1, 4}, 2, 0.3F};
  std::vector<int32_t> positions = positions_of(lengths);
  const Matrix qkv = random(std::ssize(positions), heads.v_cols().end);
  const Matrix dout = random(qkv.rows, heads.q_cols().size());
  const auto forward = [&](const Matrix& v) {
    return per_document(v, lengths, [&](const Matrix& own) { return attend_alone(own, heads); });
  };
  const device::Attention op{heads,          put(qkv),           output(dout.rows, dout.cols), output(qkv.rows, 3),
                             ids(positions), std::ssize(lengths)};
  ops().attend(op);
  EXPECT_LT(error(op.out, forward(qkv)), kTolerance);
  const Tensor dqkv = output(qkv.rows, qkv.cols);
  ops().attend_backward(op, dqkv, put(dout));
  EXPECT_LT(gradient_error(get(dqkv), qkv, [&](const Matrix& v) { return dot(forward(v), dout); }), kTolerance);

  Matrix units(heads.sequence, heads.size);
  for (size_t i = 0; i < units.values.size(); ++i) units.values[i] = i % 10 < 5 ? 1 : 0;
  const auto turn = [](const Matrix& x) { return rope(x, x.rows, 10, 100); };
  ops().rope({op.qkv, op.qkv, put(turn(units)), 7, 7, false, op.positions});
  EXPECT_LT(error(op.qkv, per_document(qkv, lengths, turn)), kTolerance);
}

TEST_P(CpuOps, AttentionToACache) {
  constexpr int64_t kAll = 230;
  device::Heads heads{kAll, 22, {1, 4}, 2, 0.3F};
  const Matrix qkv = random(kAll, heads.v_cols().end);
  const Matrix wanted = attend_alone(qkv, heads);
  const device::Attention whole{heads, put(qkv), output(kAll, wanted.cols), output(kAll, 3)};
  ops().attend(whole);
  for (const Range latest : {Range{0, 1}, {229, 230}, {90, 97}, {0, 8}, {75, 230}}) {
    heads.sequence = latest.size();
    std::vector<int32_t> positions(latest.size());
    std::iota(positions.begin(), positions.end(), latest.begin);
    const device::Attention op{.heads = heads,
                               .qkv = put(rows_of(qkv, latest)),
                               .out = output(latest.size(), wanted.cols),
                               .log_sums = output(latest.size(), 3),
                               .positions = ids(positions),
                               .cache = put(rows_of(qkv, {0, latest.end}).columns({wanted.cols, qkv.cols})),
                               .cache_rows = ids(positions)};
    ops().attend(op);
    EXPECT_LT(error(op.out, rows_of(wanted, latest)), kTolerance) << latest.begin;
    EXPECT_LT(error(op.log_sums, get(whole.log_sums.row_range(latest))), kTolerance) << latest.begin;
  }
}

TEST_P(CpuOps, CrossEntropyOverUnevenShards) {
  for (const int64_t tensor_size : {1, 3}) {
    // Logits this large overflow an exponential that is not shifted.
    Matrix logits = random(70, 257, 3);
    for (double& logit : logits.values) logit = static_cast<float>(logit + 100);
    std::vector<int32_t> targets(logits.rows);
    for (int32_t t = 0; t < logits.rows; ++t) targets[t] = t % 5 == 3 ? device::kMasked : 256 - t * 37 % 257;
    const Tensor all_logits = put(logits);
    const Tensor summed = put(Matrix(logits.rows, device::kLossStatistics * tensor_size));
    const auto op_of = [&](int64_t index, const Tensor& statistics) {
      const Range rows = shard(logits.cols, tensor_size, index);
      return device::CrossEntropy{all_logits.col_range(rows), statistics, ids(targets), rows.begin, index};
    };
    for (int64_t index = 0; index < tensor_size; ++index) {
      const Tensor own = output(summed.rows, summed.cols);
      ops().cross_entropy_statistics(op_of(index, own));
      ops().add(summed, own, 1);
    }
    for (int64_t index = 0; index < tensor_size; ++index) {
      const Tensor losses = output(logits.rows, 1, 0);
      ops().cross_entropy(op_of(index, summed), losses, 0.25);
      EXPECT_LT(error(losses, cross_entropy(logits, targets)), kTolerance);
    }
    Matrix weights(logits.rows, 1);
    weights.values.assign(logits.rows, 0.25);
    EXPECT_LT(gradient_error(get(all_logits), logits,
                             [&](const Matrix& v) { return dot(cross_entropy(v, targets), weights); }),
              kTolerance);
  }
}

TEST_P(CpuOps, NonFiniteValuesSurviveToTheNorm) {
  for (const double bad : {INFINITY, -INFINITY, NAN}) {
    Matrix x = random(40, 24);
    x.at(3, 9) = bad;
    const device::Attention op{{40, 8, {0, 1}, 1, 1}, put(x), output(40, 8, 0), output(40, 1)};
    ops().attend(op);
    const Tensor hidden = output(40, 12, 0);
    ops().swiglu(hidden, op.qkv);
    for (const Tensor& result : {put(x, 0), op.out, hidden}) {
      const Tensor sum = put(Matrix(1, 1));
      ops().sum_squares(sum, result);
      EXPECT_FALSE(std::isfinite(get(sum).values[0])) << bad;
    }
  }
}

TEST_P(CpuOps, SumsOfValuesAndOfSquares) {
  for (const auto& [rows, cols] : kShapes) {
    const Matrix x = random(rows, cols);
    const Tensor sum = put(Matrix(1, 1));
    for (int twice = 0; twice < 2; ++twice) ops().sum_squares(sum, put(x, 0));
    EXPECT_NEAR(get(sum).values[0] / dot(x, x), 2, kTolerance);
    const Tensor total = put(Matrix(1, 1));
    for (int twice = 0; twice < 2; ++twice) ops().sum_values(total, put(x, 0));
    EXPECT_NEAR(get(total).values[0], 2 * std::accumulate(x.values.begin(), x.values.end(), 0.0),
                kTolerance * x.norm());
  }
}

TEST_P(CpuOps, AdamW) {
  for (const auto& [rows, cols] : kShapes) {
    Matrix w = random(rows, cols);
    Matrix m(rows, cols);
    Matrix v(rows, cols);
    device::AdamW op{{.weight = put(w, 0)}, put(m, 0), put(v, 0), 0.8, 0.95, 0.01};
    for (; op.step <= 3; ++op.step) {
      const Matrix g = random(rows, cols);
      op.update = update(op.update.weight, g);
      ops().adamw(op);
      for (size_t i = 0; i < g.values.size(); ++i) {
        m.values[i] = 0.8 * m.values[i] + 0.2 * (0.5 * g.values[i]);
        v.values[i] = 0.95 * v.values[i] + 0.05 * std::pow(0.5 * g.values[i], 2);
        const double spread = std::sqrt(v.values[i] / (1 - std::pow(0.95, op.step)));
        w.values[i] =
            (1 - 0.3 * 0.1) * w.values[i] - 0.3 * m.values[i] / (1 - std::pow(0.8, op.step)) / (spread + 0.01);
      }
    }
    EXPECT_LT(error(op.update.weight, w), kTolerance);
  }
}

TEST_P(CpuOps, Sgd) {
  const Matrix w = random(130, 163);
  const Matrix g = random(w.rows, w.cols);
  const Matrix velocity = random(w.rows, w.cols);
  const Matrix decayed = 0.5 * g + 0.1 * w;
  const auto after = [&](Tensor state, double dampening, bool nesterov) {
    const Tensor weight = put(w, 0);
    ops().sgd({update(weight, g), state, 0.9, dampening, nesterov});
    return weight;
  };
  EXPECT_LT(error(after({}, 0, false), w + -0.3 * decayed), kTolerance);
  EXPECT_LT(error(after(put(velocity, 0), 0.25, false), w + -0.3 * (0.9 * velocity + 0.75 * decayed)), kTolerance);
  const Tensor state = put(velocity, 0);
  EXPECT_LT(error(after(state, 0, true), w + -0.3 * (decayed + 0.9 * (0.9 * velocity + decayed))), kTolerance);
  EXPECT_LT(error(state, 0.9 * velocity + decayed), kTolerance);
}

}  // namespace
}  // namespace cinch::test
