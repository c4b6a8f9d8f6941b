# `device: emulated`: the GPU module's own sources on the stand-ins. It is never installed.
cinch_module(emulated ${CINCH_KERNEL_SOURCES})
cinch_emulate_kernels(cinch_emulated)
target_link_libraries(cinch_emulated PRIVATE cinch_gpu_host emulator)

add_library(gpu_optimizer_tests OBJECT ../optim/optimizer_test.cpp)
target_compile_definitions(gpu_optimizer_tests PRIVATE CINCH_ON_GPU)
target_compile_options(gpu_optimizer_tests PRIVATE -O1)
target_link_libraries(gpu_optimizer_tests PRIVATE test_support)
target_sources(gpu_tests PRIVATE $<TARGET_OBJECTS:gpu_optimizer_tests>)
add_dependencies(gpu_tests cinch_emulated)
add_test(NAME gpu COMMAND gpu_tests --gtest_brief=1)
# An A100 and a B200, where backward for large heads takes other paths; a later cuDNN; and a build without one.
add_test(NAME gpu_sm80 COMMAND gpu_tests --gtest_brief=1 --gtest_filter=*Attention*)
add_test(NAME gpu_sm100 COMMAND gpu_tests --gtest_brief=1 --gtest_filter=*Attention*)
add_test(NAME gpu_later_cudnn COMMAND gpu_tests --gtest_brief=1 --gtest_filter=*AttentionWithinDocuments*)
add_test(NAME gpu_without_cudnn COMMAND gpu_tests --gtest_brief=1 --gtest_filter=*Attention*)
set_tests_properties(gpu_sm80 PROPERTIES ENVIRONMENT CINCH_EMULATED_SM=80)
set_tests_properties(gpu_sm100 PROPERTIES ENVIRONMENT CINCH_EMULATED_SM=100)
set_tests_properties(gpu_later_cudnn PROPERTIES ENVIRONMENT CINCH_EMULATED_CUDNN=92500)
set_tests_properties(gpu_without_cudnn PROPERTIES ENVIRONMENT CINCH_EMULATED_CUDNN=0)

if(CINCH_SANITIZE)
  set(too_slow --gtest_filter=-*Drawn*:*Every*:*Search*:*Allocates*:*TwentyTwo*:*DataAndTensor*)
endif()
cinch_layout_test(gpu_layouts device=emulated train.precision=fp32 ${too_slow})
# cinch must override this.
set_property(TEST gpu_layouts APPEND PROPERTY ENVIRONMENT NCCL_COMM_BLOCKING=0)
# The longest start first, so that none is left to run alone at the end.
set_tests_properties(gpu_layouts gpu PROPERTIES COST 1000)

# The counts of docs/reference/gpu-step.md.
cinch_test_program(count_step count_step.cpp)
set_target_properties(count_step PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests)
add_test(NAME count_step COMMAND count_step 3b 2 1 parallel.expert=2 train.batch=2)
set_tests_properties(count_step PROPERTIES PASS_REGULAR_EXPRESSION "host wait +40 .*all-to-all +400 ")

# Stands in for the NVIDIA driver in the command's tests.
add_library(fake_driver_status SHARED fake_driver.cpp)
set_target_properties(fake_driver_status PROPERTIES OUTPUT_NAME cuda SOVERSION 1)
add_library(fake_nvml SHARED fake_nvml.cpp)
set_target_properties(fake_nvml PROPERTIES OUTPUT_NAME nvidia-ml SOVERSION 1)
