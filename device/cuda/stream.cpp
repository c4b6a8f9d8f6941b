#include "device/cuda/stream.h"

#include "device/cuda/kernels.h"
#include "device/cuda/muon.h"
#include "device/muon.h"
#include "device/residual.h"

namespace cinch::device::cuda {
namespace {

int64_t bytes_of(const Matmul& op) { return op.a.bytes() + op.b.bytes() + (op.accumulate ? 2 : 1) * op.out.bytes(); }
int64_t flops_of(const Matmul& op) { return 2 * op.a.size() * op.out.cols; }

}  // namespace

CudaStream::CudaStream(int multiprocessors, bool deterministic)
    : multiprocessors_(multiprocessors),
      stream_(make_stream(false)),
      staging_(handle()),
      blas_(handle()),
      grouped_(handle(), blas_),
      attention_(handle(), blas_, scratch_, deterministic),
      profiler_(handle()) {}

Tensor CudaStream::scratch(int64_t rows, int64_t cols, DType dtype) {
  return scratch_.carve([&](Carver& carver) { return carver.take(rows, cols, dtype); });
}

float* CudaStream::square_parts() { return reinterpret_cast<float*>(scratch_.bytes(kSquareParts * kF32Bytes)); }

void CudaStream::record(const char* name, int64_t bytes, int64_t flops) {
  if (profiler_.is_on()) profiler_.record(name, static_cast<double>(bytes), static_cast<double>(flops));
}

void CudaStream::upload(Tensor to, const void* from) {
  staging_.upload(to, static_cast<const std::byte*>(from));
  record("upload", to.bytes());
}

void CudaStream::download(void* to, Tensor from) { staging_.download(static_cast<std::byte*>(to), from); }

void CudaStream::finish() { check(cudaStreamSynchronize(handle()), "running the queued work"); }

void CudaStream::zero(Tensor x) {
  if (x.size() == 0) return;
  const int64_t size = size_of(x.dtype);
  check(x.is_packed() ? cudaMemsetAsync(x.data, 0, x.bytes(), handle())
                      : cudaMemset2DAsync(x.data, x.stride * size, 0, x.cols * size, x.rows, handle()),
        "clearing memory");
  record("zero", x.bytes());
}

void CudaStream::copy(Tensor to, Tensor from, float scale) {
  scaled_copy(handle(), to, from, scale, false);
  record("copy", to.bytes() + from.bytes());
}

void CudaStream::add(Tensor to, Tensor from, float scale) {
  scaled_copy(handle(), to, from, scale, true);
  record("add", 2 * to.bytes() + from.bytes());
}

void CudaStream::matmul(const Matmul& op) {
  blas_.multiply(op);
  record(op.transpose_a   ? "product: weight gradient"
         : op.transpose_b ? "product: forward"
                          : "product: input gradient",
         bytes_of(op), flops_of(op));
}

void CudaStream::embed(const Embedding& op) {
  cuda::embed(handle(), op);
  record("embedding", 2 * op.stream.bytes());
}

void CudaStream::embed_backward(const Embedding& op) {
  cuda::embed_backward(handle(), op);
  record("embedding backward", op.stream.bytes() + 2 * kF32Bytes * op.stream.size());
}

void CudaStream::rms_norm(const NormForward& op) {
  cuda::rms_norm(handle(), op);
  record("add and norm", op.x.bytes() + op.normed.bytes() + op.y.bytes() + op.updated.bytes() + op.addend.bytes());
}

void CudaStream::rms_norm_backward(const NormBackward& op) {
  // Enough strips to fill the GPU, and few enough that their sums are a small part of the traffic.
  const int64_t strips = std::min(ceil_div(op.dy.rows, 4), int64_t{4} * multiprocessors_);
  cuda::rms_norm_backward(handle(), op, scratch(strips, op.dy.cols, DType::F32));
  record("norm backward", op.normed.bytes() + 2 * (op.dx.bytes() + (op.dx.data == op.dy.data ? 0 : op.dy.bytes())));
}

void CudaStream::apply_norm_weight(Tensor y, Tensor normed, Tensor norm_weight) {
  cuda::apply_norm_weight(handle(), y, normed, norm_weight);
  record("gain", 2 * y.bytes());
}

void CudaStream::residual(const ResidualOp& op) {
  const Spread spread = spread_of(op);
  const int64_t strips = std::min(ceil_div(spread.rows.rows, 2), int64_t{8} * multiprocessors_);
  cuda::residual(handle(), op, spread.sums > 0 ? scratch(strips, spread.sums, DType::F32) : Tensor{});
  record(spread.name, spread.bytes);
}

void CudaStream::rope(const Rope& op) {
  cuda::rope(handle(), op);
  record("rotation and padding", op.to.bytes() + op.from.bytes());
}

// Backward has five matmuls to forward's two.
void CudaStream::record_attention(const Attention& op, bool backward, bool by_cudnn) {
  if (!profiler_.is_on()) return;
  profiler_.record(fmt::format("attention{} ({}), head {}", backward ? " backward" : "", by_cudnn ? "cuDNN" : "tiles",
                               op.heads.size),
                   static_cast<double>((backward ? 2 : 1) * (op.qkv.bytes() + op.out.bytes())),
                   static_cast<double>((backward ? 5 : 2) * op.heads.sequence * op.out.size()));
}

void CudaStream::attend(const Attention& op) { record_attention(op, false, attention_.forward(op)); }

void CudaStream::attend_backward(const Attention& op, Tensor dqkv, Tensor dout) {
  record_attention(op, true, attention_.backward(op, dqkv, dout));
}

void CudaStream::swiglu(Tensor hidden, Tensor gate_up) {
  cuda::swiglu(handle(), hidden, gate_up);
  record("swiglu", 3 * hidden.bytes());
}

void CudaStream::swiglu_backward(Tensor gate_up, Tensor dhidden) {
  cuda::swiglu_backward(handle(), gate_up, dhidden);
  record("swiglu backward", 6 * dhidden.bytes());
}

void CudaStream::route(const Routing& op) {
  cuda::route(handle(), op, scratch(router_strips(op.logits.rows), op.logits.cols, DType::I32));
  record("routing", op.logits.bytes() + 3 * op.experts.bytes());
}

void CudaStream::router_statistics(Tensor sums, const Routing& op, Tensor balance) {
  cuda::router_statistics(handle(), sums, op, balance, scratch(router_strips(op.logits.rows), kRouterSums, DType::F32));
  record("router statistics", op.logits.bytes());
}

void CudaStream::route_backward(const Routing& op, Tensor balance, Tensor dlogits, Tensor dweights,
                                float router_loss_scale) {
  cuda::route_backward(handle(), op, balance, dlogits, dweights, router_loss_scale);
  record("routing backward", op.logits.bytes() + dlogits.bytes() + 3 * dweights.bytes());
}

void CudaStream::dispatch(Tensor rows, Tensor x, Tensor slots) {
  cuda::dispatch(handle(), rows, x, slots);
  record("dispatch", (slots.cols + 1) * x.bytes() + slots.bytes());
}

void CudaStream::combine(Tensor out, Tensor rows, Tensor slots, Tensor weights) {
  cuda::combine(handle(), out, rows, slots, weights);
  record("combine", (slots.cols + 1) * out.bytes() + slots.bytes() + weights.bytes());
}

void CudaStream::combine_backward(Tensor rows, Tensor dweights, Tensor dout, Tensor slots, Tensor weights) {
  cuda::combine_backward(handle(), rows, dweights, dout, slots, weights);
  record("combine backward", (2 * slots.cols + 1) * dout.bytes() + 3 * slots.bytes());
}

void CudaStream::grouped_matmul(const GroupedMatmul& op) {
  grouped_.multiply(op);
  if (!profiler_.is_on()) return;
  int64_t bytes = 0;
  int64_t flops = 0;
  for (int64_t index = 0, first = 0; index < std::ssize(op.rows); first += op.rows[index++]) {
    if (op.rows[index] == 0) continue;
    const Matmul group = op.group(index, first);
    bytes += bytes_of(group);
    flops += flops_of(group);
  }
  record(op.matmul.transpose_a   ? "experts: weight gradient"
         : op.matmul.transpose_b ? "experts: forward"
                                 : "experts: input gradient",
         bytes, flops);
}

void CudaStream::cross_entropy_statistics(const CrossEntropy& op) {
  cuda::cross_entropy_statistics(handle(), op);
  record("loss statistics", op.logits.bytes());
}

void CudaStream::cross_entropy(const CrossEntropy& op, Tensor losses, float scale) {
  cuda::cross_entropy(handle(), op, losses, scale);
  record("loss gradient", 2 * op.logits.bytes());
}

void CudaStream::sum_squares(Tensor sum, Tensor x) {
  cuda::sum_squares(handle(), sum, x, square_parts());
  record("gradient norm", x.bytes());
}

void CudaStream::adamw(const AdamW& op) {
  cuda::adamw(handle(), op);
  record("adamw", 7 * op.mean.bytes() + op.update.copy.bytes());
}

void CudaStream::sgd(const Sgd& op) {
  cuda::sgd(handle(), op);
  record("sgd", 3 * op.update.weight.bytes() + 2 * op.velocity.bytes() + op.update.copy.bytes());
}

void CudaStream::momentum(const Momentum& op) {
  cuda::momentum(handle(), op);
  record("muon: momentum", 4 * op.update.weight.bytes());
}

void CudaStream::orthogonalize(const Orthogonalization& op) {
  cuda::orthogonalize(handle(), blas_, op, square_parts());
  int64_t bytes = 0;
  double flops = 0;
  for (const Tensor& matrix : op.matrices) {
    bytes += 2 * matrix.bytes();
    flops += muon::flops(matrix.rows, matrix.cols, true);
  }
  record("muon: iteration", bytes, static_cast<int64_t>(flops));
}

}  // namespace cinch::device::cuda
