add_executable(cinch)
cinch_sources(cinch)
target_link_libraries(cinch PRIVATE cinch_tools CLI11::CLI11 nlohmann_json::nlohmann_json)
target_compile_definitions(cinch PRIVATE CINCH_VERSION="${PROJECT_VERSION}")
set_target_properties(cinch PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})

# The binary finds its presets in a folder beside it.
if(NOT PROJECT_BINARY_DIR STREQUAL PROJECT_SOURCE_DIR)
  file(RELATIVE_PATH presets ${PROJECT_BINARY_DIR} ${PROJECT_SOURCE_DIR}/configs)
  file(CREATE_LINK ${presets} ${PROJECT_BINARY_DIR}/configs SYMBOLIC)
endif()
