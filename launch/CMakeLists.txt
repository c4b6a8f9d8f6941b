add_executable(cinch
  analyze.cpp checkpoints.cpp commands.cpp convert.cpp data.cpp data_flags.cpp eval.cpp generate.cpp main.cpp manual.cpp
  output.cpp plan.cpp prompt.cpp report.cpp shape.cpp tasks.cpp whole_text.cpp
  job.cpp job_flags.cpp job_quoting.cpp job_template.cpp job_values.cpp
  sweep.cpp sweep_check.cpp sweep_file.cpp sweep_flags.cpp sweep_grid.cpp sweep_local.cpp sweep_slurm.cpp)
target_link_libraries(cinch PRIVATE cinch_convert cinch_grow CLI11::CLI11 nlohmann_json::nlohmann_json
  cinch_criticality cinch_depth)
target_compile_definitions(cinch PRIVATE CINCH_VERSION="${PROJECT_VERSION}")
set_target_properties(cinch PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})

# The binary finds its presets in a folder beside it.
if(NOT PROJECT_BINARY_DIR STREQUAL PROJECT_SOURCE_DIR)
  file(RELATIVE_PATH presets ${PROJECT_BINARY_DIR} ${PROJECT_SOURCE_DIR}/configs)
  file(CREATE_LINK ${presets} ${PROJECT_BINARY_DIR}/configs SYMBOLIC)
endif()

# Likewise the templates of job scripts.
file(RELATIVE_PATH templates ${PROJECT_BINARY_DIR} ${CMAKE_CURRENT_SOURCE_DIR}/templates)
file(CREATE_LINK ${templates} ${PROJECT_BINARY_DIR}/templates SYMBOLIC)
