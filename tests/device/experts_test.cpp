#include <cmath>
#include <numeric>
#include <utility>

#include "tests/device/cpu_ops.h"

namespace cinch::test {
namespace {

class CpuExperts : public CpuOps {
 protected:
  Tensor integers(int64_t rows, int64_t cols, std::vector<int32_t> values) {
    auto* data = reinterpret_cast<std::byte*>(integers_.emplace_back(std::move(values)).data());
    return Tensor::packed(data, rows, cols, device::DType::I32);
  }
  std::vector<int32_t> read(const Tensor& integers) {
    std::vector<int32_t> values(integers.size());
    ops().download(values.data(), integers);
    return values;
  }

  device::Routing routed(const Matrix& logits, int64_t choices) {
    const std::vector<int32_t> unset(logits.rows * choices, -1);
    const device::Routing op{put(logits), integers(logits.rows, choices, unset), output(logits.rows, choices, 0),
                             integers(logits.rows, choices, unset), output(1, logits.cols)};
    ops().route(op);
    return op;
  }

 private:
  std::list<std::vector<int32_t>> integers_;
};

INSTANTIATE_TEST_SUITE_P(Threads, CpuExperts, testing::ValuesIn(kThreadCounts));

struct Sizes {
  int64_t tokens, experts, choices;
};
constexpr std::array<Sizes, 6> kSizes{{{1, 2, 1}, {7, 5, 1}, {33, 5, 5}, {301, 22, 3}, {40, 1024, 8}, {4, 300, 300}}};

// All finite but for some minus infinities, so that the losses are too.
std::vector<Matrix> sound_logits(const Sizes& sizes) {
  std::vector<Matrix> cases = awkward_logits(sizes.tokens, sizes.experts);
  cases.back() = Matrix::random(sizes.tokens, sizes.experts, 2, 2);
  return cases;
}

TEST_P(CpuExperts, ACaseWorkedByHand) {
  Matrix logits(3, 4);
  logits.values = {0, 1, 1, 1, /**/ 2, 0, 2 + std::log(3), 0, /**/ -0.0, 0, 0, -1};
  const device::Routing op = routed(logits, 2);
  EXPECT_EQ(read(op.experts), (std::vector{1, 2, 2, 0, 0, 1}));
  EXPECT_EQ(read(op.slots), (std::vector{2, 4, 5, 0, 1, 3}));
  EXPECT_EQ(get(op.counts).values, (std::vector<double>{2, 2, 2, 0}));
  EXPECT_NEAR(get(op.weights).at(1, 0), 0.75, kTolerance);
}

TEST_P(CpuExperts, Routing) {
  for (const Sizes& sizes : kSizes) {
    for (const Matrix& logits : sound_logits(sizes)) {
      const device::Routing op = routed(logits, sizes.choices);
      const Routes wanted = route(logits, sizes.choices);
      EXPECT_EQ(read(op.experts), wanted.experts);
      EXPECT_EQ(read(op.slots), wanted.slots);
      EXPECT_EQ(get(op.counts).values, wanted.counts.values);
      EXPECT_LT(error(op.weights, wanted.weights), kTolerance);
    }
  }
}

TEST_P(CpuExperts, NonFiniteLogitsAreRoutedAndShowInTheWeights) {
  for (const Sizes& sizes : kSizes) {
    const Matrix logits = awkward_logits(sizes.tokens, sizes.experts).back();
    const device::Routing op = routed(logits, sizes.choices);
    const Routes wanted = route(logits, sizes.choices);
    EXPECT_EQ(read(op.experts), wanted.experts);
    EXPECT_EQ(read(op.slots), wanted.slots);
    const Matrix weights = get(op.weights);
    for (int64_t t = 0; t < logits.rows; ++t) {
      EXPECT_NE(std::isnan(weights.at(t, 0)), std::isfinite(logits.at(t, wanted.experts[t * sizes.choices])));
    }
  }
}

TEST_P(CpuExperts, Statistics) {
  for (const Sizes& sizes : kSizes) {
    for (const Matrix& logits : sound_logits(sizes)) {
      const device::Routing op = routed(logits, sizes.choices);
      const Matrix counts = get(op.counts);
      const Matrix of_all_ranks = counts + route(random(50, sizes.experts), 1).counts;
      const Tensor sums = put(Matrix(1, device::kRouterSums + sizes.experts));
      ops().router_statistics(sums, op, op.counts);
      ops().router_statistics(sums, op, put(of_all_ranks));
      const Matrix got = get(sums);
      EXPECT_NEAR(got.at(0, 0) / (router_loss(logits, counts) + router_loss(logits, of_all_ranks)), 1, kTolerance);
      // An entropy near zero is the logarithm of a sum near one, and has that sum's absolute error.
      EXPECT_NEAR(got.at(0, 1) / 2, mean_entropy(logits), kTolerance * std::max(1.0, mean_entropy(logits)));
      EXPECT_EQ(got.columns({device::kRouterSums, got.cols}).values, (2 * counts).values);
    }
  }
}

TEST_P(CpuExperts, RoutingBackward) {
  for (const Sizes& sizes : kSizes) {
    for (const Matrix& logits : sound_logits(sizes)) {
      const device::Routing op = routed(logits, sizes.choices);
      const std::vector<int32_t> experts = read(op.experts);
      const Matrix balance = get(op.counts) + route(random(50, sizes.experts), 1).counts;
      const float scale = 0.5F * static_cast<float>(sizes.tokens);
      // The router loss alone, and in about equal parts with the weights.
      for (const double size : {0, 1}) {
        const Matrix dweights = random(sizes.tokens, sizes.choices, size);
        const Tensor dlogits = output(sizes.tokens, sizes.experts);
        ops().route_backward({op.logits, op.experts, op.weights}, put(balance), dlogits, put(dweights, 0), scale);
        const auto loss = [&](const Matrix& v) {
          return dot(chosen_softmax(v, experts), dweights) + scale * router_loss(v, balance);
        };
        EXPECT_LT(gradient_error(get(dlogits), logits, loss), kTolerance) << sizes.experts << " experts";
      }
    }
  }
}

TEST_P(CpuExperts, EachRunOfTokensHasItsOwnLoss) {
  constexpr int64_t kRuns = 3;
  constexpr int64_t kLength = 37;
  const auto run_of = [](const Matrix& all, int64_t run) {
    return all.transposed().columns({run * kLength, (run + 1) * kLength}).transposed();
  };
  const Matrix logits = random(kRuns * kLength, 5);
  device::Routing op = routed(logits, 2);
  op.balance = output(kRuns, logits.cols);
  ops().route(op);
  const auto loss = [&](const Matrix& v) {
    double sum = 0;
    for (int64_t run = 0; run < kRuns; ++run) sum += router_loss(run_of(v, run), route(run_of(logits, run), 2).counts);
    return sum / kRuns;
  };
  const Tensor sums = put(Matrix(1, device::kRouterSums + logits.cols));
  ops().router_statistics(sums, op, op.balance);
  EXPECT_NEAR(get(sums).at(0, 0) / loss(logits), 1, kTolerance);
  const Tensor dlogits = output(logits.rows, logits.cols);
  ops().route_backward(op, op.balance, dlogits, put(Matrix(logits.rows, 2), 0), 1);
  EXPECT_LT(gradient_error(get(dlogits), logits, loss), kTolerance);
}

TEST_P(CpuExperts, DispatchAndCombine) {
  for (const auto& shape : kShapes) {
    for (const int64_t choices : {1, 3}) {
      const Matrix x = random(shape.first, shape.second);
      const std::vector<int32_t> order = route(random(x.rows, 5), choices).slots;
      const Tensor slots = integers(x.rows, choices, order);
      const Tensor sent = output(slots.size(), x.cols);
      ops().dispatch(sent, put(x), slots);
      EXPECT_EQ(get(sent).values, dispatch(x, order).values);

      const Matrix y = random(sent.rows, x.cols);
      const Matrix weights = random(x.rows, choices);
      const Tensor rows = put(y);
      const Tensor out = output(x.rows, x.cols);
      ops().combine(out, rows, slots, {});
      EXPECT_LT(gradient_error(get(out), x, [&](const Matrix& v) { return dot(dispatch(v, order), y); }), kTolerance);
      ops().combine(out, rows, slots, put(weights, 0));
      EXPECT_LT(error(out, combine(y, order, weights)), kTolerance);

      const Matrix dout = random(x.rows, x.cols);
      const Tensor dweights = output(x.rows, choices, 0);
      ops().combine_backward(rows, dweights, put(dout), slots, put(weights, 0));
      EXPECT_LT(gradient_error(get(rows), y, [&](const Matrix& v) { return dot(combine(v, order, weights), dout); }),
                kTolerance);
      EXPECT_LT(
          gradient_error(get(dweights), weights, [&](const Matrix& v) { return dot(combine(y, order, v), dout); }),
          kTolerance);
    }
  }
}

TEST_P(CpuExperts, GroupedMatmuls) {
  // Groups that threads share out, one that dominates, and one that has every token.
  for (const std::vector<int64_t>& rows :
       {std::vector<int64_t>{17, 0, 1, 33, 2, 0, 19, 30}, {5, 200, 0, 6, 4}, {0, 97, 0}}) {
    constexpr int64_t kOutputs = 37;
    constexpr int64_t kSpare = 3;
    const int64_t tokens = std::accumulate(rows.begin(), rows.end(), int64_t{0});
    const Matrix x = random(tokens + kSpare, 45);
    const Matrix dy = random(x.rows, kOutputs);
    const Matrix stack = random(std::ssize(rows) * kOutputs, x.cols);
    const auto grouped = [&](device::Matmul op, const Matrix& before) {
      std::array<Matrix, 2> results;
      for (Matrix& result : results) {
        op.out = put(before);
        ops().grouped_matmul({op, rows});
        result = get(op.out);
      }
      EXPECT_EQ(results[0].values, results[1].values);
      return results[0];
    };
    // The groups' rows must be overwritten and the spare ones kept, which are then cleared as the oracle's are.
    const auto token_matmul = [&](const device::Matmul& op, int64_t cols) {
      Matrix before = NAN * Matrix(x.rows, cols);
      std::fill(before.values.end() - kSpare * cols, before.values.end(), 7);
      Matrix result = grouped(op, before);
      for (int64_t i = tokens * cols; i < x.rows * cols; ++i) EXPECT_EQ(std::exchange(result.values[i], 0), 7);
      return result;
    };
    const Matrix y = token_matmul({.a = put(x), .b = put(stack), .transpose_b = true, .scale = 0.5}, kOutputs);
    EXPECT_LT(relative_error(y, 0.5 * grouped_linear(x, stack, rows)), kTolerance);
    const Matrix dx = token_matmul({.a = put(dy), .b = put(stack)}, x.cols);
    EXPECT_LT(gradient_error(dx, x, [&](const Matrix& v) { return dot(grouped_linear(v, stack, rows), dy); }),
              kTolerance);
    const Matrix dstack =
        grouped({.a = put(dy), .b = put(x), .transpose_a = true, .accumulate = true}, stack) + -1 * stack;
    EXPECT_LT(gradient_error(dstack, stack, [&](const Matrix& v) { return dot(grouped_linear(x, v, rows), dy); }),
              kTolerance);
  }
}

TEST_P(CpuExperts, RouterMatmuls) {
  for (const int64_t experts : {1, 5, 22}) {
    const Matrix x = random(37, 96);
    const Matrix weight = random(experts, x.cols);
    const Matrix dlogits = random(x.rows, experts);
    const std::array<device::Matmul, 3> matmuls{
        {{.out = output(x.rows, experts), .a = put(x), .b = put(weight, 0), .transpose_b = true},
         {.out = put(x), .a = put(dlogits), .b = put(weight, 0), .accumulate = true},
         {.out = put(weight, 0), .a = put(dlogits), .b = put(x), .transpose_a = true, .accumulate = true}}};
    for (const device::Matmul& op : matmuls) ops().matmul(op);
    EXPECT_LT(error(matmuls[0].out, linear(x, weight)), kTolerance);
    EXPECT_LT(error(matmuls[1].out, x + linear(dlogits, weight.transposed())), kTolerance);
    EXPECT_LT(error(matmuls[2].out, weight + linear(dlogits.transposed(), x.transposed())), kTolerance);
  }
}

TEST_P(CpuExperts, NoRowsIsNoWork) {
  const Matrix values = random(2, 15);
  const Tensor whole = put(values);
  const Tensor gate_up = whole.view({{1, 1}, {0, 10}});
  const Tensor hidden = whole.view({{1, 1}, {10, 15}});
  ops().swiglu(hidden, gate_up);
  ops().swiglu_backward(gate_up, hidden);
  ops().copy(hidden, gate_up.col_range({0, 5}), 2);
  ops().zero(hidden);
  const std::array<int64_t, 2> rows{};
  ops().grouped_matmul({{.out = whole,
                         .a = hidden.col_range({0, 1}),
                         .b = whole.row_range({0, 0}),
                         .transpose_a = true,
                         .accumulate = true},
                        rows});
  EXPECT_EQ(get(whole).values, values.values);
}

}  // namespace
}  // namespace cinch::test
