#pragma once

#include <functional>
#include <memory>
#include <string>
#include <tuple>
#include <vector>

#include "distributed/gpu_module.h"
#include "parallel/runtime/executor.h"
#include "train/setup/settings.h"

namespace cinch::train {

struct Affinity {
  std::string host;
  std::vector<int> cpus;  // Those that the rank may run on.

  auto fields() { return std::tie(host, cpus); }
};

struct Threads {
  int count = 1;
  std::string advice;  // If cores are oversubscribed, or left idle by the launcher's binding.
};

// `requested` threads, or for zero the rank's share of the cores that it may use. OMP_NUM_THREADS counts as a request.
Threads choose_threads(const std::vector<Affinity>& affinities, int rank, int requested);

// What one rank computes on.
struct Device {
  DeviceKind kind = DeviceKind::Cpu;  // Never Auto.
  std::string reason;                 // For the log, to follow the kind: why `auto` chose it.
  distributed::GpuModule* gpu = nullptr;
  int index = 0;  // Of the GPU, among those that the rank sees.
  std::unique_ptr<device::Backend> backend;
  std::vector<Affinity> affinities;  // Of all ranks.
  Threads threads;

  // Has the CPU's kernels run on the threads of choose_threads().
  void use_threads(int rank, int requested);
  // Both are collective. The first is as GpuModule::connect. The second leaves NCCL with all the links and buffers that
  // the plan will use.
  std::unique_ptr<distributed::Communicator> connect(distributed::World& world,
                                                     const std::vector<distributed::Group>& groups,
                                                     const std::vector<distributed::Collective>& uses) const {
    return gpu != nullptr ? gpu->connect(*backend, world, groups, uses) : world.connect(groups);
  }
  std::unique_ptr<distributed::Communicator> connect(distributed::World& world, const parallel::Plan& plan) const;
};

// Collective. `auto` takes the CPU only where there is no GPU: one that cannot be used is a SharedError, as are ranks
// that disagree, two ranks on one GPU unless CINCH_SHARE_GPU=1, and ranks that are kept from each other's GPUs.
Device open_device(DeviceKind wanted, bool deterministic, distributed::World& world);

// Collective. Launches each of a GPU's kernels once.
void warm_up(parallel::Executor& executor, device::Stream& stream, distributed::World& world);

// What `auto` would mean on this machine, without opening anything.
DeviceKind likely_device();

}  // namespace cinch::train
