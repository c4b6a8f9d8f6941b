#pragma once

#include <array>

#include "device/stream.h"
#include "parallel/plan/machine.h"

namespace cinch::parallel {

// A stream that runs nothing, and sums the work that its ops would do on a machine, padding included. Since costs come
// from a unit's own phases, they cannot drift from the code. Tensors need no data.
class Recorder final : public device::Stream {
 public:
  using Tensor = device::Tensor;

  explicit Recorder(const Machine& machine) : machine_(machine), traits_(machine.traits()) {}

  const std::array<Work, kOpKinds>& work() const { return work_; }
  double seconds(const Speed& speed) const;

  void upload(Tensor /*to*/, const void* /*from*/) override {}
  void download(void* /*to*/, Tensor /*from*/) override {}
  void finish() override { work_[kCopy].calls += traits_.idle_launches; }

  void zero(Tensor x) override { moves(kCopy, {x}); }
  void copy(Tensor to, Tensor from, float /*scale*/) override { moves(kCopy, {to, from}); }
  void add(Tensor to, Tensor from, float /*scale*/) override { moves(kCopy, {to, to, from}); }
  void matmul(const device::Matmul& op) override;
  void embed(const device::Embedding& op) override { moves(kCopy, {op.stream, op.stream}); }
  void embed_backward(const device::Embedding& op) override { moves(kCopy, {op.stream, op.stream, op.stream}); }
  void rms_norm(const device::NormForward& op) override {
    moves(kNorm, {op.y, op.normed, op.x, op.updated, op.addend});
  }
  void rms_norm_backward(const device::NormBackward& op) override {
    moves(kNorm, {op.dx, op.dx, op.dy, op.dy, op.normed});
  }
  void apply_norm_weight(Tensor y, Tensor normed, Tensor /*norm_weight*/) override { moves(kNorm, {y, normed}); }
  void residual(const device::ResidualOp& op) override;
  void rope(const device::Rope& op) override { moves(kRope, {op.to, op.from}); }
  void attend(const device::Attention& op) override;
  void attend_backward(const device::Attention& op, Tensor dqkv, Tensor dout) override;
  void swiglu(Tensor hidden, Tensor gate_up) override { moves(kSwiglu, {hidden, gate_up}); }
  void swiglu_backward(Tensor gate_up, Tensor dhidden) override {
    moves(kSwiglu, {gate_up, gate_up, dhidden, dhidden});
  }
  void route(const device::Routing& op) override { moves(kRouting, {op.logits, op.experts, op.weights, op.slots}); }
  void router_statistics(Tensor /*sums*/, const device::Routing& op, Tensor /*balance*/) override {
    moves(kRouting, {op.logits});
  }
  void route_backward(const device::Routing& op, Tensor /*balance*/, Tensor dlogits, Tensor /*dweights*/,
                      float /*router_loss_scale*/) override {
    moves(kRouting, {op.logits, dlogits});
  }
  void dispatch(Tensor rows, Tensor x, Tensor /*slots*/) override { moves(kCopy, {rows, x}); }
  void combine(Tensor out, Tensor rows, Tensor /*slots*/, Tensor /*weights*/) override { moves(kCopy, {out, rows}); }
  void combine_backward(Tensor rows, Tensor /*dweights*/, Tensor dout, Tensor /*slots*/, Tensor /*weights*/) override {
    moves(kCopy, {rows, rows, dout});
  }
  bool takes_device_counts(device::DType dtype) const override {
    return machine_.grouped_matmul && dtype == device::DType::BF16;
  }
  void grouped_matmul(const device::GroupedMatmul& op) override;
  void cross_entropy_statistics(const device::CrossEntropy& op) override {
    moves(kSoftmax, {op.logits, op.logits, op.statistics});
  }
  void cross_entropy(const device::CrossEntropy& op, Tensor /*losses*/, float /*scale*/) override {
    moves(kSoftmax, {op.logits, op.logits, op.statistics});
  }

  void sum_values(Tensor /*sum*/, Tensor x) override { moves(kUpdate, {x}); }
  void sum_squares(Tensor /*sum*/, Tensor x) override { moves(kUpdate, {x}); }
  void adamw(const device::AdamW& op) override { steps(op.update, {op.mean, op.mean, op.variance, op.variance}); }
  void sgd(const device::Sgd& op) override { steps(op.update, {op.velocity, op.velocity}); }
  void momentum(const device::Momentum& op) override { steps(op.update, {op.update.gradient}); }
  void orthogonalize(const device::Orthogonalization& op) override;

 private:
  // One call that reads or writes each of `tensors` once.
  void moves(OpKind kind, std::initializer_list<Tensor> tensors, double flops = 0);
  void steps(const device::Update& update, std::initializer_list<Tensor> states);
  Work work_of(const device::Matmul& op) const;
  double attention_flops(const device::Attention& op, int64_t head_size) const;

  const Machine& machine_;
  const device::Traits& traits_;
  std::array<Work, kOpKinds> work_{};
};

}  // namespace cinch::parallel
