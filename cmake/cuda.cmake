# The GPU module, libcinch_cuda.so: device/cuda and distributed/nccl. Without the toolkit, cinch builds for CPUs alone.
set(CINCH_CUDA AUTO CACHE STRING "Build the GPU module: ON, OFF, or AUTO if the toolkit and NCCL are found")
option(CINCH_ALL_GPUS "Compile kernels for every supported GPU architecture, rather than for one" ON)
set(CINCH_HAS_CUDA OFF)
if(NOT CINCH_CUDA)
  return()
endif()

include(CheckLanguage)
check_language(CUDA)
if(CMAKE_CUDA_COMPILER)
  find_package(CUDAToolkit 12.4 QUIET)
else()
  # Look again next time, after a `module load cuda`.
  unset(CMAKE_CUDA_COMPILER CACHE)
endif()
if(CUDAToolkit_FOUND)
  set(nccl_hints ${NCCL_ROOT} $ENV{NCCL_ROOT} $ENV{NCCL_HOME} ${CUDAToolkit_LIBRARY_DIR}/..)
  find_path(NCCL_INCLUDE_DIR nccl.h HINTS ${nccl_hints} PATH_SUFFIXES include)
  # NVIDIA's Python package has only the versioned name.
  find_library(NCCL_LIBRARY NAMES nccl libnccl.so.2 HINTS ${nccl_hints} PATH_SUFFIXES lib lib64)
endif()
if(NOT CUDAToolkit_FOUND OR NOT NCCL_INCLUDE_DIR OR NOT NCCL_LIBRARY)
  set(missing "the GPU module needs nvcc 12.4 or newer on the PATH, and NCCL (NCCL_ROOT names its folder)")
  if(NOT CINCH_CUDA STREQUAL "AUTO")
    message(FATAL_ERROR "CINCH_CUDA is on, but ${missing}")
  endif()
  message(NOTICE "Building for CPUs alone: ${missing}.")
  return()
endif()

set(CINCH_HAS_CUDA ON)

# The oldest GPU of this machine that both cinch and nvcc support. Without one, as on a login node, it is sm80.
function(cinch_local_architecture result)
  execute_process(COMMAND nvidia-smi --query-gpu=compute_cap --format=csv,noheader OUTPUT_VARIABLE present ERROR_QUIET)
  execute_process(COMMAND ${CMAKE_CUDA_COMPILER} --list-gpu-code OUTPUT_VARIABLE known)
  string(REGEX MATCHALL "[0-9]+\\.[0-9]\n" present "${present}")
  list(TRANSFORM present REPLACE "[.\n]" "")
  list(SORT present COMPARE NATURAL)
  foreach(architecture ${present} 80)
    if(architecture GREATER_EQUAL 80 AND known MATCHES "sm_${architecture}\n")
      set(${result} ${architecture} PARENT_SCOPE)
      return()
    endif()
  endforeach()
endfunction()

# The last architecture is also kept as PTX, which the driver compiles for later GPUs. Toolkits before 12.8 lack sm100.
if(DEFINED CMAKE_CUDA_ARCHITECTURES)
  message(STATUS "Building kernels for the architectures given: ${CMAKE_CUDA_ARCHITECTURES}")
elseif(NOT CINCH_ALL_GPUS)
  cinch_local_architecture(CMAKE_CUDA_ARCHITECTURES)
  if(CMAKE_CUDA_ARCHITECTURES GREATER 80)
    message(NOTICE "Building for sm${CMAKE_CUDA_ARCHITECTURES} and later GPUs; -DCINCH_ALL_GPUS=ON adds those from the A100 on.")
  endif()
elseif(CUDAToolkit_VERSION VERSION_LESS 12.8)
  set(CMAKE_CUDA_ARCHITECTURES 80-real 90)
else()
  set(CMAKE_CUDA_ARCHITECTURES 80-real 90-real 100)
endif()
enable_language(CUDA)
set(CMAKE_CUDA_FLAGS_RELEASE "-O2 -DNDEBUG")
set(CMAKE_CUDA_STANDARD 20)
set(CMAKE_CUDA_EXTENSIONS OFF)
# CMake before 3.25.2 does not know that nvcc has C++20.
set(CMAKE_CUDA20_STANDARD_COMPILE_OPTION -std=c++20)
include(${CMAKE_CURRENT_LIST_DIR}/cudnn.cmake)

file(GLOB CINCH_KERNEL_SOURCES CONFIGURE_DEPENDS device/cuda/*.cu)

# Compiled once, for this module and for the tests' emulated one.
file(GLOB host_sources CONFIGURE_DEPENDS device/cuda/*.cpp distributed/nccl/*.cpp)
list(FILTER host_sources EXCLUDE REGEX "_sdpa\\.cpp$")
add_library(cinch_gpu_host OBJECT ${host_sources})
cinch_one_unit(cinch_gpu_host)
target_link_libraries(cinch_gpu_host PUBLIC cinch_distributed)
target_include_directories(cinch_gpu_host SYSTEM PUBLIC ${CUDAToolkit_INCLUDE_DIRS} ${NCCL_INCLUDE_DIR})

# The sanitizers cannot follow code on a GPU, so their builds have only the emulated module.
if(NOT CINCH_SANITIZE)
  include(${CMAKE_CURRENT_LIST_DIR}/cutlass.cmake)
  cinch_module(cuda ${CINCH_KERNEL_SOURCES})
  # Never libcuda: the runtime finds the driver by itself.
  target_link_libraries(cinch_cuda PRIVATE cinch_gpu_host cinch_sdpa cinch_grouped_gemm CUDA::cudart_static CUDA::cublasLt ${NCCL_LIBRARY})
  # A kernel that spills registers, or keeps an array in local memory, fails the build.
  target_compile_options(cinch_cuda PRIVATE
    "$<$<COMPILE_LANGUAGE:CUDA>:-Xptxas=--warn-on-spills,--warn-on-local-memory-usage$<$<BOOL:${CINCH_WERROR}>:,--warning-as-error>>")
endif()
