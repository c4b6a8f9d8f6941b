#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "device/backend.h"
#include "distributed/world.h"

namespace cinch::distributed {

// The CUDA back end and NCCL. They live in a module that is loaded at run time, so that one binary also starts, and
// starts quickly, where their libraries are missing.
class GpuModule {
 public:
  virtual ~GpuModule() = default;

  // The GPUs that this process sees. Here and in open(), one that cannot be used is an InputError.
  virtual int count_devices() = 0;
  virtual std::unique_ptr<device::Backend> open(int index, bool deterministic) = 0;
  // As World::connect, for the tensors of a back end that open() gave. `uses` are the collectives that this rank
  // will post, and all who take part in one must name it. Within a group, one kind stands for all.
  virtual std::unique_ptr<Communicator> connect(device::Backend& backend, World& world,
                                                const std::vector<Group>& groups,
                                                const std::vector<Collective>& uses) = 0;
  virtual std::string library() = 0;
};

// The module's one symbol.
extern "C" [[gnu::visibility("default")]] GpuModule* cinch_gpu_module();

// Loads libcinch_NAME.so from the program's folder or the one above, for good. A failure is an InputError.
GpuModule& load_gpu_module(const std::string& name);

// Asks the NVIDIA driver, with no module. Returns why the machine has no GPU for this process, or nothing if it has.
// A GPU behind a driver that does not work is an InputError.
std::optional<std::string> why_no_gpu();

// Whether this process is kept from the GPU of its machine at a PCI address, as by a control group. It asks NVML, which
// ignores CUDA_VISIBLE_DEVICES, and says no if that does not even know the process's `own` GPU.
bool is_barred_from_gpu(const std::string& address, const std::string& own);

}  // namespace cinch::distributed
