#pragma once

// The x86 instruction sets that kernels may use. They are those that oneDNN uses, so that DNNL_MAX_CPU_ISA limits all.
namespace cinch::device::cpu {

bool has_avx2();
bool has_avx512();
// AVX-512's dot product of bf16 pairs. Without it, bf16 saves memory but no arithmetic.
bool has_bf16();

}  // namespace cinch::device::cpu
