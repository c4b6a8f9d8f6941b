#include "parallel/plan/recorder.h"

#include <algorithm>
#include <cmath>

#include "device/muon.h"
#include "device/residual.h"

namespace cinch::parallel {
namespace {

int64_t depth_of(const device::Matmul& op) { return op.transpose_a ? op.a.rows : op.a.cols; }

// A cluster of CUTLASS's blocks takes 256 x 256 of a result, 64 deep. A group's real count of rows is uneven, and so
// leaves half a tile empty.
double grouped_flops(const device::Matmul& op) {
  constexpr int64_t kSide = 256;
  constexpr int64_t kDepth = 64;
  const int64_t rows = op.transpose_a ? round_up(op.out.rows, kSide) : std::max(kSide, op.out.rows + kSide / 2);
  const int64_t depth = op.transpose_a ? std::max(kDepth, depth_of(op) + kDepth / 2) : round_up(depth_of(op), kDepth);
  return 2 * static_cast<double>(rows * round_up(op.out.cols, kSide)) * static_cast<double>(depth);
}

}  // namespace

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
Work Recorder::work_of(const device::Matmul& op) const {
  const auto tiled = [&](int64_t extent) { return static_cast<double>(round_up(extent, traits_.matmul_tile)); };
  const auto aligned = [&](const Tensor& tensor) {
    return tensor.dtype != device::DType::BF16 || tensor.stride % traits_.bf16_multiple == 0;
  };
  const double flops = 2 * tiled(op.out.rows) * tiled(op.out.cols) * tiled(depth_of(op));
  return {1, aligned(op.a) && aligned(op.b) ? flops : 2 * flops,
          static_cast<double>((op.accumulate ? 2 : 1) * op.out.bytes() + op.a.bytes() + op.b.bytes())};
}

void Recorder::matmul(const device::Matmul& op) { work_[op.transpose_a ? kWeightMatmul : kMatmul] += work_of(op); }

// With counts on the device it is one matmul, after a small kernel with a fifth of its latency. Otherwise the latencies
// of the calls that run at once overlap.
void Recorder::grouped_matmul(const device::GroupedMatmul& op) {
  const bool at_once = op.counts.size() > 0;
  Work all;
  for (int64_t group = 0, first = 0; group < std::ssize(op.rows); first += op.rows[group++]) {
    if (op.rows[group] == 0) continue;
    const device::Matmul one = op.group(group, first);
    Work work = work_of(one);
    if (at_once) work.flops = grouped_flops(one);
    all += work;
  }
  all.calls = at_once ? 1.2 : std::ceil(all.calls / static_cast<double>(traits_.expert_streams));
  work_[kExpertMatmul] += all;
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

// Half the scores and the tiles on the diagonal and on a window's edge. The softmax of a score costs as much as 24 more
// values in the head.
double Recorder::attention_flops(const device::Attention& op, int64_t head_size) const {
  const int64_t size = round_up(head_size, traits_.head_tile) + 24;
  return 2 * static_cast<double>(op.qkv.rows * op.heads.queries.size()) *
         static_cast<double>((op.heads.span() + (op.heads.window > 0 ? 128 : 64)) * size);
}

void Recorder::attend(const device::Attention& op) {
  const bool fused = op.heads.size <= traits_.largest_fused_head;
  // A chunk's few queries may not fill the device. Backward spreads over the keys.
  const auto rows = static_cast<double>(op.qkv.rows * op.heads.queries.size());
  const double idle = op.keys.rows > 0 ? std::max(1.0, static_cast<double>(traits_.least_attention_rows) / rows) : 1;
  moves(kAttention, {op.qkv, op.keys, op.out}, attention_flops(op, op.heads.size) * idle * (fused ? 1 : 3));
}

// It has five matmuls to forward's two. A split head takes two calls, each with three matmuls over the largest such
// head and two over the largest fused one, on copies that move the tensors about five times more.
void Recorder::attend_backward(const device::Attention& op, Tensor dqkv, Tensor dout) {
  const bool fused = op.qkv.dtype != device::DType::BF16 || op.heads.size <= machine_.largest_fused_head;
  if (fused || op.heads.size > machine_.largest_split_head) {
    moves(kAttentionBackward, {op.qkv, op.keys, op.out, dqkv, op.dkeys, dout},
          attention_flops(op, op.heads.size) * (fused ? 2.5 : 7.5));
    return;
  }
  work_[kAttentionBackward] +=
      {2 * static_cast<double>(op.qkv.rows) / static_cast<double>(op.heads.sequence),
       3 * attention_flops(op, machine_.largest_split_head) + 2 * attention_flops(op, machine_.largest_fused_head),
       6 * static_cast<double>(op.qkv.bytes() + op.out.bytes() + dqkv.bytes() + dout.bytes())};
}

}  // namespace cinch::parallel
