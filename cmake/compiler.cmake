if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "" FORCE)
endif()
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
# -O3 makes only the build slower: the kernels are vectorised by hand.
set(CMAKE_CXX_FLAGS_RELEASE "-O2 -DNDEBUG")

if(CMAKE_CXX_COMPILER_ID STREQUAL "GNU" AND CMAKE_CXX_COMPILER_VERSION VERSION_LESS 12)
  message(FATAL_ERROR "cinch needs g++ 12 or newer, and this is ${CMAKE_CXX_COMPILER_VERSION}. Set CXX to a newer one.")
endif()

# Not for nvcc.
function(cinch_cxx_options)
  add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:${ARGN}>")
endfunction()

# Designated initialisers leave fields at their defaults on purpose.
cinch_cxx_options(-Wall -Wextra -Wno-missing-field-initializers)
if(CMAKE_CXX_COMPILER_ID STREQUAL "GNU")
  # g++ 12 reports an impossible overlap in `"text" + std::string`.
  cinch_cxx_options(-Wno-restrict)
  # Position-independent code may then still inline.
  cinch_cxx_options(-fno-semantic-interposition)
endif()
if(CINCH_WERROR)
  cinch_cxx_options(-Werror)
endif()
if(CINCH_SANITIZE)
  set(CMAKE_CXX_FLAGS_RELEASE "-O1 -g1")
  cinch_cxx_options(-fsanitize=address,undefined -fno-sanitize-recover=all -D_GLIBCXX_ASSERTIONS
                      -Wno-maybe-uninitialized)
  add_link_options(-fsanitize=address,undefined)
endif()

# Gives a target the sources in and under the current folder whose paths match ONLY and not EXCEPT, both of which are
# optional. The sources of one folder compile as one unit, so their private names must differ.
function(cinch_sources target)
  cmake_parse_arguments(ARG "" "ONLY;EXCEPT" "" ${ARGN})
  file(GLOB_RECURSE sources CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR} *.cpp)
  if(ARG_ONLY)
    list(FILTER sources INCLUDE REGEX ${ARG_ONLY})
  endif()
  if(ARG_EXCEPT)
    list(FILTER sources EXCLUDE REGEX ${ARG_EXCEPT})
  endif()
  foreach(source ${sources})
    cmake_path(GET source PARENT_PATH folder)
    string(MAKE_C_IDENTIFIER "${target}_${folder}" group)
    set_source_files_properties(${source} PROPERTIES UNITY_GROUP ${group})
  endforeach()
  target_sources(${target} PRIVATE ${sources})
  set_target_properties(${target} PROPERTIES UNITY_BUILD ${CINCH_UNITY} UNITY_BUILD_MODE GROUP)
endfunction()

# Compiles all the C++ sources of a target as one unit, whatever their folders.
function(cinch_one_unit target)
  set_target_properties(${target} PROPERTIES UNITY_BUILD ${CINCH_UNITY} UNITY_BUILD_BATCH_SIZE 0)
endfunction()

# The current folder as cinch_NAME.
# cinch_library(NAME [EXCEPT regex] USES <what its headers need> PRIVATE <what only its sources need>)
function(cinch_library name)
  cmake_parse_arguments(ARG "" "" "USES;PRIVATE" ${ARGN})
  add_library(cinch_${name} STATIC)
  cinch_sources(cinch_${name} ${ARG_UNPARSED_ARGUMENTS})
  target_include_directories(cinch_${name} PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}>)
  target_link_libraries(cinch_${name} PUBLIC ${ARG_USES} PRIVATE ${ARG_PRIVATE})
endfunction()

# A module keeps its symbols to itself, has none undefined, and lies beside the program.
function(cinch_module name)
  add_library(cinch_${name} MODULE ${ARGN})
  target_link_options(cinch_${name} PRIVATE LINKER:-soname,libcinch_${name}.so,--exclude-libs,ALL,-Bsymbolic,--gc-sections,--as-needed,--no-undefined)
  set_target_properties(cinch_${name} PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR} LINKER_LANGUAGE CXX)
endfunction()
