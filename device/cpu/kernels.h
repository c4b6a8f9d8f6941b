#pragma once

#include <cstdint>
#include <vector>

#include "device/cpu/elements.h"
#include "device/stream.h"

// The CPU's implementation of each op in stream.h, where the contracts are. Each runs on all threads, and picks its
// instruction set when first called.
namespace cinch::device::cpu {

// Scratch that one op at a time uses. It only grows, so it has its final size after the first step.
class Workspace {
 public:
  // At least `count` floats of no particular value, on a cache line boundary.
  float* floats(int64_t count);

 private:
  std::vector<float> storage_;
};

void matmul(const Matmul& op);
// Those that matmul() chooses from.
void few_rows_matmul(const Matmul& op);
void bf16_matmul(const Matmul& op);
void panel_matmul(const Matmul& op);
// Whether the op is one that panel_matmul() takes, and is the faster for on this processor.
bool panel_matmul_pays(const Matmul& op);

void scaled_copy(Tensor to, Tensor from, float scale, bool accumulate);

// Each op is defined beside its kernel.
class CpuStream final : public Stream {
 public:
  void upload(Tensor to, const void* from) override;
  void download(void* to, Tensor from) override;
  void finish() override {}

  void zero(Tensor x) override;
  void copy(Tensor to, Tensor from, float scale) override { scaled_copy(to, from, scale, false); }
  void add(Tensor to, Tensor from, float scale) override { scaled_copy(to, from, scale, true); }
  void matmul(const Matmul& op) override { cpu::matmul(op); }
  void grouped_matmul(const GroupedMatmul& op) override;

  void embed(const Embedding& op) override;
  void embed_backward(const Embedding& op) override;
  void rope(const Rope& op) override;
  void swiglu(Tensor hidden, Tensor gate_up) override;
  void swiglu_backward(Tensor gate_up, Tensor dhidden) override;

  void rms_norm(const NormForward& op) override;
  void apply_norm_weight(Tensor y, Tensor normed, Tensor norm_weight) override;
  void rms_norm_backward(const NormBackward& op) override;
  void residual(const ResidualOp& op) override;

  void attend(const Attention& op) override;
  void attend_backward(const Attention& op, Tensor dqkv, Tensor dout) override;

  void route(const Routing& op) override;
  void router_statistics(Tensor sums, const Routing& op, Tensor balance) override;
  void route_backward(const Routing& op, Tensor balance, Tensor dlogits, Tensor dweights,
                      float router_loss_scale) override;

  void dispatch(Tensor rows, Tensor x, Tensor slots) override;
  void combine(Tensor out, Tensor rows, Tensor slots, Tensor weights) override;
  void combine_backward(Tensor rows, Tensor dweights, Tensor dout, Tensor slots, Tensor weights) override;

  void cross_entropy_statistics(const CrossEntropy& op) override;
  void cross_entropy(const CrossEntropy& op, Tensor losses, float scale) override;

  void sum_values(Tensor sum, Tensor x) override;
  void sum_squares(Tensor sum, Tensor x) override;
  void adamw(const AdamW& op) override;
  void sgd(const Sgd& op) override;
  void momentum(const Momentum& op) override;
  void orthogonalize(const Orthogonalization& op) override;

 private:
  Workspace workspace_;
};

}  // namespace cinch::device::cpu
