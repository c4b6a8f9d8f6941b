#include "train/setup/resources.h"

#include <unistd.h>

#include <algorithm>
#include <cstdlib>

#include "core/text.h"
#include "device/cpu/machine.h"

namespace cinch::train {

Threads choose_threads(const std::vector<Affinity>& affinities, int rank, int requested) {
  const Affinity& own = affinities[rank];
  int neighbours = 0;  // The ranks on this machine, and those of them that compete for this rank's CPUs.
  int rivals = 0;
  for (const Affinity& affinity : affinities) {
    if (affinity.host != own.host) continue;
    ++neighbours;
    if (std::ranges::find_first_of(affinity.cpus, own.cpus) != affinity.cpus.end()) ++rivals;
  }
  const char* from_environment = std::getenv("OMP_NUM_THREADS");
  if (requested == 0 && from_environment != nullptr) {
    requested = static_cast<int>(std::clamp(std::strtol(from_environment, nullptr, 10), 0L, 1024L));
  }
  const int allowed = std::max(1, static_cast<int>(own.cpus.size()) / rivals);
  if (requested > allowed) {
    return {requested,
            fmt::format("{} share {}, which is slow; lower `threads`, or give each rank more cores (mpirun "
                        "--bind-to none, srun --cpus-per-task)",
                        counted(int64_t{requested} * rivals, "thread"), counted(std::ssize(own.cpus), "CPU"))};
  }
  if (requested > 0) return {requested};

  int count = device::cpu::count_cores(own.cpus) / rivals;
  if (const auto quota = device::cpu::cpu_quota()) count = std::min(count, *quota / neighbours);
  const auto present = static_cast<int>(sysconf(_SC_NPROCESSORS_ONLN));
  const bool mostly_idle = affinities.size() > 1 && 2 * allowed * neighbours <= present;
  return {std::max(1, count), mostly_idle
                                  ? fmt::format("the ranks are bound to {} of this machine's {} CPUs; to use more, try "
                                                "mpirun --bind-to none or srun --cpus-per-task",
                                                allowed * neighbours, present)
                                  : ""};
}

}  // namespace cinch::train
