# Defines cinch_grouped_gemm, with CUTLASS's kernels if its headers are there and otherwise without. It needs CUDA.
set(CINCH_CUTLASS ${PROJECT_SOURCE_DIR}/.cache/cutlass CACHE PATH
    "The folder that holds CUTLASS's include/, as made by scripts/fetch-cutlass")

add_library(cinch_grouped_gemm STATIC device/cuda/cutlass/choice.cpp)
target_link_libraries(cinch_grouped_gemm PUBLIC cinch_core CUDA::cudart_static)
if(NOT EXISTS ${CINCH_CUTLASS}/include/cutlass/cutlass.h)
  message(WARNING "Experts on a GPU will take the slower path without CUTLASS: ${CINCH_CUTLASS} has no "
                  "include/cutlass/cutlass.h. Run scripts/fetch-cutlass.")
  return()
endif()

# These kernels cannot be compiled from PTX at first use. So the H100's are there even in a build for sm80, as on a
# login node.
set(architectures 80 90a)
if(CMAKE_CUDA_ARCHITECTURES MATCHES "(^|;)(100|all)" AND CUDAToolkit_VERSION VERSION_GREATER_EQUAL 12.8)
  list(APPEND architectures 100a)
endif()
foreach(architecture ${architectures})
  string(REPLACE a "" sm ${architecture})
  add_library(cinch_cutlass_${sm} OBJECT device/cuda/cutlass/grouped_gemm.cu)
  set_target_properties(cinch_cutlass_${sm} PROPERTIES CUDA_ARCHITECTURES ${architecture}-real)
  target_include_directories(cinch_cutlass_${sm} PRIVATE ${PROJECT_SOURCE_DIR})
  target_include_directories(cinch_cutlass_${sm} SYSTEM PRIVATE ${CINCH_CUTLASS}/include)
  # In any build: an assertion would serialize the tensor cores' instructions.
  target_compile_definitions(cinch_cutlass_${sm} PRIVATE CINCH_SM=${sm} NDEBUG)
  target_compile_options(cinch_cutlass_${sm} PRIVATE --expt-relaxed-constexpr -Xcompiler=-fno-strict-aliasing)
  target_sources(cinch_grouped_gemm PRIVATE $<TARGET_OBJECTS:cinch_cutlass_${sm}>)
  target_compile_definitions(cinch_grouped_gemm PRIVATE CINCH_CUTLASS_${sm})
endforeach()
