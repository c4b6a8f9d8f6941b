cinch_library(tools
  USES cinch_inference cinch_launch
  PRIVATE Boost::headers Eigen3::Eigen nlohmann_json::nlohmann_json OpenMP::OpenMP_CXX)

# The binary holds the modelling files, as pairs of a name and a text.
file(GLOB python_files CONFIGURE_DEPENDS convert/pytorch/*.py)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${python_files})
set(modeling "")
foreach(path ${python_files})
  cmake_path(GET path FILENAME name)
  file(READ ${path} text)
  string(APPEND modeling "{\"${name}\", R\"python(${text})python\"},\n")
endforeach()
file(CONFIGURE OUTPUT modeling_files.inc CONTENT "@modeling@" @ONLY)
target_include_directories(cinch_tools PRIVATE ${CMAKE_CURRENT_BINARY_DIR})
