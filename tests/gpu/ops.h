#pragma once

#include <gtest/gtest.h>

#include <array>
#include <cmath>
#include <functional>

#include "device/cpu/backend.h"
#include "tests/gpu/test_device.h"
#include "tests/support/transfer.h"
#include "train/setup/device.h"

// Each case runs on the CPU back end in f32 and on the device under test, which may be the CPU in bf16, from the same
// values. Then every tensor is compared: outputs, inputs, and the padding between rows.
namespace cinch::test {

using device::DType;
using device::Tensor;

struct Variant {
  DType dtype;
  bool aligned;  // Rows on 16 bytes, or an odd number of values apart.
};

// The tensors of one case on one back end.
class Side {
 public:
  Side(device::Backend& backend, Variant variant, bool is_tested)
      : backend_(backend), variant_(variant), is_tested_(is_tested) {}

  device::Stream& ops() { return backend_.stream(); }
  Tensor activations(int64_t rows, int64_t cols, double scale = 1) {
    return put(random(rows, cols, scale), variant_.dtype);
  }
  Tensor result(int64_t rows, int64_t cols) { return put(NAN * Matrix(rows, cols), variant_.dtype); }
  Tensor f32(int64_t rows, int64_t cols) { return put(random(rows, cols, 1), DType::F32); }
  Tensor packed(const Matrix& values, DType dtype = DType::F32) { return put(values, dtype, true); }
  Tensor packed(int64_t rows, int64_t cols) { return packed(random(rows, cols, 1)); }
  Tensor packed_activations(int64_t rows, int64_t cols) { return packed(random(rows, cols, 1), variant_.dtype); }
  bool on_gpu() const { return is_tested_ && gpu_device() != "cpu"; }
  bool is_bf16() const { return is_tested_ && variant_.dtype == DType::BF16; }

  Tensor ids(int64_t count, int32_t vocab) {
    std::vector<int32_t> values(count);
    for (int64_t i = 0; i < count; ++i) values[i] = static_cast<int32_t>((i * i * 37 + vocab - 1) % vocab);
    return integers(count, 1, values);
  }

  Tensor integers(int64_t rows, int64_t cols, const std::vector<int32_t>& values) {
    const Tensor tensor = Tensor::packed(memory_.emplace_back(backend_.allocate(4 * rows * cols, "integers")).get(),
                                         rows, cols, DType::I32);
    ops().upload(tensor, values.data());
    return tensor;
  }
  std::vector<int32_t> read(const Tensor& integers) {
    std::vector<int32_t> values(integers.size());
    ops().download(values.data(), integers);
    return values;
  }

  device::Routing routing(const Matrix& logits, int64_t choices) {
    const std::vector<int32_t> unset(logits.rows * choices, -1);
    return {put(logits, DType::F32), integers(logits.rows, choices, unset), packed(logits.rows, choices),
            integers(logits.rows, choices, unset), f32(1, logits.cols)};
  }

  // Leaves out a tensor whose content is the back end's own business.
  void ignore(const Tensor& tensor) {
    std::erase_if(whole_, [&](const Tensor& other) { return other.data == tensor.data; });
  }

  std::vector<Matrix> contents() {
    std::vector<Matrix> all;
    all.reserve(whole_.size());
    for (const Tensor& tensor : whole_) all.push_back(download(ops(), tensor));
    return all;
  }

 private:
  Matrix random(int64_t rows, int64_t cols, double scale) { return Matrix::random(rows, cols, memory_.size(), scale); }

  Tensor put(const Matrix& values, DType dtype, bool is_packed = false) {
    const int64_t stride = is_packed          ? values.cols
                           : variant_.aligned ? round_up(values.cols + 1, 8)
                                              : (values.cols + 1) | 1;
    Tensor whole = Tensor::packed(nullptr, values.rows, stride, is_tested_ ? dtype : DType::F32);
    whole.data = memory_.emplace_back(backend_.allocate(whole.bytes(), "a test tensor")).get();
    Matrix padded = NAN * Matrix(values.rows, stride);
    padded.set_columns(0, rounded(values, dtype));
    upload(ops(), whole, padded);
    return whole_.emplace_back(whole).col_range({0, values.cols});
  }

  device::Backend& backend_;
  Variant variant_;
  bool is_tested_;
  std::vector<device::Memory> memory_;
  std::vector<Tensor> whole_;
};

class GpuOps : public testing::TestWithParam<Variant> {
 protected:
  // A rounding to bf16 is off by up to 2^-9, and `roundings` of them lie on the case's longest path. In f32, the sums
  // of two back ends differ in order, and the GPU's fast exponential by about 1e-6. That bound also holds for a case
  // without roundings.
  void compare(int roundings, const std::function<void(Side&)>& run) {
    Side cpu(*cpu_, GetParam(), false);
    Side gpu(*gpu_.backend, GetParam(), true);
    run(cpu);
    run(gpu);
    std::vector<Matrix> wanted = cpu.contents();
    std::vector<Matrix> got = gpu.contents();
    ASSERT_EQ(got.size(), wanted.size());
    for (size_t i = 0; i < got.size(); ++i) {
      for (size_t at = 0; at < got[i].values.size(); ++at) {
        if (std::isnan(wanted[i].values[at]) && std::isnan(got[i].values[at])) {
          wanted[i].values[at] = got[i].values[at] = 0;
        }
      }
      EXPECT_LT(relative_error(got[i], wanted[i]),
                GetParam().dtype == DType::F32 || roundings == 0 ? 4e-6 : roundings * 0x1p-8)
          << "tensor " << i;
    }
  }

  Side gpu_side() const { return {*gpu_.backend, GetParam(), true}; }

 private:
  std::unique_ptr<distributed::World> world_ = distributed::solo_world();
  std::unique_ptr<device::Backend> cpu_ = device::cpu::make_backend();
  train::Device gpu_ = train::open_device(train::device_named(gpu_device()), true, *world_);
};

// Under one pack, with a tail, over one warp, and over one block.
inline constexpr std::array<Box, 4> kShapes{Box{{0, 3}, {0, 6}}, Box{{0, 37}, {0, 45}}, Box{{0, 9}, {0, 480}},
                                            Box{{0, 5}, {0, 3043}}};

}  // namespace cinch::test
