// Muon's iteration in about 60% of its FLOPs. Every matmul but those that make a new X is of polynomials in one
// symmetric matrix, and so is symmetric itself.
#include "device/muon.h"

#include <omp.h>

#include <algorithm>
#include <cmath>

#include "device/cpu/kernels.h"
#include "device/cpu/threads.h"

namespace cinch::device::cpu {
namespace {

// The lower triangle of the square that `side` spans, in matmuls that are as large as they can be.
void multiply_lower(const Matmul& op, Range side) {
  constexpr int64_t kLine = 16;
  const auto multiply = [&](Range rows, Range cols) {
    Matmul part = op;
    part.out = op.out.view({rows, cols});
    part.a = op.transpose_a ? op.a.col_range(rows) : op.a.row_range(rows);
    part.b = op.transpose_b ? op.b.row_range(cols) : op.b.col_range(cols);
    matmul(part);
  };
  if (side.size() <= muon::kDiagonalBlock) return multiply(side, side);
  const int64_t middle = side.begin + round_up(side.size() / 2, kLine);
  multiply_lower(op, {side.begin, middle});
  multiply({middle, side.end}, {side.begin, middle});
  multiply_lower(op, {middle, side.end});
}

// Copies the lower triangle over the upper, in bands of one cache line.
void mirror(Tensor square) {
  constexpr int64_t kBand = 16;
  const int64_t bands = ceil_div(square.rows, kBand);
  parallel_for(bands, kBand * square.cols / 2, [&](int64_t band) {
    // Long and short bands alternate, so that the parts are even.
    const int64_t first = kBand * (band % 2 == 0 ? band / 2 : bands - 1 - band / 2);
    const int64_t end = std::min(first + kBand, square.rows);
    for (int64_t r = 0; r < end; ++r) {
      float* to = row(square, r);
      for (int64_t c = std::max(first, r + 1); c < end; ++c) to[c] = row(square, c)[r];
    }
  });
}

void multiply_symmetric(const Matmul& op) {
  multiply_lower(op, {0, op.out.rows});
  mirror(op.out);
}

// p = a + b gram + c gram gram
void polynomial(Tensor p, Tensor gram) {
  scaled_copy(p, gram, muon::kB, false);
  multiply_symmetric({.out = p, .a = gram, .b = gram, .scale = muon::kC, .accumulate = true});
  for (int64_t i = 0; i < p.rows; ++i) row(p, i)[i] += muon::kA;
}

// With `twice`, a second iteration works on the Gram matrix alone: where X would become P X, A becomes P A P.
void iterate(Tensor to, Tensor from, bool twice, std::byte* scratch) {
  const bool tall = from.rows > from.cols;
  const int64_t side = std::min(from.rows, from.cols);
  const auto square = [&](int index) {
    return Tensor::packed(scratch + index * aligned_values(side * side) * kF32Bytes, side, side);
  };
  const Tensor gram = square(0);
  Tensor p = square(1);
  multiply_symmetric({.out = gram, .a = from, .b = from, .transpose_a = tall, .transpose_b = !tall});
  polynomial(p, gram);
  if (twice) {
    const Tensor spare = square(2);
    multiply_symmetric({spare, p, gram});
    multiply_symmetric({gram, spare, p});
    polynomial(spare, gram);
    multiply_symmetric({gram, spare, p});
    p = gram;
  }
  matmul(tall ? Matmul{to, from, p} : Matmul{to, p, from});
}

float norm_of(Tensor x) {
  const float* values = row(x, 0);
  double sum = 0;
#pragma omp simd reduction(+ : sum)
  for (int64_t i = 0; i < x.size(); ++i) sum += double{values[i]} * values[i];
  return static_cast<float>(std::sqrt(sum));
}

// Each step on the Gram matrix multiplies its rounding errors by up to a^2. After two they are about those of the plain
// iteration, but after three they reach 5e-5 where one direction dominates.
void orthogonalize_one(Tensor x, std::byte* scratch) {
  static_assert(muon::kIterations == 2 + 2 + 1);
  ensure(x.is_packed(), "the iteration takes packed matrices");
  const Tensor other = Tensor::packed(scratch, x.rows, x.cols);
  std::byte* squares = scratch + aligned_values(x.size()) * kF32Bytes;
  scaled_copy(other, x, 1 / std::max(norm_of(x), muon::kLeastNorm), false);
  iterate(x, other, true, squares);
  iterate(other, x, true, squares);
  iterate(x, other, false, squares);
}

// A matrix's bits do not depend on which thread takes it, or when.
void orthogonalize_side_by_side(std::span<const Tensor> matrices, std::byte* scratch, int64_t bytes_per_thread) {
  parallel_items(std::ssize(matrices),
                 [&](int64_t i) { orthogonalize_one(matrices[i], scratch + omp_get_thread_num() * bytes_per_thread); });
}

}  // namespace

// Threads take whole matrices. Only one that would keep the others waiting, by being well over a thread's part of the
// work that is left, or that a thread's part of the scratch cannot hold, gets all threads.
void CpuStream::orthogonalize(const Orthogonalization& op) {
  constexpr double kMostImbalance = 1.2;
  const int threads = omp_get_max_threads();
  const int64_t bytes_per_thread = op.scratch.bytes() / threads / kAlignment * kAlignment;
  const auto flops = [](const Tensor& x) { return muon::flops(x.rows, x.cols, false); };
  const auto bytes = [](const Tensor& x) { return muon::scratch_bytes(x.rows, x.cols, false, DType::F32); };
  double work_left = 0;
  size_t shared = 0;  // The first so many.
  for (size_t count = op.matrices.size(); count > 0; --count) {
    const Tensor& x = op.matrices[count - 1];
    ensure(op.dtype == DType::F32 && bytes(x) <= op.scratch.bytes(), "the CPU iterates in f32, within its scratch");
    work_left += flops(x);
    if (bytes(x) > bytes_per_thread) shared = std::max(shared, count);
  }
  for (size_t index = 0; index < op.matrices.size(); ++index) {
    const Tensor& x = op.matrices[index];
    if (index >= shared && flops(x) * threads <= kMostImbalance * work_left)
      return orthogonalize_side_by_side(op.matrices.subspan(index), op.scratch.data, bytes_per_thread);
    orthogonalize_one(x, op.scratch.data);
    work_left -= flops(x);
  }
}

}  // namespace cinch::device::cpu
