#include "tests/support/transfer.h"

#include <algorithm>
#include <bit>
#include <cmath>

namespace cinch::test {
namespace {

uint16_t to_bf16(double value) {
  if (std::isnan(value)) return 0x7fc0;
  const auto bits = std::bit_cast<uint32_t>(static_cast<float>(value));
  return (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

double from_bf16(uint16_t bits) { return std::bit_cast<float>(uint32_t{bits} << 16); }

}  // namespace

void upload(device::Stream& stream, const device::Tensor& to, const Matrix& from) {
  if (to.dtype == device::DType::F32) {
    return stream.upload(to, std::vector<float>(from.values.begin(), from.values.end()).data());
  }
  std::vector<uint16_t> halves(from.values.size());
  std::transform(from.values.begin(), from.values.end(), halves.begin(), to_bf16);
  stream.upload(to, halves.data());
}

Matrix download(device::Stream& stream, const device::Tensor& from) {
  Matrix matrix(from.rows, from.cols);
  if (from.dtype == device::DType::F32) {
    std::vector<float> values(from.size());
    stream.download(values.data(), from);
    std::copy(values.begin(), values.end(), matrix.values.begin());
  } else {
    std::vector<uint16_t> halves(from.size());
    stream.download(halves.data(), from);
    std::transform(halves.begin(), halves.end(), matrix.values.begin(), from_bf16);
  }
  return matrix;
}

Matrix rounded(Matrix matrix, device::DType dtype) {
  for (double& value : matrix.values) {
    value = dtype == device::DType::BF16 ? from_bf16(to_bf16(value)) : static_cast<float>(value);
  }
  return matrix;
}

}  // namespace cinch::test
