#pragma once

#include <gtest/gtest.h>

#include <array>
#include <cmath>
#include <list>

#include "device/cpu/backend.h"
#include "tests/support/transfer.h"

// The fixture of the CPU ops' tests.
namespace cinch::test {

using device::Tensor;

// A few dozen roundings of f32, whose unit is 6e-8: no sum here is longer than a few hundred terms.
inline constexpr double kTolerance = 2e-6;

inline constexpr std::array kThreadCounts{1, 3};

// Below one vector, with every kind of tail, and large enough for threads.
inline constexpr std::array<std::pair<int64_t, int64_t>, 4> kShapes{{{1, 2}, {5, 7}, {33, 45}, {130, 163}}};

class CpuOps : public testing::TestWithParam<int> {
 protected:
  void SetUp() override { device::cpu::use_threads(GetParam()); }

  void TearDown() override {
    for (const auto& [tensor, values] : owned_) {
      for (size_t i = 0; i < values.size(); ++i) {
        const bool is_padding = static_cast<int64_t>(i) % tensor.stride >= tensor.cols;
        ASSERT_TRUE(!is_padding || std::isnan(values[i])) << "an op wrote between the rows";
      }
    }
  }

  // In an allocation of its own, for the sanitizer, with NaN between the rows.
  Tensor put(const Matrix& matrix, int64_t padding = 3) {
    const int64_t stride = matrix.cols + padding;
    auto& [tensor, values] = owned_.emplace_back(Tensor{}, std::vector<float>(matrix.rows * stride - padding, NAN));
    tensor = {reinterpret_cast<std::byte*>(values.data()), matrix.rows, matrix.cols, stride};
    upload(ops(), tensor, matrix);
    return tensor;
  }
  Tensor output(int64_t rows, int64_t cols, int64_t padding = 3) { return put(NAN * Matrix(rows, cols), padding); }
  static Tensor ids(std::vector<int32_t>& values) {
    return Tensor::packed(reinterpret_cast<std::byte*>(values.data()), std::ssize(values), 1, device::DType::I32);
  }

  Matrix get(const Tensor& tensor) { return download(ops(), tensor); }
  // With a norm of 4 and a limit of 2, so that gradients are halved.
  device::Update update(const Tensor& weight, const Matrix& gradient) {
    Matrix squared_norm(1, 1);
    squared_norm.values[0] = 16;
    return {.weight = weight,
            .gradient = put(gradient, 0),
            .squared_norm = put(squared_norm),
            .clip = 2,
            .lr = 0.3,
            .decay = 0.1};
  }
  double error(const Tensor& got, const Matrix& wanted) { return relative_error(get(got), wanted); }
  Matrix random(int64_t rows, int64_t cols, double scale = 1) { return Matrix::random(rows, cols, ++seed_, scale); }
  device::Stream& ops() { return backend_->stream(); }

 private:
  std::unique_ptr<device::Backend> backend_ = device::cpu::make_backend();
  std::list<std::pair<Tensor, std::vector<float>>> owned_;
  uint64_t seed_ = 0;
};

}  // namespace cinch::test
