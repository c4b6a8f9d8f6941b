// Muon's iteration as it is defined, by cuBLASLt. Neighbours of one shape, such as experts, go through it as a batch.
#include "device/muon.h"

#include "device/cuda/stream.h"

namespace cinch::device::cuda {
namespace {

// `count` padded matrices, one under another.
struct Stack {
  Tensor all;
  int64_t count = 1;

  Tensor at(int64_t index) const { return all.row_range(shard(all.rows, count, index)); }
  int64_t step() const { return all.size() / count; }
};

class Iteration {
 public:
  Iteration(cudaStream_t stream, Blas& blas, const Orthogonalization& op, std::span<const Tensor> matrices)
      : stream_(stream), blas_(blas), matrices_(matrices) {
    const int64_t count = std::ssize(matrices);
    const int64_t rows = round_up(matrices[0].rows, muon::kGpuMultiple);
    const int64_t cols = round_up(matrices[0].cols, muon::kGpuMultiple);
    const int64_t side = std::min(rows, cols);
    Carver carver(op.scratch.data);
    squares_ = carver.take(count, 1, DType::F32);
    for (Stack* stack : {&x_, &next_}) *stack = {carver.take(count * rows, cols, op.dtype), count};
    for (Stack* stack : {&gram_, &p_}) *stack = {carver.take(count * side, side, op.dtype), count};
    ensure(carver.used() <= op.scratch.bytes(), "the iteration fits its scratch");
  }

  void run(float* parts) {
    const Box unpadded{{0, matrices_[0].rows}, {0, matrices_[0].cols}};
    // The norms lie right before X, whose padding must be zero.
    check(cudaMemsetAsync(squares_.data, 0, x_.all.data + x_.all.bytes() - squares_.data, stream_), "clearing memory");
    for (int64_t i = 0; i < x_.count; ++i) {
      const Tensor squares = squares_.row_range({i, i + 1});
      sum_up(stream_, squares, matrices_[i], true, parts);
      normalize(stream_, x_.at(i).view(unpadded), matrices_[i], squares);
    }
    float scale = 1;
    for (int step = 0; step < muon::kIterations; ++step, scale *= muon::kA) advance(scale);
    for (int64_t i = 0; i < x_.count; ++i) scaled_copy(stream_, matrices_[i], x_.at(i).view(unpadded), scale, false);
  }

 private:
  void multiply(const Stack& out, const Stack& a, const Stack& b, const Matmul& form) {
    blas_.multiply(form.on(out.at(0), a.at(0), b.at(0)), {out.count, out.step(), a.step(), b.step()});
  }

  // X is `scale` times x_. With the factors a and b left out, the copies are exact and each sum is rounded once.
  void advance(float scale) {
    const bool tall = x_.at(0).rows > x_.at(0).cols;
    multiply(gram_, x_, x_, {.transpose_a = tall, .transpose_b = !tall, .scale = scale * scale});
    scaled_copy(stream_, p_.all, gram_.all, 1, false);
    multiply(p_, gram_, gram_, {.scale = muon::kC / muon::kB, .accumulate = true});
    scaled_copy(stream_, next_.all, x_.all, 1, false);
    multiply(next_, tall ? x_ : p_, tall ? p_ : x_, {.scale = muon::kB / muon::kA, .accumulate = true});
    std::swap(x_, next_);
  }

  cudaStream_t stream_;
  Blas& blas_;
  std::span<const Tensor> matrices_;
  Tensor squares_;
  Stack x_, next_, gram_, p_;
};

}  // namespace

void CudaStream::orthogonalize(const Orthogonalization& op) {
  float* parts = square_parts();
  int64_t bytes = 0;
  double flops = 0;
  for (std::span<const Tensor> left = op.matrices; !left.empty();) {
    const int64_t room = op.scratch.bytes() / muon::scratch_bytes(left[0].rows, left[0].cols, true, op.dtype);
    int64_t count = 1;
    while (count < std::min(room, std::ssize(left)) && left[count].same_shape(left[0])) ++count;
    Iteration(handle(), blas_, op, left.first(count)).run(parts);
    bytes += 2 * count * left[0].bytes();
    flops += static_cast<double>(count) * muon::flops(left[0].rows, left[0].cols, true);
    left = left.subspan(count);
  }
  profiler_.record("muon: iteration", bytes, static_cast<int64_t>(flops));
}

}  // namespace cinch::device::cuda
