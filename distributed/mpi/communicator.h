#pragma once

#include <mpi.h>

#include <memory>
#include <vector>

#include "distributed/communicator.h"

namespace cinch::distributed::mpi {

// For tensors in host memory. Collective over `world`.
std::unique_ptr<Communicator> make_communicator(MPI_Comm world, const std::vector<Group>& groups, bool strict);

// Like MPI_Wait, but yields the core between tests: some MPIs spin, which starves the peer when ranks share cores.
MPI_Status finish(MPI_Request& request);

}  // namespace cinch::distributed::mpi
