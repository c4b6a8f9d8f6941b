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
void grouped_matmul(const GroupedMatmul& op);
// Those that matmul() chooses from, beside panel_matmul.h.
void few_rows_matmul(const Matmul& op);
void bf16_matmul(const Matmul& op);

void scaled_copy(Tensor to, Tensor from, float scale, bool accumulate);
void embed(const Embedding& op);
void embed_backward(const Embedding& op);
void rope(const Rope& op);
void swiglu(Tensor hidden, Tensor gate_up);
void swiglu_backward(Tensor gate_up, Tensor dhidden);

void rms_norm(const NormForward& op);
void apply_norm_weight(Tensor y, Tensor normed, Tensor norm_weight);
void rms_norm_backward(const NormBackward& op, Workspace& workspace);
void residual(const ResidualOp& op, Workspace& workspace);

void attend(const Attention& op, Workspace& workspace);
void attend_backward(const Attention& op, Tensor dqkv, Tensor dout, Workspace& workspace);

void route(const Routing& op);
void router_statistics(Tensor sums, const Routing& op, Tensor balance, Workspace& workspace);
void route_backward(const Routing& op, Tensor balance, Tensor dlogits, Tensor dweights, float router_loss_scale,
                    Workspace& workspace);

void dispatch(Tensor rows, Tensor x, Tensor slots);
void combine(Tensor out, Tensor rows, Tensor slots, Tensor weights);
void combine_backward(Tensor rows, Tensor dweights, Tensor dout, Tensor slots, Tensor weights);

void cross_entropy_statistics(const CrossEntropy& op);
void cross_entropy(const CrossEntropy& op, Tensor losses, float scale);

void sum_squares(Tensor sum, Tensor x, Workspace& workspace);
void adamw(const AdamW& op);
void sgd(const Sgd& op);
void momentum(const Momentum& op);
void orthogonalize(const Orthogonalization& op);

}  // namespace cinch::device::cpu
