#pragma once

#include "device/stream.h"
#include "tests/support/oracle.h"

// Matrices to and from f32 or bf16 tensors on any device.
namespace cinch::test {

void upload(device::Stream& stream, const device::Tensor& to, const Matrix& from);
Matrix download(device::Stream& stream, const device::Tensor& from);

// To the nearest value of the type, ties to even.
Matrix rounded(Matrix matrix, device::DType dtype);

}  // namespace cinch::test
