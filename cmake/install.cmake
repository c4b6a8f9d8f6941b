# The binary finds its presets, templates and GPU module beside itself, so all lie in one folder, and bin/ holds a
# relative link. Nothing installed names the prefix, and so the tree can be moved.
set(home lib/cinch)

install(TARGETS cinch RUNTIME DESTINATION ${home})
if(TARGET cinch_cuda)
  install(TARGETS cinch_cuda LIBRARY DESTINATION ${home})
endif()
install(DIRECTORY configs launch/templates DESTINATION ${home})
file(MAKE_DIRECTORY ${PROJECT_BINARY_DIR}/packaging)
file(CREATE_LINK ../${home}/cinch ${PROJECT_BINARY_DIR}/packaging/cinch SYMBOLIC)
install(FILES ${PROJECT_BINARY_DIR}/packaging/cinch DESTINATION bin)

add_custom_command(OUTPUT packaging/cinch.1 COMMAND cinch --man > packaging/cinch.1 DEPENDS cinch)
add_custom_target(man_page ALL DEPENDS packaging/cinch.1)
install(FILES ${PROJECT_BINARY_DIR}/packaging/cinch.1 DESTINATION share/man/man1)
install(FILES packaging/completion.bash DESTINATION share/bash-completion/completions RENAME cinch)
install(FILES README.md CHANGELOG.md DESTINATION share/doc/cinch)
install(DIRECTORY docs examples DESTINATION share/doc/cinch PATTERN *.py EXCLUDE PATTERN __pycache__ EXCLUDE)

# The library is train/ and all that it uses.
foreach(folder core device distributed io optim model parallel train)
  set_target_properties(cinch_${folder} PROPERTIES EXPORT_NAME ${folder})
  install(TARGETS cinch_${folder} EXPORT cinch-targets ARCHIVE DESTINATION ${home} INCLUDES DESTINATION include/cinch)
endforeach()
foreach(header core/box.h core/ensure.h core/error.h core/settings_tree.h device/tensor.h distributed/communicator.h
               distributed/world.h train/train.h)
  cmake_path(GET header PARENT_PATH folder)
  install(FILES ${header} DESTINATION include/cinch/${folder})
endforeach()
include(CMakePackageConfigHelpers)
write_basic_package_version_file(packaging/cinch-config-version.cmake COMPATIBILITY AnyNewerVersion)
install(EXPORT cinch-targets NAMESPACE cinch:: DESTINATION lib/cmake/cinch)
install(FILES packaging/cinch-config.cmake ${PROJECT_BINARY_DIR}/packaging/cinch-config-version.cmake
              cmake/dependencies.cmake DESTINATION lib/cmake/cinch)

set(CPACK_GENERATOR DEB)
set(CPACK_PACKAGE_CONTACT "The cinch project")
set(CPACK_PACKAGE_DESCRIPTION_SUMMARY "Trains language models whose layers differ in width")
set(CPACK_STRIP_FILES ON)
set(CPACK_DEBIAN_FILE_NAME DEB-DEFAULT)
set(CPACK_DEBIAN_PACKAGE_SECTION science)
set(CPACK_PRE_BUILD_SCRIPTS ${PROJECT_SOURCE_DIR}/packaging/debian-depends.cmake)
if(TARGET cinch_cuda AND NOT CINCH_ALL_GPUS)
  set(CPACK_PRE_BUILD_SCRIPTS ${PROJECT_SOURCE_DIR}/packaging/refuse-one-gpu.cmake)
endif()
include(CPack)
