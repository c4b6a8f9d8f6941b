cinch_library(device EXCEPT ^cuda/ USES cinch_core PRIVATE found::dnnl found::hwy OpenMP::OpenMP_CXX)
# Highway includes a kernel's source again for each instruction set, so each such source is a unit of its own.
get_target_property(sources cinch_device SOURCES)
foreach(source ${sources})
  file(STRINGS ${source} includes_itself REGEX "^#define HWY_TARGET_INCLUDE")
  if(includes_itself)
    set_source_files_properties(${source} PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
  endif()
endforeach()

# The kernels are built for AVX-512, AVX2 and the baseline, or for NEON. The other x86 targets would add only build
# time, and tiles need a vector length that is known when compiling, which rules out SVE and RVV.
target_compile_definitions(cinch_device PRIVATE
  "HWY_DISABLED_TARGETS=(~(HWY_AVX3|HWY_AVX2|HWY_NEON|HWY_EMU128|HWY_SCALAR))")
