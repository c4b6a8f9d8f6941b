#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

// What the operating system grants this process.
namespace cinch::device::cpu {

std::string host_name();

// The logical CPUs that it may run on.
std::vector<int> allowed_cpus();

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
