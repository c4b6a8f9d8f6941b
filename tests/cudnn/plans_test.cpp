// Builds real cuDNN plans with no GPU. That shows which shapes cuDNN takes, not that their kernels are right.
// By default it builds a sample; with CINCH_ALL_PLANS=1, every head size of the presets.
#include <cudnn.h>
#include <dlfcn.h>
#include <fmt/core.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <map>
#include <string>
#include <utility>
#include <vector>

#include "core/error.h"
#include "device/cuda/cudnn_sdpa.h"

namespace {

// What the last launch was given.
struct Launch {
  std::vector<int64_t> uids;
  std::vector<void*> addresses;
  void* workspace = nullptr;
} last_launch;

// Faults to plant: what building any plan returns, and a part of the name of a library that cannot be loaded.
cudnnStatus_t plan_status = CUDNN_STATUS_SUCCESS;
cudnnBackendDescriptor_t latest_plan = nullptr;
const char* missing_library = nullptr;

template <typename T>
void record(std::vector<T>& to, const void* values, int64_t count) {
  to.assign(static_cast<const T*>(values), static_cast<const T*>(values) + count);
}

}  // namespace

extern "C" {

// It takes the place of libc's for cuDNN too.
void* dlopen(const char* file, int mode) noexcept {
  static const auto real = reinterpret_cast<decltype(&dlopen)>(dlsym(RTLD_NEXT, "dlopen"));
  const bool is_missing =
      missing_library != nullptr && file != nullptr && std::strstr(file, missing_library) != nullptr;
  return real(is_missing ? "/missing" : file, mode);
}

// The linker sends the adapter's calls here: the two that need a handle, and those that describe a launch or a plan.
decltype(cudnnBackendFinalize) __real_cudnnBackendFinalize;

cudnnStatus_t __wrap_cudnnBackendFinalize(cudnnBackendDescriptor_t descriptor) {
  const bool is_plan = std::exchange(latest_plan, nullptr) == descriptor;
  return is_plan && plan_status != CUDNN_STATUS_SUCCESS ? plan_status : __real_cudnnBackendFinalize(descriptor);
}

cudnnStatus_t __wrap_cudnnGetStream(cudnnHandle_t /*handle*/, cudaStream_t* stream) {
  *stream = nullptr;
  return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t __wrap_cudnnBackendExecute(cudnnHandle_t /*handle*/, cudnnBackendDescriptor_t /*plan*/,
                                         cudnnBackendDescriptor_t /*arguments*/) {
  return CUDNN_STATUS_SUCCESS;
}

decltype(cudnnBackendSetAttribute) __real_cudnnBackendSetAttribute;

cudnnStatus_t __wrap_cudnnBackendSetAttribute(cudnnBackendDescriptor_t descriptor, cudnnBackendAttributeName_t name,
                                              cudnnBackendAttributeType_t type, int64_t count, const void* values) {
  if (name == CUDNN_ATTR_EXECUTION_PLAN_ENGINE_CONFIG) latest_plan = descriptor;
  if (name == CUDNN_ATTR_VARIANT_PACK_UNIQUE_IDS) record(last_launch.uids, values, count);
  if (name == CUDNN_ATTR_VARIANT_PACK_DATA_POINTERS) record(last_launch.addresses, values, count);
  if (name == CUDNN_ATTR_VARIANT_PACK_WORKSPACE) last_launch.workspace = *static_cast<void* const*>(values);
  return __real_cudnnBackendSetAttribute(descriptor, name, type, count, values);
}
}

namespace cinch::device::cuda {
namespace {

constexpr int64_t kMiB = 1 << 20;

struct Gpu {
  int architecture;
  int processors;
  int shared_bytes;
  int64_t largest_backward_head;
};

constexpr Gpu kA100{80, 108, 166912, 128};
constexpr Gpu kH100{90, 132, 232448, 256};
constexpr Gpu kB200{100, 148, 232448, 128};

void PrintTo(const Gpu& gpu, std::ostream* out) { *out << "sm" << gpu.architecture; }

bool wants_all_plans() {
  const char* setting = std::getenv("CINCH_ALL_PLANS");
  return setting != nullptr && std::string_view(setting) == "1";
}

void* load_fake_driver() {
  void* driver = dlopen(CINCH_FAKE_DRIVER, RTLD_NOW);
  if (driver == nullptr) throw RunError("{}", dlerror());
  return driver;
}

std::unique_ptr<SdpaLibrary> open_for(const Gpu& gpu) {
  load_fake_driver();
  constexpr std::string_view kProperties = R"({{
    "deviceVer": {}, "multiProcessorCount": {}, "maxSharedMemoryPerBlockOptin": {}, "driverVer": 13000,
    "cudaDeviceId": 0, "pciDeviceId": 0, "deviceName": "described", "isTccDriver": 0, "supportCoopLaunch": 1,
    "totalGlobalMem": 85000000000, "l2CacheSize": 52428800, "smClockRateKHz": 1980000, "memClockRateKHz": 2619000,
    "warpSize": 32, "maxGridSize": [2147483647, 65535, 65535], "maxBlockSize": [1024, 1024, 64],
    "regsPerBlock": 65536, "maxRegistersPerSM": 65536, "maxSharedMemoryPerBlock": 49152,
    "reservedSharedMemoryPerBlock": 1024, "maxCtasPerSM": 32, "maxThreadsPerBlock": 1024, "maxThreadsPerSM": 2048
  }})";
  return open_sdpa_for_description(gpu.architecture,
                                   fmt::format(kProperties, 10 * gpu.architecture, gpu.processors, gpu.shared_bytes));
}

// Fills in the strides as a layer does: one fused row of q, k and v, and rows padded to 64 values.
SdpaShape laid_out(SdpaShape shape) {
  const auto row = [&](int64_t heads) { return (heads * shape.head_size + 63) / 64 * 64; };
  shape.qkv_stride = row(shape.query_heads + 2 * shape.key_heads);
  shape.out_stride = row(shape.query_heads);
  shape.dqkv_stride = shape.backward ? shape.qkv_stride : 0;
  shape.dout_stride = shape.backward ? shape.out_stride : 0;
  shape.scale = 1 / std::sqrt(static_cast<float>(shape.head_size));
  return shape;
}

SdpaShape preset(int64_t head_size, bool backward) {
  return laid_out(
      {.batch = 1, .sequence = 4096, .query_heads = 16, .key_heads = 16, .head_size = head_size, .backward = backward});
}

void expect_plan(const Gpu& gpu, const SdpaShape& shape) {
  SCOPED_TRACE(fmt::format("sm{} {}: batch {}, sequence {}, {}/{} heads of {}{}", gpu.architecture,
                           shape.backward ? "backward" : "forward", shape.batch, shape.sequence, shape.query_heads,
                           shape.key_heads, shape.head_size, shape.deterministic ? ", deterministic" : ""));
  const auto library = open_for(gpu);
  std::string refusal;
  const auto plan = library->plan(shape, refusal);
  if (shape.backward && shape.head_size > gpu.largest_backward_head) {
    EXPECT_EQ(plan, nullptr);
    EXPECT_NE(refusal.find("128"), std::string::npos) << refusal;
    return;
  }
  ASSERT_NE(plan, nullptr) << refusal;

  // Backward holds a sum per row, and f32 gradients or, if deterministic, bf16 scores. Kernels pad to their tiles.
  const int64_t rows = shape.batch * shape.query_heads * shape.sequence;
  const int64_t tiled_sequence = (shape.sequence + 127) / 128 * 128;
  const int64_t tiled_rows = shape.batch * shape.query_heads * tiled_sequence;
  const int64_t row_bytes = 12 * ((shape.head_size + 63) / 64 * 64) + (shape.deterministic ? 2 * tiled_sequence : 0);
  EXPECT_GE(plan->workspace_bytes(), shape.backward ? 4 * rows : 0);
  EXPECT_LE(plan->workspace_bytes(), kMiB + (shape.backward ? tiled_rows * row_bytes : 0));
}

class CudnnPlans : public testing::TestWithParam<Gpu> {};

TEST_P(CudnnPlans, CoverThePresetsHeadSizes) {
  const Gpu& gpu = GetParam();
  for (int64_t head_size = 16; head_size <= 192; head_size += 8) {
    const bool sampled = head_size == 104 || (gpu.architecture == 90 && (head_size == 16 || head_size == 192));
    if (sampled || wants_all_plans()) expect_plan(gpu, preset(head_size, false));
    // The first size over 128 is in every sample, and refusals cost nothing.
    if (sampled || wants_all_plans() || head_size == 136 || head_size > gpu.largest_backward_head) {
      expect_plan(gpu, preset(head_size, true));
    }
  }
}

TEST_P(CudnnPlans, CoverGroupsBatchesOddLengthsAndDeterminism) {
  const SdpaShape plain = preset(40, false);
  std::vector<SdpaShape> shapes(wants_all_plans() ? 5 : 1, plain);
  // The first has them all.
  shapes.front().key_heads = 4;
  shapes.front().batch = 2;
  shapes.front().sequence = 1001;
  shapes.front().deterministic = true;
  if (wants_all_plans()) {
    shapes[1].key_heads = 4;
    shapes[2].batch = 2;
    shapes[3].sequence = 37;
    shapes[4].deterministic = true;
  }
  for (SdpaShape shape : shapes) {
    for (const bool backward : {false, true}) {
      shape.backward = backward;
      expect_plan(GetParam(), laid_out(shape));
    }
  }
}

// As a call takes them: 16 documents among the tokens of one sequence, and the rows of 15 fillers.
SdpaShape packed(int64_t head_size, bool backward, int64_t key_heads = 16) {
  SdpaShape shape = preset(head_size, backward);
  shape.packed_tokens = shape.sequence + 15;
  shape.batch = 16;
  shape.key_heads = key_heads;
  return laid_out(shape);
}

TEST_P(CudnnPlans, CoverPackedDocuments) {
  const Gpu& gpu = GetParam();
  const auto library = open_for(gpu);
  std::string refusal;
  for (int64_t head_size = 16; head_size <= gpu.largest_backward_head; head_size += 16) {
    if (head_size > 192 || !(wants_all_plans() || (head_size == 48 && gpu.architecture == 80))) continue;
    for (const int64_t key_heads : {4, 16}) {
      if (key_heads == 16 && !wants_all_plans()) continue;
      EXPECT_NE(library->plan(packed(head_size, false, key_heads), refusal), nullptr) << head_size << refusal;
      EXPECT_NE(library->plan(packed(head_size, true, key_heads), refusal), nullptr) << head_size << refusal;
    }
  }
  if (gpu.architecture != 80 && !wants_all_plans()) return;
  SdpaShape deterministic = packed(48, true);
  deterministic.deterministic = true;
  deterministic.batch = 1;
  EXPECT_EQ(library->plan(deterministic, refusal) == nullptr, gpu.architecture == 80) << refusal;
}

TEST_P(CudnnPlans, CoverWindows) {
  if (GetParam().architecture != 90 && !wants_all_plans()) GTEST_SKIP() << "not in the sample";
  const auto library = open_for(GetParam());
  for (const bool backward : {false, true}) {
    std::vector<SdpaShape> shapes{preset(128, backward)};
    if (wants_all_plans()) {
      shapes.insert(shapes.end(), {preset(64, backward), packed(128, backward, 4)});
      shapes[1].deterministic = backward;
    }
    for (SdpaShape shape : shapes) {
      shape.window = 1000;
      std::string refusal;
      EXPECT_NE(library->plan(shape, refusal), nullptr) << refusal;
    }
  }
}

// A late chunk of 131,072 tokens under context parallelism, of an odd length too, with documents and with a window.
TEST_P(CudnnPlans, CoverEarlierKeys) {
  if (GetParam().architecture != 90 && !wants_all_plans()) GTEST_SKIP() << "not in the sample";
  const auto library = open_for(GetParam());
  for (const bool backward : {false, true}) {
    std::vector<SdpaShape> shapes{preset(128, backward), packed(128, backward, 4), preset(48, backward),
                                  packed(64, backward)};
    shapes[0].sequence = 4098;
    shapes[2].window = shapes[3].window = 8192;
    shapes.resize(wants_all_plans() ? 4 : 2);
    for (SdpaShape shape : shapes) {
      shape.earlier = shape.window > 0 ? shape.window - 1 : 122'881;
      shape.kv_stride = 2 * shape.key_heads * shape.head_size;
      shape.dkv_stride = backward ? shape.kv_stride : 0;
      std::string refusal;
      EXPECT_NE(library->plan(shape, refusal), nullptr) << refusal;
    }
  }
}

INSTANTIATE_TEST_SUITE_P(Gpus, CudnnPlans, testing::Values(kA100, kH100, kB200), testing::PrintToStringParamName());

TEST(CudnnSdpa, RefusesWhatNoEngineTakes) {
  // The frontend's own rules let backward on sm75 through to cuDNN's heuristics.
  const auto library = open_for({.architecture = 75, .processors = 40, .shared_bytes = 65536});
  std::string refusal;
  EXPECT_EQ(library->plan(preset(64, true), refusal), nullptr);
  EXPECT_TRUE(refusal.starts_with("No valid engine configs")) << refusal;
}

// The frontend passes a status on only as text, which is cuDNN's name for it.
TEST(CudnnSdpa, OnlyAShapeThatItLacksIsARefusal) {
  const auto library = open_for(kH100);
  const auto plan_with = [&](cudnnStatus_t status) {
    plan_status = status;
    std::string refusal;
    EXPECT_EQ(library->plan(preset(8, false), refusal), nullptr);
    return refusal;
  };
  for (const cudnnStatus_t status :
       {CUDNN_STATUS_NOT_SUPPORTED, CUDNN_STATUS_NOT_SUPPORTED_SHAPE, CUDNN_STATUS_NOT_SUPPORTED_ARCH_MISMATCH,
        CUDNN_STATUS_NOT_SUPPORTED_SHARED_MEMORY_INSUFFICIENT}) {
    EXPECT_NE(plan_with(status).find(cudnnGetErrorString(status)), std::string::npos) << status;
  }
  for (const cudnnStatus_t status :
       {CUDNN_STATUS_NOT_SUPPORTED_INCOMPATIBLE_CUDA_DRIVER, CUDNN_STATUS_NOT_SUPPORTED_INCOMPATIBLE_CUDART,
        CUDNN_STATUS_NOT_SUPPORTED_RUNTIME_PREREQUISITE_MISSING, CUDNN_STATUS_NOT_SUPPORTED_SUBLIBRARY_UNAVAILABLE,
        CUDNN_STATUS_SUBLIBRARY_VERSION_MISMATCH, CUDNN_STATUS_BAD_PARAM,
        CUDNN_STATUS_INTERNAL_ERROR_COMPILATION_FAILED, CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED}) {
    EXPECT_THROW(plan_with(status), RunError) << cudnnGetErrorString(status);
  }
  plan_status = CUDNN_STATUS_SUCCESS;
}

[[noreturn]] void plan_without(const char* library) {
  missing_library = library;
  try {
    std::string refusal;
    open_for(kH100)->plan(preset(8, false), refusal);
  } catch (const RunError& error) {
    std::fputs(error.what(), stderr);
    std::_Exit(1);
  }
  std::_Exit(0);
}

// Without NVRTC, cuDNN reports no engine, as it does for a shape that it lacks. Each case needs a new process.
TEST(CudnnSdpa, ABrokenInstallationIsAnErrorRatherThanARefusal) {
  GTEST_FLAG_SET(death_test_style, "threadsafe");
  EXPECT_EXIT(plan_without("libnvrtc"), testing::ExitedWithCode(1), "No valid engine configs.*PREREQUISITE_MISSING");
  EXPECT_EXIT(plan_without("engines_runtime_compiled"), testing::ExitedWithCode(1), "SUBLIBRARY");
}

// AttentionPaths builds backward for heads of 136 to 192 from this shape.
TEST(CudnnSdpa, BackwardTakesKeysOf192WithValuesOf128OnSm100ButNotOnSm80) {
  SdpaShape shape = preset(192, true);
  shape.value_size = 128;
  std::string refusal;
  EXPECT_EQ(open_for(kA100)->plan(shape, refusal), nullptr);
  EXPECT_NE(open_for(kB200)->plan(shape, refusal), nullptr) << refusal;
  if (!wants_all_plans()) return;
  for (SdpaShape other : {shape, packed(192, true), packed(192, true, 4)}) {
    other.value_size = 128;
    for (const bool deterministic : {false, true}) {
      other.deterministic = deterministic;
      EXPECT_NE(open_for(kB200)->plan(other, refusal), nullptr) << refusal;
    }
  }
}

// The planner prices a head by this. A kernel's name gives its tile as queries x keys x head size.
TEST(CudnnSdpa, KernelsRoundAHeadUpToAMultipleOf64) {
  auto& names = *static_cast<std::string*>(dlsym(load_fake_driver(), "fake_kernel_names"));
  for (const int64_t size : {24, 72, 136}) {
    for (const bool backward : {false, true}) {
      if (!wants_all_plans() && (size != 72 || !backward)) continue;
      names.clear();
      expect_plan(kH100, preset(size, backward));
      EXPECT_NE(names.find(fmt::format("x{}_", (size + 63) / 64 * 64)), std::string::npos) << names;
    }
  }
}

TEST(CudnnSdpa, ADriverFaultIsAnErrorRatherThanARefusal) {
  const auto library = open_for(kH100);
  bool& loads_kernels = *static_cast<bool*>(dlsym(load_fake_driver(), "fake_loads_kernels"));
  std::string refusal;
  loads_kernels = false;
  EXPECT_THROW(library->plan(preset(8, false), refusal), RunError);
  loads_kernels = true;
}

TEST(CudnnSdpa, RejectsMisalignedOrOverlappingRows) {
  const auto library = open_for(kH100);
  std::string refusal;
  for (const auto field : {&SdpaShape::head_size, &SdpaShape::qkv_stride, &SdpaShape::out_stride,
                           &SdpaShape::dqkv_stride, &SdpaShape::dout_stride}) {
    SdpaShape shape = preset(64, true);
    shape.*field += field == &SdpaShape::head_size ? -2 : 2;
    EXPECT_THROW(library->plan(shape, refusal), std::logic_error);
    shape.*field = 0;
    EXPECT_THROW(library->plan(shape, refusal), std::logic_error);
  }
}

TEST(CudnnSdpa, LaunchesWithEachTensorAndTheScale) {
  const auto library = open_for(kH100);
  // In the order of the adapter's uids, which start at 1.
  constexpr std::array kFields{&SdpaTensors::q,   &SdpaTensors::k,        &SdpaTensors::v,
                               &SdpaTensors::out, &SdpaTensors::log_sums, &SdpaTensors::dq,
                               &SdpaTensors::dk,  &SdpaTensors::dv,       &SdpaTensors::dout};
  for (const bool backward : {false, true}) {
    SdpaShape shape = preset(32, backward);
    shape.scale = 0.3F;
    std::string refusal;
    const auto plan = library->plan(shape, refusal);
    ASSERT_NE(plan, nullptr) << refusal;

    const size_t count = backward ? 9 : 5;
    std::vector<char> memory(16 * count + plan->workspace_bytes() + 1);
    char* workspace = &memory[16 * count];
    SdpaTensors tensors;
    for (size_t index = 0; index < count; ++index) tensors.*kFields[index] = &memory[16 * index];
    plan->run(tensors, workspace);

    ASSERT_GT(last_launch.uids.size(), count);
    for (size_t index = 0; index < count; ++index) {
      EXPECT_EQ(last_launch.uids[index], static_cast<int64_t>(index) + 1);
      EXPECT_EQ(last_launch.addresses[index], tensors.*kFields[index]);
    }
    EXPECT_GE(last_launch.workspace, static_cast<void*>(workspace));
    EXPECT_LE(last_launch.workspace, static_cast<void*>(&memory.back()));
    EXPECT_TRUE(std::ranges::any_of(last_launch.addresses, [&](const void* address) {
      return *static_cast<const float*>(address) == shape.scale;
    }));

    EXPECT_THROW(plan->run(tensors, workspace + 8), std::logic_error);
    tensors.*kFields[count - 1] = &memory[8];
    EXPECT_THROW(plan->run(tensors, workspace), std::logic_error);
  }
}

// This is why AttentionPaths keeps such shapes from cuDNN.
TEST(CudnnSdpa, BackwardMisalignsItsEnginesWorkspaceUnlessQueriesComeInFours) {
  const auto library = open_for(kH100);
  for (const int64_t batch : {2, 4}) {
    std::string refusal;
    const auto plan = library->plan(
        laid_out({.batch = batch, .sequence = 37, .query_heads = 3, .key_heads = 3, .head_size = 32, .backward = true}),
        refusal);
    ASSERT_NE(plan, nullptr) << refusal;
    std::vector<char> memory(plan->workspace_bytes());
    char* at = memory.data();
    plan->run({at, at, at, at, at, at, at, at, at}, at);
    EXPECT_EQ(reinterpret_cast<uintptr_t>(last_launch.workspace) % 16 == 0, batch == 4);
  }
}

TEST(CudnnSdpa, LaunchesPackedDocumentsWithEachTensorsOffsets) {
  const auto library = open_for(kH100);
  for (const bool backward : {false, true}) {
    std::string refusal;
    const auto plan = library->plan(packed(48, backward), refusal);
    ASSERT_NE(plan, nullptr) << refusal;
    // It follows the tokens: 16 whole sequences would take 192 MiB.
    EXPECT_LT(plan->workspace_bytes(), 48 * kMiB);

    std::vector<char> memory(512 + plan->workspace_bytes() + 1);
    const auto at = [&](size_t index) { return &memory[16 * index]; };
    const SdpaTensors t{at(0), at(1),  at(2),  at(3),  at(4),  at(5),  at(6),  at(7), at(8),
                        at(9), at(10), at(11), at(12), at(13), at(14), at(15), at(16)};
    plan->run(t, at(32));
    // By the adapter's uids: the two lengths, and 12 more than each tensor's own for its offsets.
    std::map<int64_t, void*> wanted{{10, t.lengths},    {11, t.key_lengths}, {13, t.q_offsets},
                                    {14, t.kv_offsets}, {15, t.kv_offsets},  {16, t.out_offsets}};
    if (backward) wanted.insert({{18, t.dq_offsets}, {19, t.dkv_offsets}, {20, t.dkv_offsets}, {21, t.dout_offsets}});
    std::map<int64_t, void*> given;
    for (size_t i = 0; i < last_launch.uids.size(); ++i) given[last_launch.uids[i]] = last_launch.addresses[i];
    for (const auto& [uid, address] : wanted) EXPECT_EQ(given[uid], address) << uid;
  }
}

}  // namespace
}  // namespace cinch::device::cuda
