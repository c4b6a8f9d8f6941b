# The Parquet module, libcinch_parquet.so: io/parquet over Apache Arrow. Only a command that reads Parquet loads it.
set(CINCH_ARROW ${PROJECT_SOURCE_DIR}/.cache/arrow CACHE PATH
    "The folder that holds Apache Arrow's include/ and libraries, as made by scripts/fetch-arrow")

file(GLOB CINCH_ARROW_LIBRARIES CONFIGURE_DEPENDS ${CINCH_ARROW}/libarrow.so.* ${CINCH_ARROW}/libparquet.so.*)
if(NOT CINCH_ARROW_LIBRARIES OR NOT EXISTS ${CINCH_ARROW}/include/parquet/arrow/reader.h)
  message(NOTICE "Going on without Parquet: ${CINCH_ARROW} does not hold Apache Arrow. Run scripts/fetch-arrow.")
  return()
endif()

file(GLOB sources CONFIGURE_DEPENDS io/parquet/*.cpp)
cinch_module(parquet ${sources})
cinch_one_unit(cinch_parquet)
target_include_directories(cinch_parquet SYSTEM PRIVATE ${CINCH_ARROW}/include)
target_link_libraries(cinch_parquet PRIVATE cinch_core found::simdjson nlohmann_json::nlohmann_json ${CINCH_ARROW_LIBRARIES})
# An installed tree has its own copy of Arrow.
set_target_properties(cinch_parquet PROPERTIES INSTALL_RPATH "$ORIGIN/arrow;${CMAKE_INSTALL_RPATH}")
add_dependencies(cinch cinch_parquet)
