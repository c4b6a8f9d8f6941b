# What the library needs. It is installed too, for find_package(cinch).
find_package(fmt 9 REQUIRED)
# There <fmt/core.h> has fmt::format only on request.
if(fmt_VERSION VERSION_GREATER_EQUAL 12)
  set_property(TARGET fmt::fmt APPEND PROPERTY INTERFACE_COMPILE_DEFINITIONS FMT_DEPRECATED_HEAVY_CORE)
endif()
find_package(nlohmann_json 3.10 REQUIRED)
find_package(Boost 1.74 REQUIRED CONFIG)
find_package(Threads REQUIRED)
find_package(OpenMP REQUIRED COMPONENTS CXX)
find_package(HDF5 1.10.7 REQUIRED COMPONENTS C)
set(MPI_CXX_SKIP_MPICXX ON)
find_package(MPI 3 REQUIRED COMPONENTS CXX)

# These are found by file: their CMake packages are missing, differently named or (oneDNN's) in need of OpenCL,
# depending on the distribution.
function(cinch_find_library name header)
  find_path(${name}_INCLUDE_DIR ${header} REQUIRED)
  find_library(${name}_LIBRARY ${name} REQUIRED)
  add_library(found::${name} UNKNOWN IMPORTED)
  set_target_properties(found::${name} PROPERTIES
    IMPORTED_LOCATION ${${name}_LIBRARY} INTERFACE_INCLUDE_DIRECTORIES ${${name}_INCLUDE_DIR})
endfunction()

cinch_find_library(dnnl dnnl.h)
cinch_find_library(hwy hwy/highway.h)
cinch_find_library(xxhash xxhash.h)
cinch_find_library(yaml yaml.h)
cinch_find_library(pcre2-8 pcre2.h)
cinch_find_library(simdjson simdjson.h)
cinch_find_library(utf8proc utf8proc.h)
cinch_find_library(z zlib.h)
cinch_find_library(zstd zstd.h)

find_path(utfcpp_INCLUDE_DIR utf8.h PATH_SUFFIXES utf8cpp REQUIRED)
add_library(found::utfcpp INTERFACE IMPORTED)
set_target_properties(found::utfcpp PROPERTIES INTERFACE_INCLUDE_DIRECTORIES ${utfcpp_INCLUDE_DIR})
