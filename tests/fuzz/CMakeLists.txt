# A project of its own, since libFuzzer needs clang. scripts/fuzz builds and runs it.
cmake_minimum_required(VERSION 3.22)
project(cinch_fuzz LANGUAGES CXX)

get_filename_component(root ../.. ABSOLUTE)
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)

set(sanitizers -fsanitize=fuzzer,address,undefined -fno-sanitize-recover=all)
add_compile_options(-O1 -gline-tables-only -D_GLIBCXX_ASSERTIONS ${sanitizers})
add_link_options(${sanitizers})
include_directories(${root})

# An archive, so that what no target uses is not linked, and needs no MPI or HDF5.
set(sources core/* io/file/* io/data/* io/tokenizer/* io/checkpoint/manifest io/checkpoint/safetensors
            train/tasks/record_template train/tasks/task tools/prepare/batcher tools/prepare/documents)
list(TRANSFORM sources REPLACE "(.+)" "${root}/\\1.cpp")
file(GLOB_RECURSE sources CONFIGURE_DEPENDS ${sources})
add_library(parsers STATIC ${sources})

add_executable(fuzz fuzz.cpp settings.cpp text.cpp tokens.cpp weights.cpp)
target_link_libraries(fuzz PRIVATE parsers fmt pcre2-8 simdjson utf8proc xxhash yaml z zstd ${CMAKE_DL_LIBS})
set_source_files_properties(${root}/io/file/files.cpp PROPERTIES
  COMPILE_DEFINITIONS "mmap=fuzz_mmap;munmap=fuzz_munmap;madvise=fuzz_madvise")
