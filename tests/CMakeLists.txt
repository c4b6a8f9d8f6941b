find_package(GTest REQUIRED)

add_library(test_support STATIC
  support/designs.cpp support/files.cpp support/muon.cpp support/oracle.cpp support/passes.cpp
  support/reference_designs.cpp support/reference_model.cpp support/runs.cpp support/transfer.cpp)
target_link_libraries(test_support PUBLIC cinch_inference GTest::gtest)
target_compile_definitions(test_support PUBLIC CINCH_SOURCE_DIR="${PROJECT_SOURCE_DIR}")

add_executable(unit_tests
  core/random_test.cpp core/settings_test.cpp core/table_test.cpp
  device/control_groups_test.cpp device/cpu_test.cpp device/experts_test.cpp device/pointwise_test.cpp
  distributed/monitor_test.cpp
  io/checkpoint_test.cpp io/tokenizer_test.cpp io/tokens_test.cpp
  model/cache_test.cpp model/designs_test.cpp model/model_test.cpp model/sliding_test.cpp
  optim/optimizer_test.cpp optim/schedule_test.cpp
  parallel/machine_test.cpp parallel/partition_test.cpp parallel/plan_test.cpp parallel/program_test.cpp
  parallel/schedule_test.cpp parallel/search_test.cpp
  train/loop_test.cpp)
target_link_libraries(unit_tests PRIVATE cinch_tools test_support GTest::gtest_main nlohmann_json::nlohmann_json)
if(CINCH_SANITIZE)
  # These repeat the same code on many inputs, which takes minutes there.
  set(fewer_units --gtest_filter=-Sliding.T*:Search.ThePresets*:Search.NoLayout*:Search.Plain*:Search.Less*:Search.Experts*:Memory.ARefusal*:Program.EveryDrawn*)
  set(fewer_layouts --gtest_filter=-*EveryScheduleTakes*:*Search*)
endif()
add_test(NAME unit COMMAND unit_tests --gtest_brief=1 ${fewer_units})
set_tests_properties(unit PROPERTIES ENVIRONMENT LSAN_OPTIONS=suppressions=${CMAKE_CURRENT_SOURCE_DIR}/support/leaks.txt)

# scripts/fuzz builds these. They are listed here for clang-tidy.
add_library(fuzz_targets OBJECT EXCLUDE_FROM_ALL fuzz/fuzz.cpp fuzz/settings.cpp fuzz/text.cpp fuzz/tokens.cpp
  fuzz/weights.cpp)
target_link_libraries(fuzz_targets PRIVATE cinch_tools nlohmann_json::nlohmann_json)

# On its own, because it replaces operator new.
add_executable(allocation_tests train/allocation_test.cpp)
target_link_libraries(allocation_tests PRIVATE test_support GTest::gtest_main)
add_test(NAME allocation COMMAND allocation_tests --gtest_brief=1)

add_executable(grow_tests tools/grow/grow_test.cpp)
target_link_libraries(grow_tests PRIVATE cinch_tools GTest::gtest_main)
add_test(NAME grow COMMAND grow_tests --gtest_brief=1)
set_tests_properties(grow PROPERTIES
  ENVIRONMENT "OMP_NUM_THREADS=1;LSAN_OPTIONS=suppressions=${CMAKE_CURRENT_SOURCE_DIR}/support/leaks.txt")

# One job runs every layout on its first ranks: starting a job costs more than a test.
add_executable(layout_tests
  parallel/design_layouts_test.cpp parallel/documents_test.cpp parallel/expert_layouts_test.cpp
  parallel/layouts_test.cpp parallel/muon_layouts_test.cpp parallel/on_ranks.cpp)
target_link_libraries(layout_tests PRIVATE test_support)
function(cinch_layout_test name)
  add_test(NAME ${name}
    COMMAND bash -c "source \"$0\" && exec \"$@\"" ${PROJECT_SOURCE_DIR}/scripts/mpi-environment
            ${MPIEXEC_EXECUTABLE} ${MPIEXEC_NUMPROC_FLAG} 8 $<TARGET_FILE:layout_tests> --gtest_brief=1 ${ARGN})
  # MPI libraries keep memory until exit.
  set_tests_properties(${name} PROPERTIES
    TIMEOUT 900 ENVIRONMENT "ASAN_OPTIONS=detect_leaks=0;OMPI_MCA_mpi_yield_when_idle=1")
endfunction()
cinch_layout_test(layouts ${fewer_layouts})

# They hold the device that CINCH_TEST_DEVICE names (cpu, emulated or cuda) to the CPU in f32.
add_executable(gpu_tests gpu/attention_test.cpp gpu/experts_test.cpp gpu/ops_test.cpp gpu/training_test.cpp)
target_link_libraries(gpu_tests PRIVATE test_support GTest::gtest_main ${CMAKE_DL_LIBS})

# The CPU's kernels under each instruction set. One that the machine lacks repeats its best.
foreach(isa ALL AVX512_CORE AVX2 SSE41)
  add_test(NAME ops_${isa} COMMAND unit_tests --gtest_brief=1 --gtest_filter=Threads/*)
  add_test(NAME bf16_${isa} COMMAND gpu_tests --gtest_brief=1 --gtest_filter=*GpuOps*/2:*GpuOps*/3:GpuTraining.*)
  cinch_layout_test(layouts_${isa} --gtest_filter=Layouts.Drawn*)
  set_property(TEST ops_${isa} bf16_${isa} layouts_${isa} APPEND PROPERTY ENVIRONMENT DNNL_MAX_CPU_ISA=${isa} CINCH_TEST_DEVICE=cpu)
endforeach()

if(CINCH_HAS_CUDA)
  add_subdirectory(emulator)
  add_subdirectory(gpu)
  if(CINCH_HAS_CUDNN AND NOT CINCH_SANITIZE)
    add_subdirectory(cudnn)
  endif()
else()
  message(NOTICE "Leaving out the tests of the GPU back end: its emulator needs the CUDA toolkit's headers.")
endif()
