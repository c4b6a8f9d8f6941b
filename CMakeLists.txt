cmake_minimum_required(VERSION 3.22)
project(cinch VERSION 0.1.0 LANGUAGES C CXX)

option(CINCH_TESTS "Build the tests" OFF)
option(CINCH_SANITIZE "Build with the address and undefined-behaviour sanitizers" OFF)
option(CINCH_UNITY "Compile each folder's sources as one unit, which takes a fraction of the time" ON)
option(CINCH_WERROR "Treat compiler warnings as errors" OFF)

include(cmake/compiler.cmake)
include(cmake/dependencies.cmake)
find_package(CLI11 2 REQUIRED)
find_package(Eigen3 3.4 REQUIRED NO_MODULE)

# One target per folder. Each may use only those before it.
foreach(folder core device distributed io optim model parallel train inference launch tools cli)
  add_subdirectory(${folder})
endforeach()
include(cmake/arrow.cmake)
include(cmake/cuda.cmake)
include(cmake/install.cmake)

if(CINCH_TESTS)
  enable_testing()
  add_subdirectory(tests)
endif()
