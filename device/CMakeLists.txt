cinch_library(device EXCEPT ^cuda/ USES cinch_core PRIVATE found::dnnl found::hwy OpenMP::OpenMP_CXX)
# Highway includes a kernel's source again for each instruction set.
set_target_properties(cinch_device PROPERTIES UNITY_BUILD OFF)

# The kernels are built for AVX-512, AVX2 and the baseline, or for NEON. The other x86 targets would add only build
# time, and tiles need a vector length that is known when compiling, which rules out SVE and RVV.
target_compile_definitions(cinch_device PRIVATE
  "HWY_DISABLED_TARGETS=(~(HWY_AVX3|HWY_AVX2|HWY_NEON|HWY_EMU128|HWY_SCALAR))")
