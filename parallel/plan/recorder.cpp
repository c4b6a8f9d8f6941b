#include "parallel/plan/recorder.h"

#include "device/muon.h"
#include "device/residual.h"

namespace cinch::parallel {

double Recorder::seconds(const Speed& speed) const {
  double total = 0;
  for (int kind = 0; kind < kOpKinds; ++kind) total += work_.at(kind).dot(speed.seconds.at(kind));
  return total;
}

void Recorder::moves(OpKind kind, std::initializer_list<Tensor> tensors, double flops) {
  Work& work = work_.at(kind);
  work.calls += 1;
  work.flops += flops;
  for (const Tensor& tensor : tensors) work.bytes += static_cast<double>(tensor.bytes());
}

void Recorder::steps(const device::Update& update, std::initializer_list<Tensor> states) {
  moves(kUpdate, states);
  work_[kUpdate].bytes +=
      static_cast<double>(2 * update.weight.bytes() + update.gradient.bytes() + update.copy.bytes());
}

void Recorder::residual(const device::ResidualOp& op) {
  work_[kNorm].calls += 1;
  work_[kNorm].bytes += static_cast<double>(device::spread_of(op).bytes);
}

// Tensor cores run at about half their throughput on rows that do not start on 16 bytes.
void Recorder::record_matmul(OpKind kind, const device::Matmul& op, double least_outputs) {
  const auto tiled = [&](int64_t extent) { return static_cast<double>(round_up(extent, traits_.matmul_tile)); };
  const auto aligned = [&](const Tensor& tensor) {
    return tensor.dtype != device::DType::BF16 || tensor.stride % traits_.bf16_multiple == 0;
  };
  const double flops = 2 * std::max(least_outputs, tiled(op.out.rows) * tiled(op.out.cols)) *
                       tiled(op.transpose_a ? op.a.rows : op.a.cols);
  moves(kind, {op.out, op.accumulate ? op.out : Tensor{}, op.a, op.b},
        aligned(op.a) && aligned(op.b) ? flops : 2 * flops);
}

void Recorder::matmul(const device::Matmul& op) { record_matmul(op.transpose_a ? kWeightMatmul : kMatmul, op, 0); }

// That a few small groups overlap on a GPU is left out.
void Recorder::grouped_matmul(const device::GroupedMatmul& op) {
  int64_t first = 0;
  for (int64_t group = 0; group < std::ssize(op.rows); first += op.rows[group++]) {
    if (op.rows[group] > 0) record_matmul(kExpertMatmul, op.group(group, first), traits_.least_group_outputs);
  }
}

// An iteration is three matmuls and two copies, which pass over X six times and over squares eight times.
void Recorder::orthogonalize(const device::Orthogonalization& op) {
  constexpr double kIterations = device::muon::kIterations;
  for (const Tensor& x : op.matrices) {
    const int64_t side = std::min(x.rows, x.cols);
    Work& work = work_[kMatmul];
    work.calls += 5 * kIterations;
    work.flops += traits_.muon_flops(x.rows, x.cols);
    work.bytes += kIterations * static_cast<double>((6 * x.size() + 8 * side * side) * device::size_of(op.dtype));
    moves(kCopy, {x, x, x});
  }
}

// Half the scores and the tiles on the diagonal and on a window's edge. The softmax of a score costs as much as 24 more values in the head.
double Recorder::attention_flops(const device::Attention& op) const {
  const int64_t size = round_up(op.heads.size, traits_.head_tile) + 24;
  return 2 * static_cast<double>(op.qkv.rows * op.heads.queries.size()) *
         static_cast<double>((op.heads.span() + (op.heads.window > 0 ? 128 : 64)) * size);
}

void Recorder::attend(const device::Attention& op) {
  const bool fused = op.heads.size <= traits_.largest_fused_head;
  moves(kAttention, {op.qkv, op.out}, attention_flops(op) * (fused ? 1 : 3));
}

void Recorder::attend_backward(const device::Attention& op, Tensor dqkv, Tensor dout) {
  const bool fused = op.qkv.dtype != device::DType::BF16 || op.heads.size <= machine_.largest_fused_head;
  moves(kAttentionBackward, {op.qkv, op.out, dqkv, dout}, attention_flops(op) * (fused ? 2.5 : 7.5));
}

}  // namespace cinch::parallel
