#pragma once

#include <memory>
#include <vector>

#include "device/cuda/backend.h"
#include "distributed/world.h"

namespace cinch::distributed::nccl {

// Collective over `world`, which carries NCCL's ids.
std::unique_ptr<Communicator> make_communicator(device::cuda::CudaBackend& backend, World& world,
                                                const std::vector<Group>& groups, const std::vector<Collective>& uses);

// As NCCL counts: 22809 is 2.28.9.
int version();

}  // namespace cinch::distributed::nccl
