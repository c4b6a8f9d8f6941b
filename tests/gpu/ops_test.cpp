#include "tests/gpu/ops.h"

#include "device/residual.h"

namespace cinch::test {
namespace {

INSTANTIATE_TEST_SUITE_P(Types, GpuOps,
                         testing::Values(Variant{DType::F32, true}, Variant{DType::F32, false},
                                         Variant{DType::BF16, true}, Variant{DType::BF16, false}));

TEST_P(GpuOps, ActivationsAndBiases) {
  using enum device::Nonlinearity;
  for (const Box& shape : kShapes) {
    compare(1, [&](Side& side) {
      const auto values = [&] { return side.activations(shape.rows.size(), shape.cols.size(), 2); };
      for (const device::Nonlinearity function : {Relu, Gelu, Tanh, Silu, Linear}) {
        side.ops().residual({device::Activate{function, values(), values()}});
        side.ops().residual({device::ActivateBackward{function, values(), values()}});
      }
      side.ops().residual({device::AddBias{values(), side.activations(1, shape.cols.size())}});
      side.ops().residual({device::BiasGradient{side.f32(1, shape.cols.size()), values()}});
    });
  }
}

TEST_P(GpuOps, Matmuls) {
  // The second has a ragged edge to split off on every side.
  for (const auto& sizes : {std::array<int64_t, 3>{24, 40, 16}, {259, 263, 261}, {1, 7, 3}, {30, 50, 75}, {40, 1, 1}}) {
    compare(2, [&](Side& side) {
      const auto [tokens, outputs, inputs] = sizes;
      const Tensor x = side.activations(tokens, inputs);
      const Tensor weight = side.activations(outputs, inputs);
      const Tensor dy = side.activations(tokens, outputs);
      side.ops().matmul({.out = side.result(tokens, outputs), .a = x, .b = weight, .transpose_b = true, .scale = 0.5});
      side.ops().matmul({.out = side.result(tokens, inputs), .a = dy, .b = weight});
      side.ops().matmul({.out = side.f32(outputs, inputs), .a = dy, .b = x, .transpose_a = true, .accumulate = true});
    });
  }
}

TEST_P(GpuOps, ElementwiseOps) {
  for (const Box& shape : kShapes) {
    compare(1, [&](Side& side) {
      const int64_t rows = shape.rows.end;
      const int64_t cols = shape.cols.end;
      const Tensor x = side.activations(rows, cols);
      side.ops().copy(side.result(rows, cols), side.f32(rows, cols), 2);
      side.ops().add(side.f32(rows, cols), x, -0.5);
      side.ops().add(side.activations(rows, cols).col_range({1, cols}), x.col_range({0, cols - 1}), 0.22F);
      side.ops().zero(side.activations(rows, cols).col_range({1, cols}));
      side.ops().apply_norm_weight(side.result(rows, cols), x, side.activations(1, cols));
      side.ops().swiglu(side.result(rows, cols), side.activations(rows, 2 * cols, 30));
      side.ops().swiglu_backward(side.activations(rows, 2 * cols, 3), side.activations(rows, cols));
    });
  }
}

TEST_P(GpuOps, Embedding) {
  for (const Box& shape : {kShapes[1], kShapes[3], Box{{0, 1100}, {0, 8}}}) {
    compare(1, [&](Side& side) {
      const Tensor tokens = side.ids(shape.rows.end, 11);
      side.ops().embed({side.result(tokens.rows, shape.cols.end), side.activations(7, shape.cols.end), tokens, 3, 12});
      side.ops().embed_backward(
          {side.activations(tokens.rows, shape.cols.end), side.f32(7, shape.cols.end), tokens, 3, 12});
    });
  }
}

TEST_P(GpuOps, Norm) {
  // The last is too wide for shared memory.
  for (const Box& shape : {kShapes[0], kShapes[1], kShapes[2], kShapes[3], Box{{0, 6}, {0, 12003}}}) {
    for (const int64_t added : {int64_t{0}, shape.cols.end - 3, shape.cols.end + 11}) {
      compare(3, [&](Side& side) {
        const int64_t rows = shape.rows.end;
        const int64_t cols = shape.cols.end;
        const Tensor stream = side.activations(rows, cols + 13);
        device::NormForward op{side.result(rows, cols), side.result(rows, cols),   side.packed(rows, 1),
                               stream.view(shape),      side.activations(1, cols), 0.01F};
        if (added == 0) op.y = op.x;
        if (added > 0) {
          op = {op.y,
                op.normed,
                op.rstd,
                op.x,
                op.norm_weight,
                op.eps,
                stream.col_range({0, added}),
                side.activations(rows, added),
                0.22F};
        }
        side.ops().rms_norm(op);
        const Tensor dy = side.activations(rows, cols);
        side.ops().rms_norm_backward({added == 0 ? dy : side.activations(rows, cols), dy, side.f32(1, cols), op.normed,
                                      op.rstd, op.norm_weight});
      });
    }
  }
}

// The stream of a deep model keeps updates that bf16 would round away.
TEST_P(GpuOps, AnF32StreamIsNeverRounded) {
  for (const Box& shape : kShapes) {
    const int64_t rows = shape.rows.end;
    const int64_t cols = shape.cols.end;
    compare(0, [&](Side& side) {
      const Tensor stream = side.f32(rows, cols);
      side.ops().embed({stream, side.activations(7, cols), side.ids(rows, 7), 0, 1.001F});
      device::NormForward op{side.result(rows, cols),
                             side.result(rows, cols),
                             side.packed(rows, 1),
                             stream,
                             side.activations(1, cols),
                             0.01F,
                             stream,
                             side.activations(rows, cols),
                             1e-3F};
      side.ignore(op.y);
      side.ignore(op.normed);
      side.ops().rms_norm(op);
      op.y = stream;
      op.norm_weight = side.f32(1, cols);
      side.ops().rms_norm(op);
    });
    compare(2, [&](Side& side) {
      const device::NormBackward op{side.f32(rows, cols), side.activations(rows, cols),
                                    side.f32(1, cols),    side.activations(rows, cols),
                                    side.packed(rows, 1), side.activations(1, cols)};
      side.ops().rms_norm_backward(op);
      side.ops().rms_norm_backward({op.dx, op.dx, op.dnorm_weight, op.normed, op.rstd, side.f32(1, cols)});
    });
  }
}

TEST_P(GpuOps, NoRowsIsNoWork) {
  compare(0, [&](Side& side) {
    const Tensor gate_up = side.activations(2, 10).row_range({1, 1});
    const Tensor hidden = side.activations(2, 5).row_range({1, 1});
    side.ops().swiglu(hidden, gate_up);
    side.ops().swiglu_backward(gate_up, hidden);
    side.ops().copy(hidden, gate_up.col_range({0, 5}), 2);
    side.ops().zero(hidden);
  });
}

TEST_P(GpuOps, CrossEntropyOverShards) {
  for (const int32_t vocab : {5, 257, 9001}) {
    compare(1, [&](Side& side) {
      const Tensor logits = side.activations(7, vocab, 4);
      std::vector<int32_t> ids = side.read(side.ids(7, vocab));
      ids[2] = ids[6] = device::kMasked;
      const Tensor targets = side.integers(7, 1, ids);
      const Tensor summed = side.packed(Matrix(7, 2 * device::kLossStatistics));
      const auto op_of = [&](int64_t index, const Tensor& statistics) {
        return device::CrossEntropy{logits.col_range(shard(vocab, 2, index)), statistics, targets,
                                    shard(vocab, 2, index).begin, index};
      };
      for (int64_t index = 0; index < 2; ++index) {
        const Tensor own = side.packed(summed.rows, summed.cols);
        side.ops().cross_entropy_statistics(op_of(index, own));
        side.ops().add(summed, own, 1);
      }
      for (int64_t index = 0; index < 2; ++index) {
        side.ops().cross_entropy(op_of(index, summed), side.packed(7, 1), 0.25);
      }
    });
  }
}

TEST_P(GpuOps, OptimizerSteps) {
  for (const int64_t count : {5, 3001, 1100003}) {
    // The largest loops within the norm's kernel, which the variants share.
    if (count > 3001 && !(GetParam().aligned && GetParam().dtype == DType::F32)) continue;
    compare(1, [&](Side& side) {
      // Blocks start anywhere in the flat buffers.
      const Range part{GetParam().aligned ? 0 : 1, count};
      const auto run_of = [&](const Tensor& tensor) { return tensor.col_range(part); };
      device::Update update{
          run_of(side.packed(1, count)), run_of(side.packed(1, count)), {}, side.packed(Matrix(1, 1)), 1, 0.1, 0.1};
      side.ops().sum_squares(update.squared_norm, update.gradient);
      Matrix losses = Matrix::random(1, count, 3, 1);
      for (auto& loss : losses.values) loss *= loss;
      side.ops().sum_values(side.packed(Matrix(1, 1)), run_of(side.packed(losses)));
      if (count > 3001) return;
      const Tensor copy = run_of(side.packed(Matrix(1, count), GetParam().dtype));
      if (side.is_bf16()) update.copy = copy;
      device::AdamW adamw{
          update, run_of(side.packed(Matrix(1, count))), run_of(side.packed(Matrix(1, count))), 0.9, 0.95, 1e-3};
      for (; adamw.step <= 2; ++adamw.step) side.ops().adamw(adamw);
      side.ops().sgd({update, run_of(side.packed(1, count)), 0.9, 0.25, false});
      side.ops().sgd({update, run_of(side.packed(1, count)), 0.9, 0, true});
      side.ops().sgd({update});
      if (!side.is_bf16()) side.ops().copy(copy, update.weight, 1);

      adamw.update.squared_norm = side.packed(NAN * Matrix(1, 1));
      side.ops().adamw(adamw);
      side.ops().sgd({adamw.update});
    });
  }
}

}  // namespace
}  // namespace cinch::test
