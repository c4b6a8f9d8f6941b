add_executable(cinch checkpoints.cpp commands.cpp main.cpp plan.cpp)
target_link_libraries(cinch PRIVATE cinch_analysis CLI11::CLI11)
target_compile_definitions(cinch PRIVATE CINCH_VERSION="${PROJECT_VERSION}")
set_target_properties(cinch PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})

# The binary finds its presets in a folder beside it.
if(NOT PROJECT_BINARY_DIR STREQUAL PROJECT_SOURCE_DIR)
  file(RELATIVE_PATH presets ${PROJECT_BINARY_DIR} ${PROJECT_SOURCE_DIR}/configs)
  file(CREATE_LINK ${presets} ${PROJECT_BINARY_DIR}/configs SYMBOLIC)
endif()
