// Matmuls of bf16 operands, by oneDNN's primitive. It sums in f32, and only the whole sum is rounded.
#include <dnnl.hpp>
#include <map>
#include <tuple>

#include "core/error.h"
#include "device/cpu/isa.h"
#include "device/cpu/kernels.h"

namespace cinch::device::cpu {
namespace {

using dnnl::memory;

memory::data_type onednn_type(DType dtype) {
  switch (dtype) {
    case DType::F32:
      return memory::data_type::f32;
    case DType::BF16:
      return memory::data_type::bf16;
    case DType::I32:
      return memory::data_type::s32;
  }
  __builtin_unreachable();
}

memory::desc describe(const Tensor& tensor, bool transposed) {
  const auto type = onednn_type(tensor.dtype);
  return transposed ? memory::desc({tensor.cols, tensor.rows}, type, {1, tensor.stride})
                    : memory::desc({tensor.rows, tensor.cols}, type, {tensor.stride, 1});
}

// A primitive takes its sizes when it runs, since an expert has a new number of rows in every pass.
memory::desc any_size(const Tensor& tensor, bool transposed) {
  constexpr int64_t kAny = DNNL_RUNTIME_DIM_VAL;
  return describe({nullptr, kAny, kAny, kAny, tensor.dtype}, transposed);
}

// One thread's, as experts' matmuls run side by side.
class Primitives {
 public:
  // Into f32.
  void run(Matmul op) {
    const std::tuple key{op.transpose_a, op.transpose_b, op.accumulate};
    if (!known_.contains(key)) known_.emplace(key, create(op));
    const Tensor scale = Tensor::packed(reinterpret_cast<std::byte*>(&op.scale), 1, 1);
    known_.at(key).execute(stream_, {{DNNL_ARG_SRC, {describe(op.a, op.transpose_a), engine_, op.a.data}},
                                     {DNNL_ARG_WEIGHTS, {describe(op.b, op.transpose_b), engine_, op.b.data}},
                                     {DNNL_ARG_DST, {describe(op.out, false), engine_, op.out.data}},
                                     {kScale, {{{1}, memory::data_type::f32, {1}}, engine_, scale.data}}});
    stream_.wait();
  }

 private:
#if DNNL_VERSION_MAJOR < 3
  static constexpr int kScale = DNNL_ARG_ATTR_OUTPUT_SCALES;
#else
  static constexpr int kScale = DNNL_ARG_ATTR_SCALES | DNNL_ARG_WEIGHTS;
#endif

  dnnl::matmul create(const Matmul& op) const {
    dnnl::primitive_attr attributes;
    dnnl::post_ops sum;
    if (op.accumulate) sum.append_sum();
    attributes.set_post_ops(sum);
    const memory::desc a = any_size(op.a, op.transpose_a);
    const memory::desc b = any_size(op.b, op.transpose_b);
    const memory::desc out = any_size(op.out, false);
#if DNNL_VERSION_MAJOR < 3
    attributes.set_output_scales(0, {DNNL_RUNTIME_F32_VAL});
    return dnnl::matmul::primitive_desc({a, b, out}, attributes, engine_);
#else
    attributes.set_scales_mask(DNNL_ARG_WEIGHTS, 0);
    return dnnl::matmul::primitive_desc(engine_, a, b, out, attributes);
#endif
  }

  dnnl::engine engine_{dnnl::engine::kind::cpu, 0};
  dnnl::stream stream_{engine_};
  std::map<std::tuple<bool, bool, bool>, dnnl::matmul> known_;
};

Tensor f32_like(const Tensor& tensor, Workspace& workspace) {
  const int64_t stride = padded_stride(tensor.cols, DType::F32);
  return {reinterpret_cast<std::byte*>(workspace.floats(tensor.rows * stride)), tensor.rows, tensor.cols, stride};
}

Tensor widened(const Tensor& tensor, Workspace& workspace) {
  const Tensor wide = f32_like(tensor, workspace);
  scaled_copy(wide, tensor, 1, false);
  return wide;
}

}  // namespace

void bf16_matmul(const Matmul& op) {
  thread_local Workspace a, b, out;
  Matmul summed = op;
  if (!has_bf16()) {
    summed.a = widened(summed.a, a);
    summed.b = widened(summed.b, b);
  }
  const bool rounds = summed.out.dtype != DType::F32;
  if (rounds) summed.out = f32_like(summed.out, out);
  summed.accumulate = summed.accumulate && !rounds;
  try {
    thread_local Primitives primitives;
    primitives.run(summed);
  } catch (const dnnl::error& error) {
    throw RunError("oneDNN failed in a matmul: {}",
                   error.status == dnnl_out_of_memory ? "out of memory" : error.what());
  }
  if (rounds) scaled_copy(op.out, summed.out, 1, op.accumulate);
}

}  // namespace cinch::device::cpu
