#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

// What the operating system grants this process.
namespace cinch::device::cpu {

std::string host_name();

// The logical CPUs that it may run on. If OpenMP binds threads, those of all its places.
std::vector<int> allowed_cpus();

// Under OMP_PLACES or OMP_PROC_BIND, OpenMP binds the main thread to the first place before main(), and with it every
// thread and process that this starts. Processes side by side would also bind their workers to the same places. If so,
// this starts the program again without binding, on the CPUs of all places. Call it first in main().
void restart_unbound(char** argv);

// Moves the calling thread, and those that it starts, to these CPUs, if the system lets it.
void allow_cpus(const std::vector<int>& cpus);

// How many physical cores those are. Two threads on one core share its multipliers, and gain nothing.
int count_cores(const std::vector<int>& cpus);

// The limit on CPU time of its container, in whole cores.
std::optional<int> cpu_quota();

// Memory that can still be had, swap included.
std::optional<int64_t> available_memory();

// Memory that can still be had without swapping, and within the limits of its control groups, as a scheduler sets them.
int64_t spare_memory();

}  // namespace cinch::device::cpu
