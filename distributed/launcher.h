#pragma once

#include <optional>
#include <string>

// What mpirun or srun tells a process before MPI has started.
namespace cinch::distributed {

struct LaunchInfo {
  bool launched = false;
  int rank = 0;
  int tasks = 0;  // Zero if the launcher does not say.
  const char* rank_variable = "";
  int tasks_of_shell =
      0;  // Of the step, for a command that was typed into the shell of `srun --pty`, and not launched.
};

LaunchInfo launch_info();

// How many tasks the launcher says it has put on this machine; 1 if it does not say.
int tasks_on_machine();

// The same in all tasks of one launch, and in no other launch.
std::string launch_name();

// Whether the task's shell has put a file or pipe of its own in place of the launcher's standard input or output.
bool has_own_streams();

// The width of the terminal that standard error ends up on, directly or through a launcher's pipe on this machine.
std::optional<int> terminal_columns();

}  // namespace cinch::distributed
