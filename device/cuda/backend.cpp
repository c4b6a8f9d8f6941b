#include "device/cuda/backend.h"

#include <array>

#include "core/text.h"
#include "device/cuda/stream.h"

namespace cinch::device::cuda {
namespace {

std::string dotted(int version) { return fmt::format("{}.{}", version / 1000, version % 1000 / 10); }

std::string versions() {
  int driver = 0;
  int runtime = 0;
  cudaDriverGetVersion(&driver);
  cudaRuntimeGetVersion(&runtime);
  return fmt::format("CUDA {} on a driver for {}", dotted(runtime == 0 ? CUDART_VERSION : runtime), dotted(driver));
}

class Gpu final : public CudaBackend {
 public:
  Gpu(int index, const cudaDeviceProp& properties, bool deterministic)
      : index_(index), properties_(properties), stream_(properties, deterministic) {}

  Memory take_memory(int64_t bytes, const char* purpose) override {
    Memory memory = allocate_device(bytes, purpose);
    if (bytes > 0) check(cudaMemsetAsync(memory.get(), 0, bytes, stream_.handle()), "clearing memory");
    return memory;
  }

  Stream& stream() override { return stream_; }
  std::unique_ptr<Stopwatch> make_stopwatch() override { return std::make_unique<EventStopwatch>(stream_.handle()); }

  // All that is in use on the GPU, the libraries' memory included. Nothing is freed during a run.
  int64_t peak_bytes() const override { return static_cast<int64_t>(properties_.totalGlobalMem) - free_bytes(); }

  DeviceInfo info() const override {
    std::array<char, 32> address{};
    check(cudaDeviceGetPCIBusId(address.data(), address.size(), index_), "asking for the GPU's address");
    const size_t blas = cublasLtGetVersion();
    DeviceInfo info{.name = fmt::format("{} (sm{}{}, {})", properties_.name, properties_.major, properties_.minor,
                                        as_bytes(static_cast<int64_t>(properties_.totalGlobalMem))),
                    .address = address.data(),
                    .free_bytes = free_bytes(),
                    .libraries = fmt::format("{}, cuBLASLt {}.{}.{}, {}", versions(), blas / 10000, blas / 100 % 100,
                                             blas % 100, stream_.attention().library())};
    for (const std::string& refusal : stream_.attention().refusals()) {
      info.slow_paths.push_back("some attention takes the slower, tiled path; " + refusal);
    }
    if (const char* cause = stream_.why_per_expert()) {
      info.slow_paths.push_back(fmt::format("some experts take the slower path of one matmul each; {}", cause));
    }
    return info;
  }

  void allow_grouped_kernel(bool allowed) override { stream_.allow_grouped_kernel(allowed); }

  void start_profile() override { stream_.profiler().start(); }
  std::vector<OpProfile> finish_profile() override { return stream_.profiler().finish(); }

  cudaStream_t compute_stream() const override { return stream_.handle(); }

 private:
  static int64_t free_bytes() {
    size_t free = 0;
    size_t total = 0;
    check(cudaMemGetInfo(&free, &total), "asking for the free memory");
    return static_cast<int64_t>(free);
  }

  int index_;
  cudaDeviceProp properties_;
  CudaStream stream_;
};

}  // namespace

int count_devices() {
  int count = 0;
  const cudaError_t status = cudaGetDeviceCount(&count);
  if (status == cudaErrorNoDevice) return 0;
  if (status == cudaSuccess) return count;
  throw InputError(
      "{} ({}); {}", cudaGetErrorString(status), versions(),
      status == cudaErrorInsufficientDriver ? "update the driver, or build with an older CUDA" : "see nvidia-smi");
}

std::unique_ptr<CudaBackend> open_backend(int index, bool deterministic) {
  cudaDeviceProp properties{};
  check(cudaGetDeviceProperties(&properties, index), "asking for the GPU's properties");
  if (properties.major < 8) {
    throw InputError("{} is sm{}{}, and cinch needs sm80 (A100) or newer", properties.name, properties.major,
                     properties.minor);
  }
  // Since CUDA 12 this also creates the context, so a busy or broken GPU shows here.
  if (const cudaError_t status = cudaSetDevice(index); status != cudaSuccess) {
    throw InputError("{}, GPU {}: {}; see nvidia-smi", properties.name, index, cudaGetErrorString(status));
  }
  return std::make_unique<Gpu>(index, properties, deterministic);
}

}  // namespace cinch::device::cuda
