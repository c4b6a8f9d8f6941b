#include "device/cuda/grouped_gemm.h"

namespace cinch::device::cuda {

// The instructions of the sm90 and sm100 kernels exist on no later GPU.
GroupedKernel grouped_kernel_for([[maybe_unused]] int sm) {
#ifdef CINCH_CUTLASS_80
  if (sm / 10 == 8) return run_cutlass<80>;
#endif
#ifdef CINCH_CUTLASS_90
  if (sm == 90) return run_cutlass<90>;
#endif
#ifdef CINCH_CUTLASS_100
  if (sm == 100) return run_cutlass<100>;
#endif
  return nullptr;
}

}  // namespace cinch::device::cuda
