#pragma once

#include <memory>
#include <string>
#include <vector>

#include "distributed/gpu_module.h"
#include "train/setup/machine.h"
#include "train/setup/resources.h"

namespace cinch::train {

// What one rank computes on.
struct Device {
  std::string kind = "cpu";  // Or cuda, or emulated.
  std::string reason;        // For the log, to follow the kind: why `auto` chose it.
  distributed::GpuModule* gpu = nullptr;
  std::unique_ptr<device::Backend> backend;

  std::unique_ptr<distributed::Communicator> connect(distributed::World& world,
                                                     const std::vector<distributed::Group>& groups) const {
    return gpu != nullptr ? gpu->connect(*backend, world, groups) : world.connect(groups);
  }
};

// Collective. `auto` takes the CPU only where there is no card: one that cannot be used is a SharedError, as are ranks
// that disagree, and two ranks on one card unless CINCH_SHARE_GPU=1.
Device open_device(const std::string& wanted, bool deterministic, const std::vector<Affinity>& affinities,
                   distributed::World& world);

// Collective. All ranks plan for the first one's card and node, so that they get the same plan.
Site survey_site(const Device& device, const std::vector<Affinity>& affinities, distributed::World& world);

// What `auto` would mean on this machine, without opening anything.
std::string likely_device();

}  // namespace cinch::train
