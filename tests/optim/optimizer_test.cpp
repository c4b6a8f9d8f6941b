// The optimizers on tensors of their own. This file is built twice: for the CPU, and with CINCH_ON_GPU.
#include "optim/optimizer.h"

#include <gtest/gtest.h>

#include <cmath>

#include "device/cpu/backend.h"
#include "device/muon.h"
#include "tests/gpu/test_device.h"
#include "tests/support/muon.h"
#include "tests/support/transfer.h"
#include "train/setup/device.h"

namespace cinch::test {
namespace {

using device::DType;
using device::Tensor;

#ifdef CINCH_ON_GPU
constexpr bool kOnGpu = true;
#else
constexpr bool kOnGpu = false;
#endif

Matrix matrix_of(int64_t rows, std::vector<double> values) {
  Matrix matrix(rows, std::ssize(values) / rows);
  matrix.values = std::move(values);
  return matrix;
}

Matrix ones(int64_t rows, int64_t cols) { return matrix_of(rows, std::vector<double>(rows * cols, 1)); }

void expect_near(const Matrix& got, const Matrix& wanted, double tolerance) {
  for (size_t i = 0; i < wanted.values.size(); ++i) EXPECT_NEAR(got.values[i], wanted.values[i], tolerance) << i;
}

class Optimizers : public testing::Test {
 protected:
  device::Stream& stream() const { return device_.backend->stream(); }

  Tensor put(const Matrix& values, DType dtype = DType::F32) {
    Tensor tensor = Tensor::packed(nullptr, values.rows, values.cols, dtype);
    tensor.data = memory_.emplace_back(device_.backend->allocate(tensor.bytes(), "a test tensor")).get();
    upload(stream(), tensor, rounded(values, dtype));
    return tensor;
  }

  // The scratch has room for three of the largest, and starts as NaN.
  void orthogonalize(std::span<const Tensor> matrices, DType dtype) {
    int64_t bytes = 0;
    for (const Tensor& x : matrices)
      bytes = std::max(bytes, device::muon::scratch_bytes(x.rows, x.cols, kOnGpu, dtype));
    stream().orthogonalize({matrices, put(NAN * Matrix(3, bytes / device::kF32Bytes)), dtype});
  }

  std::vector<Matrix> iterated(const std::vector<Matrix>& inputs, DType dtype = DType::F32) {
    std::vector<Tensor> tensors(inputs.size());
    for (size_t i = 0; i < inputs.size(); ++i) tensors[i] = put(inputs[i]);
    orthogonalize(tensors, dtype);
    std::vector<Matrix> results(inputs.size());
    for (size_t i = 0; i < inputs.size(); ++i) results[i] = download(stream(), tensors[i]);
    return results;
  }

  // The weights after a step on each gradient, from ones, at a rate of 0.1. Unless `keys` say otherwise, the decay is
  // 0.1 too and nothing is clipped.
  Matrix trained(const std::vector<std::string>& keys, const std::vector<Matrix>& gradients, Parameter parameter = {},
                 DType dtype = DType::F32) {
    SettingsNode tree = parse_settings("optimizer: {lr: 0.1, weight_decay: 0.1, clip: 0}", "test.yaml");
    apply_overrides(tree, keys);
    Keys known = optim::OptimizerSettings::keys();
    known.emplace_back("optimizer.lr");
    Settings settings(tree, known);
    const Matrix start = ones(gradients[0].rows, gradients[0].cols);
    parameter.shape = {"w", {start.rows, start.cols}};
    const auto optimizer = optim::OptimizerSettings::read(settings, {.sgd = true, .muon = true});
    const optim::Rule rule = optim::rule_for(optimizer, parameter);
    const std::array states{put(0 * start), put(0 * start)};
    const optim::Trainable part{put(start), put(start), dtype == DType::F32 ? Tensor{} : put(start, dtype),
                                put(Matrix(1, 1)), states};
    for (int64_t step = 0; step < std::ssize(gradients); ++step) {
      upload(stream(), part.gradient, gradients[step]);
      stream().zero(part.squared_norm);
      stream().sum_squares(part.squared_norm, part.gradient);
      optim::take_step(stream(), optimizer, rule, part, 0.1, step + 1);
      if (rule.kind != optim::OptimizerSettings::Kind::Muon) continue;
      orthogonalize({&part.gradient, 1}, dtype);
      optim::finish_muon_step(stream(), rule, part, 0.1);
    }
    Matrix weights = download(stream(), part.master);
    EXPECT_EQ(download(stream(), dtype == DType::F32 ? part.master : part.copy).values, rounded(weights, dtype).values);
    return weights;
  }

  // On the first of the gradients 0.5, -0.25 and 0.125.
  double scalar(const std::vector<std::string>& keys, int steps = 3, const Parameter& parameter = {}) {
    std::vector<Matrix> gradients(steps);
    for (int step = 0; step < steps; ++step) gradients[step] = matrix_of(1, {0.5 * std::pow(-0.5, step)});
    return trained(keys, gradients, parameter).at(0, 0);
  }

 private:
  std::unique_ptr<distributed::World> world_ = distributed::solo_world();
  train::Device device_ = train::open_device(train::device_named(kOnGpu ? gpu_device() : "cpu"), true, *world_);
  std::vector<device::Memory> memory_;
};

// A step rounds a weight below 1 up to three times, by 2^-25 each. Its change of about 0.1 takes ten roundings of a
// tenth of that size. Three steps make twelve such errors.
constexpr double kThreeSteps = 12 * 0x1p-25;

TEST_F(Optimizers, T18AdamW) {
  const std::vector<std::string> keys{"optimizer.betas=[0.9, 0.95]", "optimizer.eps=1e-8"};
  EXPECT_NEAR(scalar(keys, 1), 0.890000002, kThreeSteps);
  EXPECT_NEAR(scalar(keys, 2), 0.854263058, kThreeSteps);
  EXPECT_NEAR(scalar(keys, 3), 0.811052265, kThreeSteps);
}

TEST_F(Optimizers, T19Sgd) {
  const auto sgd = [&](const char* key) { return scalar({"optimizer.kind=sgd", "optimizer.momentum=0.9", key}); };
  EXPECT_NEAR(sgd("optimizer.nesterov=false"), 0.845524, kThreeSteps);
  EXPECT_NEAR(sgd("optimizer.nesterov=true"), 0.797156146, kThreeSteps);
  EXPECT_NEAR(sgd("optimizer.dampening=0.5"), 0.841501, kThreeSteps);
}

// The tolerance is the check's own for f32, and just under kIterationError.
TEST_F(Optimizers, T20TheIterationOnADiagonal) {
  expect_near(iterated({matrix_of(2, {3, 0, 0, 4})})[0], matrix_of(2, {0.72287617, 0, 0, 1.11920393}), 1e-4);
}

// In f32, two steps of 0.1 * sqrt(1.5) times an iteration that is within T22's 1e-5, and the weights' own roundings.
TEST_F(Optimizers, T21Muon) {
  const std::vector<std::string> keys{"optimizer.kind=muon", "optimizer.muon_scale=original"};
  const std::vector gradients{matrix_of(3, {1, 2, 3, 4, 5, 6}), matrix_of(3, {1, 0, 0, -1, 2, 1})};
  const Matrix wanted = matrix_of(3, {0.9728038, 0.9502527, 0.9065424, 0.9733444, 0.8722557, 0.8671606});
  expect_near(trained(keys, gradients, {.hidden_matrices = 1}), wanted, 2 * 0.123 * 1e-5 + kThreeSteps);
  if (kOnGpu) expect_near(trained(keys, gradients, {.hidden_matrices = 1}, DType::BF16), wanted, 0.01);
}

// The tolerances are the check's own for f32 and bf16. No Gram matrix is ever summed over ranks, as the check's first
// column has it: shards are gathered, which MuonLayouts.T22* tests. The CPU does iterate on the Gram matrix.
TEST_F(Optimizers, T22DistanceFromTheExactIteration) {
  std::vector<Matrix> inputs(20);
  for (size_t i = 0; i < inputs.size(); ++i) inputs[i] = Matrix::random(256, 64, i);
  const std::vector<Matrix> in_f32 = iterated(inputs);
  const std::vector<Matrix> in_bf16 = kOnGpu ? iterated(inputs, DType::BF16) : std::vector<Matrix>{};
  for (size_t i = 0; i < inputs.size(); ++i) {
    const Matrix wanted = orthogonalized(inputs[i]);
    EXPECT_LT(relative_error(in_f32[i], wanted), 1e-5);
    EXPECT_LT(kOnGpu ? relative_error(in_bf16[i], wanted) : 0, 0.03);
    if (kOnGpu && i > 0) continue;  // The emulated device is slow.
    Matrix apart(64, 256);
    for (int64_t first = 0; first < 256; first += 64)
      apart.set_columns(first, iterated({inputs[i].transposed().columns({first, first + 64})})[0]);
    EXPECT_GT(relative_error(apart.transposed(), wanted), 1);
  }
}

// Gradients are far from Gaussian: a few directions hold most of them.
TEST_F(Optimizers, TheIterationTakesAnyShapeAndSpectrum) {
  std::vector<Matrix> inputs;
  for (const auto& [rows, cols] : {std::pair(131, 150), {70, 67}, {33, 33}, {9, 70}, {5, 1}, {1, 3}}) {
    for (const double power : {0, 1, 2}) {
      const int64_t side = std::min(rows, cols);
      Matrix left = Matrix::random(rows, side, inputs.size());
      for (int64_t i = 0; i < rows * side; ++i) left.values[i] *= std::pow(1 + i % side, -power);
      inputs.push_back(rounded(linear(left, Matrix::random(cols, side, 99)), DType::F32));
    }
  }
  inputs.push_back(Matrix::random(6, 9, 1, 1e-9));  // Under the least norm.
  inputs.emplace_back(4, 7);
  for (const int threads : kOnGpu ? std::vector{1} : std::vector{4, 2, 1}) {
    device::cpu::use_threads(threads);
    const std::vector<Matrix> results = iterated(inputs);
    for (size_t i = 0; i + 1 < inputs.size(); ++i)
      EXPECT_LT(relative_error(results[i], orthogonalized(inputs[i])), kIterationError) << i << " on " << threads;
    EXPECT_EQ(results.back().values, inputs.back().values);
  }
}

// Three steps in a row on the Gram matrix would miss T22's tolerance on such matrices.
TEST_F(Optimizers, OneDominantDirectionCostsNoAccuracy) {
  for (uint64_t seed = 0; seed < 8; ++seed) {
    const Matrix spike = linear(Matrix::random(16, 1, seed), Matrix::random(64, 1, seed + 100));
    const Matrix input = rounded(1 / spike.norm() * spike + Matrix::random(16, 64, seed + 200, 0.007), DType::F32);
    EXPECT_LT(relative_error(iterated({input})[0], orthogonalized(input)), 1e-5);
  }
}

TEST_F(Optimizers, FactorsScaleRateAndEpsButNotTheShrinkage) {
  const Parameter parameter{.lr_factor = 0.5, .factors = {.adam = 4, .sgd = 3, .muon = 7, .eps = 2}};
  // AdamW's first step is g / (|g| + eps).
  EXPECT_NEAR(scalar({"optimizer.eps=0.75"}, 1, parameter), 0.995 - 0.05 * 4 * 0.25, kThreeSteps);
  EXPECT_NEAR(scalar({"optimizer.kind=sgd"}, 1, parameter), 0.995 - 0.05 * 3 * 0.5, kThreeSteps);
  EXPECT_NEAR(scalar({"optimizer.kind=muon", "optimizer.eps=0.75"}, 1, parameter), 0.995 - 0.05, kThreeSteps);
  EXPECT_NEAR(scalar({"optimizer.kind=muon", "optimizer.eps=0.75", "optimizer.adamw_lr=0.2"}, 1, parameter), 0.99 - 0.1,
              kThreeSteps);
  EXPECT_EQ(scalar({}, 3, {.factors = {.adam = 0}}), 1);
}

// The second gradient alone is clipped, which changes its weight in the momentum.
TEST_F(Optimizers, MuonClipsFirstAndScalesByItsConvention) {
  const std::vector gradients{Matrix::random(16, 4, 1, 0.01), Matrix::random(16, 4, 2)};
  const Matrix second = 0.5 * gradients[0] + 0.25 / gradients[1].norm() * gradients[1];
  const Matrix change = 0.995 * orthogonalized(gradients[0]) + orthogonalized(second);
  for (const auto& [name, scale] : {std::pair("original", 2.0), {"match_rms_adamw", 0.8}, {"sliding", 1.5}}) {
    const Matrix got =
        trained({"optimizer.kind=muon", "optimizer.momentum=0.5", "optimizer.nesterov=false", "optimizer.clip=0.25",
                 std::string("optimizer.muon_scale=") + name},
                gradients, {.lr_factor = 0.5, .factors = {.adam = 9, .muon = 1.5}, .hidden_matrices = 1});
    expect_near(got, 0.995 * 0.995 * ones(16, 4) + -0.05 * scale * change, 2 * 0.1 * 1e-5 + kThreeSteps);  // As T21.
  }
}

TEST_F(Optimizers, MuonLeavesOutAStepWhoseNormIsNotFinite) {
  const Matrix first = Matrix::random(5, 3, 1);
  const Matrix last = Matrix::random(5, 3, 2);
  const Matrix wanted = trained({"optimizer.kind=muon"}, {first, last}, {.hidden_matrices = 1});
  for (const double fault : {INFINITY, NAN}) {
    EXPECT_EQ(trained({"optimizer.kind=muon"}, {first, fault * first, last}, {.hidden_matrices = 1}).values,
              wanted.values);
  }
}

}  // namespace
}  // namespace cinch::test
