#pragma once

#include <map>
#include <memory>
#include <set>
#include <string>

#include "device/cuda/blas.h"
#include "device/cuda/sdpa.h"

namespace cinch::device::cuda {

// Attention by cuDNN where it can, and by tiles where it cannot. Each call returns whether cuDNN ran it.
class AttentionPaths {
 public:
  AttentionPaths(cudaStream_t stream, Blas& blas, Scratch& scratch, bool deterministic);

  bool forward(const Attention& op);
  bool backward(const Attention& op, const Tensor& dqkv, const Tensor& dout);

  std::string library() const { return cudnn_ ? cudnn_->version() : "no cuDNN"; }
  // Why the slower path was taken in bf16, so far.
  const std::set<std::string>& refusals() const { return refusals_; }

 private:
  struct Planned {
    std::unique_ptr<SdpaPlan> plan;  // Null where cuDNN refused.
    SdpaShape shape;
    std::string refusal;
    bool on_copies = false;  // Its shape is that of padded copies of the op's tensors.
  };
  // The gradients are empty in forward.
  struct Operands {
    Tensor q, kv, out, dq, dkv, dout;
  };
  struct Room {
    Tensor workspace;
    Tensor documents, log_sums;  // Only for packed documents.
    Operands copies;
  };

  Planned plan(SdpaShape shape, bool on_copies);
  Planned plan_for_documents(SdpaShape shape, bool on_copies);
  Planned choose_plan(const SdpaShape& shape);
  Room make_room(const Planned& planned);
  void call(const Planned& planned, const Attention& op, const Operands& operands, const Room& room);
  void call_on_copies(const Planned& planned, const Attention& op, const Operands& given, const Room& room);
  bool run_cudnn(const Attention& op, const Tensor& dqkv, const Tensor& dout);
  void tiled_forward(const Attention& op);
  void tiled_backward(const Attention& op, const Tensor& dqkv, const Tensor& dout);

  cudaStream_t stream_;
  Blas& blas_;
  Scratch& scratch_;
  bool deterministic_;
  std::unique_ptr<SdpaLibrary> cudnn_;
  std::map<SdpaShape, Planned> plans_;
  std::set<std::string> refusals_;
};

}  // namespace cinch::device::cuda
