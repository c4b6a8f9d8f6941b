#include "device/cpu/isa.h"

#include <dnnl.h>

namespace cinch::device::cpu {
namespace {

// The bits of an instruction set include those of the sets that it extends.
bool has(dnnl_cpu_isa_t wanted) {
  static const dnnl_cpu_isa_t best = dnnl_get_effective_cpu_isa();
  return (best & wanted) == wanted;
}

}  // namespace

bool has_avx2() { return has(dnnl_cpu_isa_avx2); }
bool has_avx512() { return has(dnnl_cpu_isa_avx512_core); }
bool has_bf16() { return has(dnnl_cpu_isa_avx512_core_bf16); }

}  // namespace cinch::device::cpu
