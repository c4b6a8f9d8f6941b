#include "device/cpu/machine.h"

#include <fmt/core.h>
#include <sched.h>
#include <sys/utsname.h>
#include <unistd.h>

#include <algorithm>
#include <filesystem>
#include <fstream>
#include <numeric>
#include <set>

namespace cinch::device::cpu {

std::string host_name() {
  utsname names{};
  uname(&names);
  return names.nodename;
}

std::vector<int> allowed_cpus() {
  std::vector<int> cpus;
  cpu_set_t mask;
  if (sched_getaffinity(0, sizeof mask, &mask) != 0) {
    cpus.resize(std::max(1L, sysconf(_SC_NPROCESSORS_ONLN)));
    std::iota(cpus.begin(), cpus.end(), 0);
    return cpus;
  }
  for (int cpu = 0; cpu < CPU_SETSIZE; ++cpu) {
    if (CPU_ISSET(cpu, &mask)) cpus.push_back(cpu);
  }
  return cpus;
}

void allow_cpus(const std::vector<int>& cpus) {
  cpu_set_t mask;
  CPU_ZERO(&mask);
  for (const int cpu : cpus) CPU_SET(cpu, &mask);
  sched_setaffinity(0, sizeof mask, &mask);
}

int count_cores(const std::vector<int>& cpus) {
  std::set<int> first_siblings;
  for (const int cpu : cpus) {
    std::ifstream siblings(fmt::format("/sys/devices/system/cpu/cpu{}/topology/thread_siblings_list", cpu));
    int first = 0;
    first_siblings.insert(siblings >> first ? first : cpu);
  }
  return static_cast<int>(first_siblings.size());
}

std::optional<int> cpu_quota() {
  std::ifstream limit("/sys/fs/cgroup/cpu.max");
  int64_t quota = 0;
  int64_t period = 0;
  if (!(limit >> quota >> period) || period <= 0) return std::nullopt;
  return static_cast<int>(std::max<int64_t>(1, quota / period));
}

namespace {

// From a file of lines that start with a name and a number.
std::optional<int64_t> entry_of(const std::filesystem::path& file, std::string_view wanted) {
  std::ifstream lines(file);
  int64_t number = 0;
  for (std::string name, rest; lines >> name >> number && std::getline(lines, rest);) {
    if (name == wanted) return number;
  }
  return std::nullopt;
}

// The limit of a control group, of either version, less what cannot be evicted from it.
int64_t room_in(const std::filesystem::path& group) {
  int64_t limit = 0;
  if (!(std::ifstream(group / "memory.max") >> limit) && !(std::ifstream(group / "memory.limit_in_bytes") >> limit))
    return INT64_MAX;
  return limit -
         entry_of(group / "memory.stat", "anon").value_or(entry_of(group / "memory.stat", "total_rss").value_or(0));
}

}  // namespace

std::optional<int64_t> available_memory() {
  const std::optional<int64_t> kibibytes = entry_of("/proc/meminfo", "MemAvailable:");
  return kibibytes ? std::optional(1024 * (*kibibytes + entry_of("/proc/meminfo", "SwapFree:").value_or(0)))
                   : std::nullopt;
}

int64_t spare_memory() {
  int64_t bytes = 1024 * entry_of("/proc/meminfo", "MemAvailable:").value_or(0);
  std::ifstream groups("/proc/self/cgroup");
  for (std::string number, controllers, path;
       std::getline(groups, number, ':') && std::getline(groups, controllers, ':') && std::getline(groups, path);) {
    if (!controllers.empty() && controllers != "memory") continue;
    std::filesystem::path group = std::filesystem::path("/sys/fs/cgroup") / controllers;
    bytes = std::min(bytes, room_in(group));
    for (const std::filesystem::path& part : std::filesystem::path(path).relative_path())
      bytes = std::min(bytes, room_in(group /= part));
  }
  return bytes;
}

}  // namespace cinch::device::cpu
