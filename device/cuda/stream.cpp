#include "device/cuda/stream.h"

#include <algorithm>
#include <span>

#include "device/traits.h"

namespace cinch::device::cuda {
namespace {

// With the compute stream and NCCL's three, they stay within the eight queues that a GPU has by default.
constexpr int64_t kLanes = kGpuTraits.expert_streams - 1;

void follow(cudaStream_t later, cudaStream_t earlier, const Event& event) {
  check(cudaEventRecord(event.get(), earlier), "ordering the experts' matmuls");
  check(cudaStreamWaitEvent(later, event.get(), 0), "ordering the experts' matmuls");
}

int64_t bytes_of(const Matmul& op) { return op.a.bytes() + op.b.bytes() + (op.accumulate ? 2 : 1) * op.out.bytes(); }
int64_t flops_of(const Matmul& op) { return 2 * op.a.size() * op.out.cols; }

}  // namespace

CudaStream::CudaStream(const cudaDeviceProp& properties, bool deterministic)
    : multiprocessors_(properties.multiProcessorCount),
      stream_(make_stream(false)),
      staging_(handle()),
      blas_(handle()),
      grouped_kernel_(grouped_kernel_for(10 * properties.major + properties.minor)),
      attention_(handle(), blas_, scratch_, deterministic),
      profiler_(handle()) {}

Tensor CudaStream::scratch(int64_t rows, int64_t cols, DType dtype) {
  return scratch_.carve([&](Carver& carver) { return carver.take(rows, cols, dtype); });
}

float* CudaStream::square_parts() { return reinterpret_cast<float*>(scratch_.bytes(kSquareParts * kF32Bytes)); }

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
  profiler_.record(op.transpose_a   ? "product: weight gradient"
                   : op.transpose_b ? "product: forward"
                                    : "product: input gradient",
                   bytes_of(op), flops_of(op));
}

// Backward has five matmuls to forward's two.
void CudaStream::record_attention(const Attention& op, bool backward, bool by_cudnn) {
  if (!profiler_.is_on()) return;
  profiler_.record(fmt::format("attention{} ({}), head {}", backward ? " backward" : "", by_cudnn ? "cuDNN" : "tiles",
                               op.heads.size),
                   (backward ? 2 : 1) * (op.qkv.bytes() + op.out.bytes()),
                   (backward ? 5 : 2) * op.heads.span() * op.out.size());
}

void CudaStream::attend(const Attention& op) { record_attention(op, false, attention_.forward(op)); }

void CudaStream::attend_backward(const Attention& op, Tensor dqkv, Tensor dout) {
  record_attention(op, true, attention_.backward(op, dqkv, dout));
}

void CudaStream::allow_grouped_kernel(bool allowed) {
  allows_grouped_kernel_ = allowed;
  why_per_expert_ = nullptr;
}

bool CudaStream::takes_device_counts(DType dtype) const {
  return dtype == DType::BF16 && grouped_kernel_ != nullptr && allows_grouped_kernel_;
}

void CudaStream::multiply_all_groups(const GroupedMatmul& op) {
  ensure(takes_device_counts(op.matmul.a.dtype), "counts stay on the device only where the stream takes them");
  const int64_t groups = op.counts.cols;
  GroupedGemm gemm{.form = op.matmul.transpose_a   ? GroupedForm::WeightGradient
                           : op.matmul.transpose_b ? GroupedForm::Forward
                                                   : GroupedForm::InputGradient,
                   .groups = static_cast<int>(groups),
                   .scale = op.matmul.scale,
                   .multiprocessors = multiprocessors_};
  scratch_.carve([&](Carver& carver) {
    const auto take = [&]<typename T>(T*& array, int64_t count) {
      array = reinterpret_cast<T*>(carver.take(1, count * sizeof(T) / kF32Bytes, DType::I32).data);
    };
    take(gemm.table.sizes, groups);
    for (GroupMatrices* matrices : {&gemm.table.out, &gemm.table.a, &gemm.table.b}) {
      take(matrices->addresses, groups);
      take(matrices->strides, groups);
    }
    gemm.workspace = carver.take(1, kGroupedWorkspaceBytes / kF32Bytes, DType::F32).data;
  });
  list_groups(handle(), gemm.table, op);
  grouped_kernel_(gemm, handle());
}

// One expert's matmul rarely fills a GPU, so they take turns on this stream and on the lanes. Those start after the ops
// before, and the ops after wait for them. The first call allocates.
void CudaStream::multiply_each_group(const GroupedMatmul& op) {
  if (op.matmul.a.dtype == DType::BF16) {
    why_per_expert_ = grouped_kernel_ == nullptr ? "this build has no CUTLASS kernel for this GPU"
                      : allows_grouped_kernel_   ? "a width is no multiple of 8"
                                                 : "CUTLASS's grouped matmul is switched off";
  }
  lanes_.resize(kLanes);
  const int64_t groups = std::ranges::count_if(op.rows, [](int64_t rows) { return rows > 0; });
  const std::span<Lane> lanes = std::span(lanes_).first(std::clamp<int64_t>(groups - 1, 0, kLanes));
  for (const Lane& lane : lanes) follow(lane.stream.get(), handle(), lane.event);
  size_t next_lane = 0;
  for (int64_t index = 0, first = 0; index < std::ssize(op.rows); first += op.rows[index++]) {
    if (op.rows[index] == 0) continue;
    (next_lane == 0 ? blas_ : lanes[next_lane - 1].blas).multiply_group(op.group(index, first));
    next_lane = (next_lane + 1) % (lanes.size() + 1);
  }
  for (const Lane& lane : lanes) follow(handle(), lane.stream.get(), lane.event);
}

void CudaStream::grouped_matmul(const GroupedMatmul& op) {
  op.counts.size() > 0 ? multiply_all_groups(op) : multiply_each_group(op);
  if (!profiler_.is_on()) return;
  int64_t bytes = 0;
  int64_t flops = 0;
  for (int64_t index = 0, first = 0; index < std::ssize(op.rows); first += op.rows[index++]) {
    if (op.rows[index] == 0) continue;
    bytes += bytes_of(op.group(index, first));
    flops += flops_of(op.group(index, first));
  }
  profiler_.record(op.matmul.transpose_a   ? "experts: weight gradient"
                   : op.matmul.transpose_b ? "experts: forward"
                                           : "experts: input gradient",
                   bytes, flops);
}

void CudaStream::sum_values(Tensor sum, Tensor x) {
  sum_up(handle(), sum, x, false, square_parts());
  record("summed loss", x.bytes());
}

void CudaStream::sum_squares(Tensor sum, Tensor x) {
  sum_up(handle(), sum, x, true, square_parts());
  record("gradient norm", x.bytes());
}

}  // namespace cinch::device::cuda
