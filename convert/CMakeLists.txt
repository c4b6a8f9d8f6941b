cinch_library(convert
  SOURCES export.cpp export_config.cpp export_tokens.cpp foreign_config.cpp hf_config.cpp hf_weights.cpp import.cpp lm_engine.cpp
          new_folder.cpp weights.cpp
  USES cinch_analysis
  PRIVATE nlohmann_json::nlohmann_json)

# The binary holds the modelling file as a string.
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS modeling_cinch.py)
file(READ modeling_cinch.py modeling)
file(CONFIGURE OUTPUT modeling_cinch.inc CONTENT "R\"python(@modeling@)python\"\n" @ONLY)
target_include_directories(cinch_convert PRIVATE ${CMAKE_CURRENT_BINARY_DIR})
