find_package(GTest REQUIRED)

add_library(test_support STATIC)
cinch_sources(test_support ONLY ^support/)
target_link_libraries(test_support PUBLIC cinch_inference GTest::gtest)
target_compile_definitions(test_support PUBLIC CINCH_SOURCE_DIR="${PROJECT_SOURCE_DIR}")

# The references in test_support do the arithmetic. Optimising the tests' own code further costs more than it saves.
function(cinch_test_program name)
  add_executable(${name} ${ARGN})
  target_compile_options(${name} PRIVATE -O1)
  target_link_libraries(${name} PRIVATE test_support)
endfunction()

# Any other *_test.cpp is a unit test.
set(layout_sources "^parallel/(.*layouts_test|documents_test|on_ranks)")
cinch_test_program(unit_tests)
cinch_sources(unit_tests ONLY _test.cpp$ EXCEPT "${layout_sources}|^(cudnn|emulator|gpu)/|allocation_test")
target_link_libraries(unit_tests PRIVATE cinch_tools GTest::gtest_main nlohmann_json::nlohmann_json)
if(CINCH_SANITIZE)
  # These repeat the same code on many inputs, which takes minutes there.
  set(slow_units :Sliding.T*:Search.ThePresets*:Search.NoPlan*:Search.FindsThe*:Search.Plain*:Search.Less*:Search.Experts*:Memory.ARefusal*:Program.EveryDrawn*)
  set(fewer_layouts --gtest_filter=-*EveryScheduleTakes*:*Search*)
endif()
add_test(NAME unit COMMAND unit_tests --gtest_brief=1 --gtest_filter=-Grow.*${slow_units})
add_test(NAME grow COMMAND unit_tests --gtest_brief=1 --gtest_filter=Grow.*)
set_property(TEST unit grow PROPERTY ENVIRONMENT LSAN_OPTIONS=suppressions=${CMAKE_CURRENT_SOURCE_DIR}/support/leaks.txt)
set_property(TEST grow APPEND PROPERTY ENVIRONMENT OMP_NUM_THREADS=1)

# scripts/fuzz builds these. They are listed here for clang-tidy.
add_library(fuzz_targets OBJECT EXCLUDE_FROM_ALL)
cinch_sources(fuzz_targets ONLY ^fuzz/)
target_link_libraries(fuzz_targets PRIVATE cinch_tools nlohmann_json::nlohmann_json)

# On its own, because it replaces operator new.
cinch_test_program(allocation_tests train/allocation_test.cpp)
target_link_libraries(allocation_tests PRIVATE GTest::gtest_main)
add_test(NAME allocation COMMAND allocation_tests --gtest_brief=1)

# One job runs every layout on its first ranks: starting a job costs more than a test.
cinch_test_program(layout_tests)
cinch_sources(layout_tests ONLY ${layout_sources})
target_link_libraries(layout_tests PRIVATE MPI::MPI_CXX)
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
cinch_test_program(gpu_tests)
cinch_sources(gpu_tests ONLY ^gpu/.*_test.cpp$)
target_link_libraries(gpu_tests PRIVATE GTest::gtest_main ${CMAKE_DL_LIBS})

set(cpu_bf16_tests gpu_tests --gtest_brief=1 --gtest_filter=*GpuOps*/2:*GpuOps*/3:GpuTraining.*)
add_test(NAME bf16 COMMAND ${cpu_bf16_tests})
set_tests_properties(bf16 PROPERTIES ENVIRONMENT CINCH_TEST_DEVICE=cpu)

# The tests above run the CPU's kernels in this machine's best instruction set, and these in each lesser one.
file(STRINGS /proc/cpuinfo cpu_flags REGEX "^flags" LIMIT_COUNT 1)
set(instruction_sets AVX512_CORE AVX2 SSE41)
set(flags_of_the_next_better avx512_bf16 avx512f avx2)
foreach(isa better IN ZIP_LISTS instruction_sets flags_of_the_next_better)
  if(cpu_flags MATCHES " ${better}")
    add_test(NAME ops_${isa} COMMAND unit_tests --gtest_brief=1 --gtest_filter=Threads/*)
    add_test(NAME bf16_${isa} COMMAND ${cpu_bf16_tests})
    cinch_layout_test(layouts_${isa} --gtest_filter=Layouts.Drawn*)
    set_property(TEST ops_${isa} bf16_${isa} layouts_${isa} APPEND PROPERTY ENVIRONMENT DNNL_MAX_CPU_ISA=${isa} CINCH_TEST_DEVICE=cpu)
  endif()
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
