#include "device/cuda/backend.h"
#include "distributed/gpu_module.h"
#include "distributed/nccl/communicator.h"

namespace cinch::distributed {
namespace {

class CudaModule final : public GpuModule {
 public:
  int count_devices() override { return device::cuda::count_devices(); }

  std::unique_ptr<device::Backend> open(int index, bool deterministic) override {
    return device::cuda::open_backend(index, deterministic);
  }

  std::unique_ptr<Communicator> connect(device::Backend& backend, World& world, const std::vector<Group>& groups,
                                        const std::vector<Collective>& uses) override {
    return nccl::make_communicator(static_cast<device::cuda::CudaBackend&>(backend), world, groups, uses);
  }

  std::string library() override {
    const int version = nccl::version();
    return fmt::format("NCCL {}.{}.{}", version / 10000, version / 100 % 100, version % 100);
  }
};

}  // namespace

GpuModule* cinch_gpu_module() {
  static CudaModule module;
  return &module;
}

}  // namespace cinch::distributed
