cinch_library(launch USES cinch_train PRIVATE Boost::headers)

# The binary finds the templates of job scripts in a folder beside it.
file(RELATIVE_PATH templates ${PROJECT_BINARY_DIR} ${CMAKE_CURRENT_SOURCE_DIR}/templates)
file(CREATE_LINK ${templates} ${PROJECT_BINARY_DIR}/templates SYMBOLIC)
