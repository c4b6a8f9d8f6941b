find_package(Boost REQUIRED CONFIG COMPONENTS context)

# Stand-ins for the CUDA runtime, cuBLASLt, cuDNN and NCCL. They take the real headers, and none of the libraries.
add_library(emulator OBJECT)
cinch_sources(emulator EXCEPT _test.cpp$)
target_include_directories(emulator SYSTEM PUBLIC ${CUDAToolkit_INCLUDE_DIRS})
target_link_libraries(emulator PUBLIC cinch_core MPI::MPI_CXX Boost::context)

# Has the host compiler build the .cu sources that the target has so far. A GPU faults on a misaligned access, so
# that check is on in every build.
function(cinch_emulate_kernels target)
  get_target_property(sources ${target} SOURCES)
  get_target_property(folder ${target} SOURCE_DIR)
  list(FILTER sources INCLUDE REGEX "\\.cu$")
  list(TRANSFORM sources PREPEND ${folder}/ REGEX "^[^/]")
  set(options -include ${CMAKE_CURRENT_FUNCTION_LIST_DIR}/cuda_language.h -fsanitize=alignment
              -fno-sanitize-recover=all -fno-strict-aliasing -Wno-unknown-pragmas)
  set_source_files_properties(${sources} TARGET_DIRECTORY ${target}
    PROPERTIES LANGUAGE CXX COMPILE_OPTIONS "${options}")
  target_link_options(${target} PUBLIC -fsanitize=alignment)
endfunction()

add_executable(emulator_tests kernels_test.cu libraries_test.cpp runtime_test.cpp)
cinch_emulate_kernels(emulator_tests)
cinch_one_unit(emulator_tests)
target_link_libraries(emulator_tests PRIVATE emulator GTest::gtest_main)
add_test(NAME emulator COMMAND emulator_tests --gtest_brief=1)

add_executable(emulator_rank_tests nccl_test.cpp)
target_link_libraries(emulator_rank_tests PRIVATE emulator GTest::gtest)

# A fault ends the whole job, so each has a job of its own, which passes by printing the report given after the filter.
function(cinch_emulator_rank_test name filter)
  add_test(NAME ${name}
    COMMAND bash -c "source \"$0\" && exec \"$@\"" ${PROJECT_SOURCE_DIR}/scripts/mpi-environment ${MPIEXEC_EXECUTABLE}
            ${MPIEXEC_NUMPROC_FLAG} 2 $<TARGET_FILE:emulator_rank_tests> --gtest_brief=1 --gtest_filter=${filter})
  set_tests_properties(${name} PROPERTIES ENVIRONMENT ASAN_OPTIONS=detect_leaks=0 TIMEOUT 120)
  if(ARGN)
    set_tests_properties(${name} PROPERTIES PASS_REGULAR_EXPRESSION "emulated device: ${ARGN}")
  endif()
endfunction()

cinch_emulator_rank_test(emulator_nccl Nccl.*)
cinch_emulator_rank_test(emulator_nccl_deadlock NcclFault.BothSendFirst "deadlock: .*ncclSend")
cinch_emulator_rank_test(emulator_nccl_mismatch NcclFault.CountsDiffer "mismatch: ncclRecv.3 f32.*ncclSend.4 f32")
cinch_emulator_rank_test(emulator_nccl_late_link NcclFault.ALinkIsFirstUsedBehindATransfer "the first use of an NCCL link")
cinch_emulator_rank_test(emulator_nccl_two_streams NcclFault.ACommunicatorTakesTwoStreams "one communicator on two")
