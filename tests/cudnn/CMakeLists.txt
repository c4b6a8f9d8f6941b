# Building plans with no GPU takes device properties from JSON, and the names in the toolkit's stub of the driver.
find_file(CINCH_DRIVER_STUB libcuda.so PATHS ${CUDAToolkit_LIBRARY_DIR}/stubs NO_DEFAULT_PATH)
if(CINCH_CUDNN_VERSION VERSION_LESS 9.19 OR NOT CINCH_DRIVER_STUB)
  message(STATUS "Leaving out the cudnn_plans test, which needs cuDNN 9.19 and the toolkit's stubs/libcuda.so")
  return()
endif()

set(aliases ${CMAKE_CURRENT_BINARY_DIR}/fake_driver.ld)
add_custom_command(OUTPUT ${aliases}
  COMMAND ${CMAKE_COMMAND} -DNM=${CMAKE_NM} -DSTUB=${CINCH_DRIVER_STUB} -DOUTPUT=${aliases}
          -P ${CMAKE_CURRENT_SOURCE_DIR}/fake_driver.cmake
  DEPENDS fake_driver.cmake ${CINCH_DRIVER_STUB}
  VERBATIM)
# Once the test has loaded it by path, its soname makes it the answer to cuDNN's request for the driver.
add_library(fake_driver MODULE fake_driver.cpp ${aliases})
target_link_options(fake_driver PRIVATE ${aliases} LINKER:-soname,libcuda.so.1)
set_target_properties(fake_driver PROPERTIES LINK_DEPENDS ${aliases})

add_executable(cudnn_tests plans_test.cpp)
add_dependencies(cudnn_tests fake_driver)
target_compile_definitions(cudnn_tests PRIVATE CINCH_FAKE_DRIVER="$<TARGET_FILE:fake_driver>")
target_include_directories(cudnn_tests SYSTEM PRIVATE ${CUDNN_INCLUDE_DIR})
target_link_libraries(cudnn_tests PRIVATE cinch_sdpa GTest::gtest_main ${CUDNN_LIBRARY} ${CMAKE_DL_LIBS})
target_link_options(cudnn_tests PRIVATE
  LINKER:--wrap=cudnnBackendExecute,--wrap=cudnnBackendFinalize,--wrap=cudnnBackendSetAttribute,--wrap=cudnnGetStream)

add_test(NAME cudnn_plans COMMAND cudnn_tests --gtest_brief=1)
# cuDNN keeps memory until exit. The time limit allows for CINCH_ALL_PLANS=1.
set_tests_properties(cudnn_plans PROPERTIES ENVIRONMENT ASAN_OPTIONS=detect_leaks=0 TIMEOUT 1800)
