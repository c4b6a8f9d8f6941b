cinch_library(tools
  USES cinch_inference cinch_launch
  PRIVATE Boost::headers Eigen3::Eigen nlohmann_json::nlohmann_json OpenMP::OpenMP_CXX)

# The binary holds the modelling file as a string.
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS convert/modeling_cinch.py)
file(READ convert/modeling_cinch.py modeling)
file(CONFIGURE OUTPUT modeling_cinch.inc CONTENT "R\"python(@modeling@)python\"\n" @ONLY)
target_include_directories(cinch_tools PRIVATE ${CMAKE_CURRENT_BINARY_DIR})
