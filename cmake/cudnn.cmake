# Defines cinch_sdpa, with cuDNN's attention if CINCH_HAS_CUDNN and otherwise without. It needs CUDAToolkit.
set(CINCH_CUDNN_FRONTEND ${PROJECT_SOURCE_DIR}/.cache/cudnn-frontend CACHE PATH
    "The folder that holds cudnn-frontend's include/, as made by scripts/fetch-cudnn-frontend")

function(cinch_find_cudnn)
  set(CINCH_HAS_CUDNN OFF PARENT_SCOPE)

  # Last of all, pip's copy, which has no libcudnn.so.
  set(pip_folders "")
  find_program(python python3 NO_CACHE)
  if(python)
    execute_process(COMMAND ${python} -c "import sys; print(*(p + '/nvidia/cudnn' for p in sys.path if p), sep=';')"
                    OUTPUT_VARIABLE pip_folders OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
  endif()
  set(roots ${CUDNN_ROOT} $ENV{CUDNN_ROOT})
  find_library(CUDNN_LIBRARY libcudnn.so.9
               HINTS ${roots} ${CUDAToolkit_LIBRARY_DIR} PATHS ${pip_folders} PATH_SUFFIXES lib lib64)
  if(CUDNN_LIBRARY)
    # The headers beside the library are the ones that match it.
    cmake_path(GET CUDNN_LIBRARY PARENT_PATH library_folder)
    cmake_path(GET library_folder PARENT_PATH prefix)
    find_path(CUDNN_INCLUDE_DIR cudnn_version.h HINTS ${prefix}/include ${roots} ${CUDAToolkit_INCLUDE_DIRS}
              PATH_SUFFIXES include)
  endif()
  if(CUDNN_LIBRARY AND CUDNN_INCLUDE_DIR)
    file(STRINGS ${CUDNN_INCLUDE_DIR}/cudnn_version.h version REGEX "^#define CUDNN_(MAJOR|MINOR|PATCHLEVEL) ")
    string(REGEX MATCHALL "[0-9]+" version "${version}")
    list(JOIN version . version)
  endif()

  if(NOT "${version}" MATCHES "^9\\.")
    set(missing "cuDNN 9 was not found. Set CUDNN_ROOT to the folder that holds its include/ and lib/")
  elseif(NOT CUDA_nvrtc_LIBRARY)
    set(missing "the CUDA toolkit lacks NVRTC")
  elseif(NOT EXISTS ${CINCH_CUDNN_FRONTEND}/include/cudnn_frontend.h)
    set(missing "${CINCH_CUDNN_FRONTEND} has no include/cudnn_frontend.h. Run scripts/fetch-cudnn-frontend")
  else()
    message(STATUS "cuDNN ${version}: ${CUDNN_LIBRARY}, with the frontend in ${CINCH_CUDNN_FRONTEND}")
    set(CINCH_HAS_CUDNN ON PARENT_SCOPE)
    set(CINCH_CUDNN_VERSION ${version} PARENT_SCOPE)
    return()
  endif()
  message(WARNING "GPU attention will take the slower path without cuDNN: ${missing}.")
endfunction()

cinch_find_cudnn()

if(CINCH_HAS_CUDNN)
  # The frontend calls NVRTC. It is linked by file, as CUDA::nvrtc brings in libcuda under some versions of CMake.
  add_library(cinch_sdpa STATIC device/cuda/cudnn_sdpa.cpp)
  target_link_libraries(cinch_sdpa PRIVATE ${CUDNN_LIBRARY} ${CUDA_nvrtc_LIBRARY})
  target_include_directories(cinch_sdpa SYSTEM PRIVATE ${CINCH_CUDNN_FRONTEND}/include ${CUDNN_INCLUDE_DIR})
  target_compile_definitions(cinch_sdpa PRIVATE CUDNN_FRONTEND_SKIP_JSON_LIB)
  # The frontend is large and only describes graphs: optimising or instrumenting it buys nothing but build time.
  target_compile_options(cinch_sdpa PRIVATE -O0 -g0 -fno-sanitize=all -ffunction-sections -fdata-sections)
  target_link_options(cinch_sdpa INTERFACE LINKER:--gc-sections)
else()
  add_library(cinch_sdpa STATIC device/cuda/no_sdpa.cpp)
endif()
target_link_libraries(cinch_sdpa PUBLIC cinch_core CUDA::cudart_static)
set_target_properties(cinch_sdpa PROPERTIES
  POSITION_INDEPENDENT_CODE ON CXX_VISIBILITY_PRESET hidden VISIBILITY_INLINES_HIDDEN ON)
