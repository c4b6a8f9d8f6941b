#include "distributed/gpu_module.h"

#include <dlfcn.h>

#include <cstdlib>
#include <filesystem>
#include <fstream>

#include "core/module.h"

namespace cinch::distributed {
namespace {

namespace fs = std::filesystem;

// From cuda.h, which a build without CUDA does not have.
constexpr int kStubLibrary = 34;
constexpr int kNoDevice = 100;

template <typename Function>
Function* find(void* library, const char* name) {
  void* symbol = dlsym(library, name);
  if (symbol == nullptr) throw InputError("{}", dlerror());
  return reinterpret_cast<Function*>(symbol);
}

// GPUs are /dev/nvidia0 and up. A scheduler leaves the files of other jobs' GPUs in place, but bars opening them.
bool can_open_a_gpu() {
  std::error_code unreadable;
  for (const fs::directory_entry& entry : fs::directory_iterator("/dev", unreadable)) {
    const std::string name = entry.path().filename();
    const bool is_gpu = name.starts_with("nvidia") && name.size() > 6 && name[6] >= '0' && name[6] <= '9';
    if (is_gpu && std::ifstream(entry.path()).is_open()) return true;
  }
  return false;
}

}  // namespace

GpuModule& load_gpu_module(const std::string& name) {
  const char* needs = name == "cuda" ? "the CUDA toolkit and NCCL" : "CUDA and the tests";
  return *reinterpret_cast<decltype(cinch_gpu_module)*>(find_in_module(name, "cinch_gpu_module", needs))();
}

std::optional<std::string> why_no_gpu() {
  const char* visible = std::getenv("CUDA_VISIBLE_DEVICES");
  // NoDevFiles is Slurm's word for a job without GPUs.
  const std::string_view given = visible == nullptr ? "" : visible;
  if (visible != nullptr && (given.empty() || given.front() == '-' || given == "NoDevFiles"))
    return "CUDA_VISIBLE_DEVICES hides all GPUs";
  void* driver = dlopen("libcuda.so.1", RTLD_NOW | RTLD_LOCAL);
  const int status = driver == nullptr ? kStubLibrary : find<int(unsigned)>(driver, "cuInit")(0);
  if (status == 0) return std::nullopt;
  // A login node often has the driver's library and nothing behind it, but a job that was given GPUs must get them.
  const bool expects_gpu = visible != nullptr || can_open_a_gpu();
  if (status == kStubLibrary && !expects_gpu) return "there is no NVIDIA driver";
  if (status == kNoDevice && !expects_gpu) return "the NVIDIA driver finds no GPU";
  if (status == kStubLibrary) {
    throw InputError("{}, but the driver's libcuda.so.1 is missing, or a stub comes first in LD_LIBRARY_PATH",
                     visible != nullptr ? "CUDA_VISIBLE_DEVICES names a GPU" : "the machine has a GPU");
  }
  const char* cause = nullptr;
  find<int(int, const char**)>(driver, "cuGetErrorString")(status, &cause);
  throw InputError("the NVIDIA driver does not start: {} (error {}); see nvidia-smi{}",
                   cause == nullptr ? "unknown cause" : cause, status,
                   visible == nullptr ? "" : " and CUDA_VISIBLE_DEVICES");
}

bool is_barred_from_gpu(const std::string& address, const std::string& own) {
  static void* const nvml = dlopen("libnvidia-ml.so.1", RTLD_NOW | RTLD_LOCAL);
  static const bool has_started = nvml != nullptr && find<int()>(nvml, "nvmlInit_v2")() == 0;
  const auto finds = [](const std::string& gpu) {
    void* handle = nullptr;
    return find<int(const char*, void**)>(nvml, "nvmlDeviceGetHandleByPciBusId_v2")(gpu.c_str(), &handle) == 0;
  };
  return has_started && finds(own) && !finds(address);
}

}  // namespace cinch::distributed
