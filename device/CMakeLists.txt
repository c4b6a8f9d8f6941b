cinch_library(device
  SOURCES cpu/attention.cpp cpu/backend.cpp cpu/bf16_matmul.cpp cpu/control_groups.cpp cpu/dispatch.cpp
          cpu/elementwise.cpp cpu/few_rows.cpp cpu/isa.cpp cpu/loss.cpp
          cpu/machine.cpp cpu/matmul.cpp cpu/muon.cpp cpu/norm.cpp cpu/optimizer.cpp cpu/panel_product.cpp
          cpu/residual.cpp cpu/router.cpp residual.cpp
  USES cinch_core
  PRIVATE found::dnnl found::hwy OpenMP::OpenMP_CXX)

# The kernels are built for AVX-512, AVX2 and the baseline, or for NEON. The other x86 targets would add only build
# time, and tiles need a vector length that is known when compiling, which rules out SVE and RVV.
target_compile_definitions(cinch_device PRIVATE
  "HWY_DISABLED_TARGETS=(~(HWY_AVX3|HWY_AVX2|HWY_NEON|HWY_EMU128|HWY_SCALAR))")
