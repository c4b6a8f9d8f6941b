#include "device/cpu/machine.h"

#include <fmt/core.h>
#include <omp.h>
#include <sched.h>
#include <sys/utsname.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <cstdlib>
#include <cstring>
#include <filesystem>
#include <fstream>
#include <numeric>
#include <set>

#include "core/error.h"
#include "device/cpu/control_groups.h"

namespace cinch::device::cpu {

namespace {

// None unless OpenMP binds threads.
std::vector<int> cpus_of_places() {
  std::set<int> cpus;
  for (int place = 0; omp_get_proc_bind() != omp_proc_bind_false && place < omp_get_num_places(); ++place) {
    std::vector<int> ids(omp_get_place_num_procs(place));
    omp_get_place_proc_ids(place, ids.data());
    cpus.insert(ids.begin(), ids.end());
  }
  return {cpus.begin(), cpus.end()};
}

}  // namespace

std::string host_name() {
  utsname names{};
  uname(&names);
  return names.nodename;
}

std::vector<int> allowed_cpus() {
  std::vector<int> cpus = cpus_of_places();
  if (!cpus.empty()) return cpus;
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

void restart_unbound(char** argv) {
  constexpr std::array kVariables{"OMP_PLACES", "OMP_PROC_BIND", "GOMP_CPU_AFFINITY", "KMP_AFFINITY"};
  if (std::ranges::none_of(kVariables, [](const char* name) { return std::getenv(name) != nullptr; })) return;
  const std::vector<int> cpus = cpus_of_places();
  if (cpus.empty()) return;
  allow_cpus(cpus);
  for (const char* name : kVariables) unsetenv(name);
  execv(std::filesystem::read_symlink("/proc/self/exe").c_str(), argv);
  throw RunError("cannot start again without OMP_PLACES and OMP_PROC_BIND: {}; unset them", std::strerror(errno));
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

std::optional<int> cpu_quota() { return ControlGroups{}.cores(); }

std::optional<int64_t> available_memory() {
  const std::optional<int64_t> kibibytes = entry_of("/proc/meminfo", "MemAvailable:");
  return kibibytes ? std::optional(1024 * (*kibibytes + entry_of("/proc/meminfo", "SwapFree:").value_or(0)))
                   : std::nullopt;
}

int64_t spare_memory() {
  return std::min(1024 * entry_of("/proc/meminfo", "MemAvailable:").value_or(0),
                  ControlGroups{}.spare_bytes().value_or(INT64_MAX));
}

}  // namespace cinch::device::cpu
