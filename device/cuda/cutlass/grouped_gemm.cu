// The only file that includes CUTLASS, which is slow to compile. It is built once for each architecture, CINCH_SM, and
// has one kernel for each form. The tiles are those that PyTorch (sm90, sm100) and CUTLASS's own example (sm80) use.
#include "device/cuda/grouped_gemm.h"

#include <cutlass/cutlass.h>
#include <cutlass/numeric_types.h>

#if CINCH_SM == 80
#include <cutlass/gemm/device/gemm_grouped.h>
#include <cutlass/gemm/kernel/default_gemm_grouped.h>
#else
#include <cutlass/gemm/device/gemm_universal_adapter.h>

#include <cutlass/epilogue/collective/collective_builder.hpp>
#include <cutlass/gemm/collective/collective_builder.hpp>
#include <cutlass/gemm/group_array_problem_shape.hpp>
#endif

#include <type_traits>

#include "core/ensure.h"
#include "device/cuda/check.h"

namespace cinch::device::cuda {
namespace {

using Bf16 = cutlass::bfloat16_t;
using cutlass::arch::OpClassTensorOp;
using cutlass::layout::ColumnMajor;
using cutlass::layout::RowMajor;

template <typename T>
constexpr int kPer16Bytes = 16 / sizeof(T);
template <typename Out>
constexpr bool kAccumulates = std::is_same_v<Out, float>;

// CUTLASS's sizes are three integers in the order M, N, K, and its strides hold the one that is not a constant.
template <typename Theirs, typename Ours>
Theirs* array_of(Ours* array) {
  static_assert(sizeof(Theirs) == sizeof(Ours) && alignof(Theirs) == alignof(Ours));
  return static_cast<Theirs*>(static_cast<void*>(array));
}

#if CINCH_SM == 80

template <typename LayoutA, typename LayoutB, typename Out>
cutlass::Status run_form(const GroupedGemm& gemm, cudaStream_t stream) {
  using cutlass::gemm::GemmShape;
  constexpr auto kAsIs = cutlass::ComplexTransform::kNone;
  constexpr int kStages = 4;
  using Gemm = cutlass::gemm::device::GemmGrouped<typename cutlass::gemm::kernel::DefaultGemmGrouped<
      Bf16, LayoutA, kAsIs, kPer16Bytes<Bf16>, Bf16, LayoutB, kAsIs, kPer16Bytes<Bf16>, Out, RowMajor, float,
      OpClassTensorOp, cutlass::arch::Sm80, GemmShape<128, 128, 32>, GemmShape<64, 64, 32>, GemmShape<16, 8, 16>,
      cutlass::epilogue::thread::LinearCombination<Out, kPer16Bytes<Out>, float, float>,
      cutlass::gemm::threadblock::GemmBatchedIdentityThreadblockSwizzle, kStages,
      cutlass::gemm::kernel::GroupScheduleMode::kDeviceOnly>::GemmKernel>;

  static const int resident_blocks = Gemm::sufficient();
  const auto& [sizes, out, a, b] = gemm.table;
  // With a beta of zero, the result's old values are not read.
  const typename Gemm::Arguments arguments(
      array_of<cutlass::gemm::GemmCoord>(sizes), gemm.groups, resident_blocks,
      {gemm.scale, kAccumulates<Out> ? 1.0F : 0.0F}, array_of<Bf16*>(a.addresses), array_of<Bf16*>(b.addresses),
      array_of<Out*>(out.addresses), array_of<Out*>(out.addresses), a.strides, b.strides, out.strides, out.strides);
  return Gemm()(arguments, nullptr, stream);
}

#else

// Two multiprocessors work on 256 x 256 of the result, and load their common operand once.
using Cluster = cute::Shape<cute::_2, cute::_1, cute::_1>;
#if CINCH_SM == 90
using Architecture = cutlass::arch::Sm90;
using Tile = cute::Shape<cute::_128, cute::_256, cute::_64>;
using MainloopSchedule = cutlass::gemm::KernelPtrArrayTmaWarpSpecializedCooperative;
using EpilogueSchedule = cutlass::epilogue::PtrArrayTmaWarpSpecializedCooperative;
#else
using Architecture = cutlass::arch::Sm100;
using Tile = cute::Shape<cute::_256, cute::_256, cute::_64>;
using MainloopSchedule = cutlass::gemm::KernelPtrArrayTmaWarpSpecialized2SmSm100;
using EpilogueSchedule = cutlass::epilogue::PtrArrayTmaWarpSpecialized2Sm;
#endif

template <typename LayoutA, typename LayoutB, typename Out>
cutlass::Status run_form(const GroupedGemm& gemm, cudaStream_t stream) {
  using Size = cute::Shape<int32_t, int32_t, int32_t>;
  using Addend = std::conditional_t<kAccumulates<Out>, Out, void>;
  using Epilogue = typename cutlass::epilogue::collective::CollectiveBuilder<
      Architecture, OpClassTensorOp, Tile, Cluster, cutlass::epilogue::collective::EpilogueTileAuto, float, float,
      Addend, RowMajor*, kPer16Bytes<Out>, Out, RowMajor*, kPer16Bytes<Out>, EpilogueSchedule>::CollectiveOp;
  using Stages = cutlass::gemm::collective::StageCountAutoCarveout<int{sizeof(typename Epilogue::SharedStorage)}>;
  using Mainloop =
      typename cutlass::gemm::collective::CollectiveBuilder<Architecture, OpClassTensorOp, Bf16, LayoutA*,
                                                            kPer16Bytes<Bf16>, Bf16, LayoutB*, kPer16Bytes<Bf16>, float,
                                                            Tile, Cluster, Stages, MainloopSchedule>::CollectiveOp;
  using Kernel = cutlass::gemm::kernel::GemmUniversal<cutlass::gemm::GroupProblemShape<Size>, Mainloop, Epilogue>;
  using Gemm = cutlass::gemm::device::GemmUniversalAdapter<Kernel>;
  static_assert(Kernel::SharedStorageSize <= 227 << 10, "a block has no more shared memory");

  const auto& [sizes, out, a, b] = gemm.table;
  typename Gemm::Arguments arguments{
      cutlass::gemm::GemmUniversalMode::kGrouped,
      {gemm.groups, array_of<Size>(sizes), nullptr},
      {array_of<const Bf16*>(a.addresses), array_of<typename Kernel::InternalStrideA>(a.strides),
       array_of<const Bf16*>(b.addresses), array_of<typename Kernel::InternalStrideB>(b.strides)}};
  auto& epilogue = arguments.epilogue;
  epilogue.thread.alpha = gemm.scale;
  epilogue.ptr_D = array_of<Out*>(out.addresses);
  epilogue.dD = array_of<typename Kernel::InternalStrideD>(out.strides);
  if constexpr (kAccumulates<Out>) {
    epilogue.thread.beta = 1;
    epilogue.ptr_C = array_of<const Out*>(out.addresses);
    epilogue.dC = epilogue.dD;
  }
  arguments.hw_info.sm_count = gemm.multiprocessors;
  ensure(Gemm::get_workspace_size(arguments) <= kGroupedWorkspaceBytes, "CUTLASS's workspace suffices");
  return Gemm()(arguments, gemm.workspace, stream);
}

#endif

}  // namespace

template <int kSm>
void run_cutlass(const GroupedGemm& gemm, cudaStream_t stream) {
  const auto run = gemm.form == GroupedForm::Forward         ? run_form<RowMajor, ColumnMajor, Bf16>
                   : gemm.form == GroupedForm::InputGradient ? run_form<RowMajor, RowMajor, Bf16>
                                                             : run_form<ColumnMajor, RowMajor, float>;
  // CUTLASS takes CUDA's own error, and passes on only that there was one.
  if (run(gemm, stream) != cutlass::Status::kSuccess) check(cudaErrorUnknown, "launching CUTLASS's grouped matmul");
}

template void run_cutlass<CINCH_SM>(const GroupedGemm& gemm, cudaStream_t stream);

}  // namespace cinch::device::cuda
