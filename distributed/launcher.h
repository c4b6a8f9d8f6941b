#pragma once

#include <optional>

// What mpirun or srun tells a process before MPI has started.
namespace cinch::distributed {

struct LaunchInfo {
  bool launched = false;
  int rank = 0;
  int tasks = 0;  // Zero if the launcher does not say.
};

LaunchInfo launch_info();

// The width of the terminal that standard error ends up on, directly or through a launcher's pipe on this machine.
std::optional<int> terminal_columns();

}  // namespace cinch::distributed
