#include <numeric>

#include "tests/gpu/ops.h"

namespace cinch::test {
namespace {

TEST_P(GpuOps, RouterMatmuls) {
  for (const int64_t experts : {1, 5, 22, 259}) {
    compare(0, [&](Side& side) {
      const Tensor x = side.activations(37, 96);
      const Tensor weight = side.packed_activations(experts, 96);
      for (const Tensor& logits : {side.f32(37, experts), side.packed(NAN * Matrix(37, experts))}) {
        side.ops().matmul({.out = logits, .a = x, .b = weight, .transpose_b = true});
      }
      for (const Tensor& dlogits : {side.activations(37, experts), side.packed_activations(37, experts)}) {
        side.ops().matmul(
            {.out = side.packed(experts, 96), .a = dlogits, .b = x, .transpose_a = true, .accumulate = true});
      }
    });
    compare(2, [&](Side& side) {
      const Tensor weight = side.packed_activations(experts, 96);
      for (const Tensor& dlogits : {side.activations(37, experts), side.packed_activations(37, experts)}) {
        side.ops().matmul({.out = side.result(37, 96), .a = dlogits, .b = weight});
        side.ops().matmul({.out = side.activations(37, 96), .a = dlogits, .b = weight, .accumulate = true});
      }
    });
  }
}

// Tokens, experts and choices. The last two have strips of more than a warp and more than a block of tokens.
constexpr std::array<std::array<int64_t, 3>, 9> kRoutings{{{1, 1, 1},
                                                           {7, 5, 1},
                                                           {33, 5, 5},
                                                           {301, 22, 3},
                                                           {40, 1024, 8},
                                                           {4, 300, 300},
                                                           {5, device::kMaxExperts, 2},
                                                           {4200, 8, 2},
                                                           {33001, 3, 2}}};

TEST_P(GpuOps, Routing) {
  for (const auto& sizes : kRoutings) {
    const int64_t choices = sizes[2];
    // The variants differ in nothing that the long strips would add to.
    if (sizes[0] > 1000 && (GetParam().aligned || GetParam().dtype != DType::F32)) continue;
    std::vector<Matrix> cases = awkward_logits(sizes[0], sizes[1]);
    cases.push_back(Matrix::random(sizes[0], sizes[1], 2, 2));
    for (const Matrix& logits : cases) {
      SCOPED_TRACE(testing::Message() << sizes[1] << " experts, case " << &logits - cases.data());
      const Routes wanted = route(logits, choices);
      const auto routed = [&](Side& side) {
        const device::Routing op = side.routing(logits, choices);
        side.ignore(op.logits);  // Infinities have no relative error.
        side.ops().route(op);
        return op;
      };
      compare(0, [&](Side& side) {
        const device::Routing op = routed(side);
        EXPECT_EQ(side.read(op.experts), wanted.experts);
        EXPECT_EQ(side.read(op.slots), wanted.slots);
        EXPECT_EQ(download(side.ops(), op.counts).values, wanted.counts.values);
        const Tensor sums = side.packed(Matrix(1, device::kRouterSums + logits.cols));
        for (const Tensor& balance :
             {op.counts, side.packed(route(cases.back(), 1).counts), side.packed(0 * wanted.counts)}) {
          side.ops().router_statistics(sums, op, balance);
        }
        // On their own, as the counts would drown them.
        for (int64_t i = 0; i < device::kRouterSums; ++i)
          side.ops().copy(side.packed(1, 1), sums.col_range({i, i + 1}), 1);
      });
      // The router loss alone, and in about equal parts with the weights.
      for (const double dweight : {0, 1}) {
        compare(1, [&](Side& side) {
          const device::Routing op = routed(side);
          side.ops().route_backward(
              {op.logits, op.experts, op.weights}, op.counts, side.result(logits.rows, logits.cols),
              side.packed(Matrix::random(logits.rows, choices, 3, dweight)), 0.5F * static_cast<float>(logits.rows));
        });
      }
    }
  }
}

// Runs of one token, of under a strip, of several strips, and more runs than there otherwise are strips.
TEST_P(GpuOps, RoutingByRunsOfTokens) {
  for (const auto& sizes : {std::pair<int64_t, int64_t>{3, 1}, {5, 7}, {3, 301}, {130, 3}}) {
    compare(1, [&](Side& side) {
      const auto [runs, length] = sizes;
      device::Routing op = side.routing(Matrix::random(runs * length, 5, 2, 2), 2);
      op.balance = side.f32(runs, 5);
      side.ops().route(op);
      const Tensor sums = side.packed(Matrix(1, device::kRouterSums + 5));
      side.ops().router_statistics(sums, op, op.balance);
      side.ops().copy(side.packed(1, 1), sums.col_range({0, 1}), 1);
      side.ops().route_backward(op, op.balance, side.result(runs * length, 5), side.packed(Matrix(runs * length, 2)),
                                1);
    });
  }
}

TEST_P(GpuOps, DispatchAndCombine) {
  for (const Box& shape : kShapes) {
    for (const int64_t choices : {1, 3}) {
      compare(1, [&](Side& side) {
        const int64_t tokens = shape.rows.end;
        const int64_t width = shape.cols.end;
        const Tensor slots = side.integers(tokens, choices, route(Matrix::random(tokens, 5, 1), choices).slots);
        const Tensor weights = side.packed(tokens, choices);
        const Tensor rows = side.activations(slots.size(), width);
        side.ops().dispatch(side.result(slots.size(), width), side.activations(tokens, width), slots);
        side.ops().combine(side.result(tokens, width), rows, slots, weights);
        side.ops().combine(side.result(tokens, width), rows, slots, {});
        side.ops().combine_backward(rows, side.packed(tokens, choices), side.activations(tokens, width), slots,
                                    weights);
      });
    }
  }
}

TEST_P(GpuOps, GroupedMatmuls) {
  for (const std::vector<int64_t>& rows : {std::vector<int64_t>{17, 0, 1, 33, 2, 0, 19, 16}, {0, 0, 97}, {0, 0}}) {
    for (const auto& sizes : {std::pair<int64_t, int64_t>{24, 40}, {7, 13}}) {
      compare(1, [&](Side& side) {
        const auto [outputs, inputs] = sizes;
        const int64_t stacked = std::ssize(rows) * outputs;
        const Tensor x = side.activations(100, inputs);
        const Tensor dy = side.activations(100, outputs);
        const Tensor stack = side.packed_activations(stacked, inputs);
        side.ops().grouped_matmul(
            {{.out = side.result(100, outputs), .a = x, .b = stack, .transpose_b = true, .scale = 0.5}, rows});
        side.ops().grouped_matmul({{.out = side.result(100, inputs), .a = dy, .b = stack}, rows});
        side.ops().grouped_matmul(
            {{.out = side.packed(stacked, inputs), .a = dy, .b = x, .transpose_a = true, .accumulate = true}, rows});
      });
    }
  }
}

// The CPU gets the rows of each group, and a stream that takes them gets only `counts` and an estimate of none.
void multiply_in_three_forms(Side& side, const std::vector<int64_t>& rows, const Matrix& counts, const Box& matrix) {
  const int64_t tokens = std::accumulate(rows.begin(), rows.end(), int64_t{0});
  const int64_t stacked = std::ssize(rows) * matrix.rows.end;
  const int64_t inputs = matrix.cols.end;
  const Tensor x = side.activations(tokens, inputs);
  const Tensor dy = side.activations(tokens, matrix.rows.end);
  const Tensor stack = side.packed_activations(stacked, inputs);
  const Tensor on_device = side.packed(counts);
  side.ignore(on_device);
  const std::vector<int64_t> none(rows.size());
  for (const device::Matmul& op : std::array<device::Matmul, 3>{
           {{.out = side.result(tokens, dy.cols), .a = x, .b = stack, .transpose_b = true, .scale = 0.5},
            {.out = side.result(tokens, inputs), .a = dy, .b = stack},
            {.out = side.packed(stacked, inputs), .a = dy, .b = x, .transpose_a = true, .accumulate = true}}}) {
    side.ops().grouped_matmul(side.on_gpu() ? device::GroupedMatmul{op, none, on_device.col_range({1, counts.cols})}
                                            : device::GroupedMatmul{op, rows});
  }
}

// Empty groups first, between and last; groups over a tile and over a cluster's tiles; and more groups than a warp has
// lanes.
TEST_P(GpuOps, GroupedMatmulsWithCountsOnTheDevice) {
  if (!GetParam().aligned || !gpu_side().ops().takes_device_counts(GetParam().dtype))
    GTEST_SKIP() << "the host has the counts";
  std::vector<int64_t> many(70);
  for (int64_t group = 0; group < std::ssize(many); ++group) many[group] = group * group % 5;
  for (const std::vector<int64_t>& rows : {std::vector<int64_t>{0, 17, 0, 1, 129, 0}, {300, 0, 65}, {1}, many}) {
    // Two ranks' counts, after a column for another rank's expert.
    Matrix counts = Matrix::random(2, std::ssize(rows) + 1, 1);
    for (int64_t group = 0; group < std::ssize(rows); ++group) {
      const int64_t first_ranks = rows[group] / 3;
      counts.at(0, group + 1) = static_cast<double>(first_ranks);
      counts.at(1, group + 1) = static_cast<double>(rows[group] - first_ranks);
    }
    for (const Box& matrix : {Box{{0, 8}, {0, 24}}, Box{{0, rows.size() > 3 ? 72 : 264}, {0, 136}}}) {
      compare(1, [&](Side& side) { multiply_in_three_forms(side, rows, counts, matrix); });
    }
  }
}

TEST_P(GpuOps, GroupedMatmulsStayWithinTheirTensorsWhateverTheCounts) {
  if (!GetParam().aligned || !gpu_side().ops().takes_device_counts(GetParam().dtype))
    GTEST_SKIP() << "the host has the counts";
  Matrix counts(1, 7);
  counts.values = {0, NAN, -5, 3.5, INFINITY, 1e30, 2};
  compare(1, [&](Side& side) { multiply_in_three_forms(side, {0, 0, 3, 17, 0, 0}, counts, {{0, 8}, {0, 16}}); });
}

TEST_P(GpuOps, GroupedMatmulsKeepTheirPlaceAmongOtherOps) {
  // The emulated device varies the order of its streams from one wait to the next.
  for (int round = 0; round < 8; ++round) {
    compare(2, [](Side& side) {
      const std::array<int64_t, 6> rows{3, 5, 0, 2, 4, 2};
      const Tensor given = side.activations(16, 8);
      const Tensor stack = side.packed_activations(6 * 8, 8);
      const Tensor x = side.result(16, 8);
      const Tensor y = side.result(16, 8);
      const Tensor after = side.result(16, 8);
      side.ops().copy(x, given, 2);
      side.ops().grouped_matmul({{.out = y, .a = x, .b = stack}, rows});
      side.ops().copy(after, y, 2);
    });
  }
}

TEST_P(GpuOps, GroupsOfAboutOneSizeShareAnAlgorithm) {
  if (gpu_device() != "emulated") GTEST_SKIP() << "only the emulated device counts its calls";
  Side side = gpu_side();
  const Tensor x = side.activations(512, 3);
  const Tensor y = side.activations(512, 5);
  const device::Matmul forward{.out = y, .a = x, .b = side.activations(10, 3), .transpose_b = true};
  const device::Matmul gradient{.out = side.f32(10, 3), .a = y, .b = x, .transpose_a = true, .accumulate = true};
  const int64_t before = emulated_counts().heuristics;
  for (int64_t first = 2; first <= 510; ++first) {
    const std::array rows{first, 512 - first};
    side.ops().grouped_matmul({forward, rows});
    side.ops().grouped_matmul({gradient, rows});
  }
  side.ops().finish();
  // Ten buckets reach 512 rows. The two matrices of a stack may differ in alignment.
  EXPECT_LE(emulated_counts().heuristics - before, 2 * 10 * 2);
}

}  // namespace
}  // namespace cinch::test
