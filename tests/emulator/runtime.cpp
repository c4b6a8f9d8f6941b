// The runtime's calls that describe the GPUs and allocate memory.
#include <cuda_runtime_api.h>

#include <algorithm>
#include <cstdio>
#include <utility>

#include "tests/emulator/contract.h"
#include "tests/emulator/counts.h"
#include "tests/emulator/faults.h"
#include "tests/emulator/memory.h"
#include "tests/emulator/messages.h"
#include "tests/emulator/streams.h"

using namespace cinch::emulator;

namespace {

// Few, so that grids sized by it are small and their threads loop even over small tensors.
constexpr int kMultiprocessors = 3;

cudaError_t last_error = cudaSuccess;

// As on a GPU, a failure also stays behind for the next cudaGetLastError.
cudaError_t report(cudaError_t status) {
  if (status != cudaSuccess) last_error = status;
  return status;
}

size_t total_memory() { return setting("CINCH_EMULATED_MEMORY", int64_t{80} << 30); }

size_t free_memory() { return total_memory() - std::min(total_memory(), allocated_bytes(Space::kDevice) + nccl_bytes); }

cudaError_t check_device(int device) {
  int count = 0;
  if (const cudaError_t status = cudaGetDeviceCount(&count); status != cudaSuccess) return status;
  return report(device >= 0 && device < count ? cudaSuccess : cudaErrorInvalidDevice);
}

cudaError_t allocate_for(const char* call, Space space, void** start, size_t bytes) {
  require_no_transfers(call);
  if (space == Space::kDevice && bytes > free_memory()) return report(cudaErrorMemoryAllocation);
  ++counts.allocations;
  *start = bytes == 0 ? nullptr : allocate(space, bytes);
  return cudaSuccess;
}

cudaError_t release_for(const char* call, Space space, void* start) {
  if (start == nullptr) return cudaSuccess;
  require_no_transfers(call);
  run_all_streams();
  release(space, start);
  return cudaSuccess;
}

}  // namespace

const Counts* cinch_emulated_counts() { return &counts; }

cudaError_t cudaGetDeviceCount(int* count) {
  const auto planted = static_cast<cudaError_t>(setting("CINCH_EMULATED_ERROR", cudaSuccess));
  if (planted != cudaSuccess) return report(planted);
  *count = setting("CINCH_EMULATED_DEVICES", 1);
  return report(*count == 0 ? cudaErrorNoDevice : cudaSuccess);
}

cudaError_t cudaSetDevice(int device) {
  chosen_gpu = device;
  return check_device(device);
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* prop, int device) {
  *prop = {};
  const char* model = std::getenv("CINCH_EMULATED_NAME");
  std::snprintf(prop->name, sizeof(prop->name), "%s sm%d", model == nullptr ? "Emulated" : model, emulated_sm());
  prop->totalGlobalMem = total_memory();
  prop->major = emulated_sm() / 10;
  prop->minor = emulated_sm() % 10;
  prop->multiProcessorCount = kMultiprocessors;
  return check_device(device);
}

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attr, int device) {
  switch (attr) {
    case cudaDevAttrComputeCapabilityMajor:
      *value = emulated_sm() / 10;
      break;
    case cudaDevAttrComputeCapabilityMinor:
      *value = emulated_sm() % 10;
      break;
    case cudaDevAttrMultiProcessorCount:
      *value = kMultiprocessors;
      break;
    case cudaDevAttrComputeMode:
      *value = cudaComputeModeDefault;
      break;
    default:
      violation("device attribute {} is not emulated", static_cast<int>(attr));
  }
  return check_device(device);
}

cudaError_t cudaDeviceGetPCIBusId(char* pciBusId, int len, int device) {
  // As where a launcher shows each rank a GPU of its own.
  const int first = setting("CINCH_EMULATED_OWN_GPU", 0) != 0 ? world_rank() : 0;
  std::snprintf(pciBusId, len, "0000:%02X:00.0", first + device + 1);
  return check_device(device);
}

cudaError_t cudaRuntimeGetVersion(int* runtimeVersion) {
  *runtimeVersion = CUDART_VERSION;
  return cudaSuccess;
}

cudaError_t cudaDriverGetVersion(int* driverVersion) { return cudaRuntimeGetVersion(driverVersion); }

cudaError_t cudaMemGetInfo(size_t* free, size_t* total) {
  *free = free_memory();
  *total = total_memory();
  return cudaSuccess;
}

cudaError_t cudaMalloc(void** devPtr, size_t size) { return allocate_for("cudaMalloc", Space::kDevice, devPtr, size); }

cudaError_t cudaMallocHost(void** ptr, size_t size) {
  return allocate_for("cudaMallocHost", Space::kPinned, ptr, size);
}

cudaError_t cudaFree(void* devPtr) { return release_for("cudaFree", Space::kDevice, devPtr); }

cudaError_t cudaFreeHost(void* ptr) { return release_for("cudaFreeHost", Space::kPinned, ptr); }

cudaError_t cudaGetLastError() { return std::exchange(last_error, cudaSuccess); }

const char* cudaGetErrorString(cudaError_t error) {
  switch (error) {
    case cudaSuccess:
      return "no error";
    case cudaErrorMemoryAllocation:
      return "out of memory";
    case cudaErrorStubLibrary:
      return "CUDA driver is a stub library";
    case cudaErrorInsufficientDriver:
      return "CUDA driver version is insufficient for CUDA runtime version";
    case cudaErrorNoDevice:
      return "no CUDA-capable device is detected";
    case cudaErrorInvalidDevice:
      return "invalid device ordinal";
    default:
      return "emulated error";
  }
}
