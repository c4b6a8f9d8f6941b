#include "distributed/launcher.h"

#include <fcntl.h>
#include <fmt/core.h>
#include <sys/ioctl.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <string>

namespace cinch::distributed {
namespace {

std::optional<int> number_in(const char* variable) {
  const char* text = std::getenv(variable);
  return text == nullptr ? std::nullopt : std::optional(static_cast<int>(std::strtol(text, nullptr, 10)));
}

std::optional<int> columns_of(int descriptor) {
  winsize size{};
  if (ioctl(descriptor, TIOCGWINSZ, &size) != 0) return std::nullopt;
  return size.ws_col > 0 ? size.ws_col : 80;
}

struct Process {
  std::string name;
  pid_t parent = 0;
};

Process describe(pid_t pid) {
  Process process;
  std::ifstream status(fmt::format("/proc/{}/status", pid));
  for (std::string field, rest; status >> field; std::getline(status, rest)) {
    if (field == "Name:") status >> process.name;
    if (field == "PPid:") status >> process.parent;
  }
  return process;
}

bool is_launcher(const std::string& name) {
  constexpr std::array kNames{"mpirun", "mpiexec", "orterun", "prterun", "prte", "hydra_pmi_proxy"};
  return std::any_of(kNames.begin(), kNames.end(), [&](const char* known) { return name.starts_with(known); });
}

}  // namespace

LaunchInfo launch_info() {
  // The variables for rank and size. Slurm's come last: mpirun inside an allocation starts its daemons through srun.
  constexpr std::array<std::array<const char*, 2>, 5> kLaunchers{{{"OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"},
                                                                  {"PMI_RANK", "PMI_SIZE"},
                                                                  {"PMI_ID", "PMI_SIZE"},
                                                                  {"PALS_RANKID", "PMI_SIZE"},
                                                                  {"PMIX_RANK", "SLURM_STEP_NUM_TASKS"}}};
  for (const auto& [rank, size] : kLaunchers) {
    if (const auto index = number_in(rank)) return {true, *index, number_in(size).value_or(0)};
  }
  const int tasks = number_in("SLURM_STEP_NUM_TASKS").value_or(0);
  return tasks > 1 ? LaunchInfo{true, number_in("SLURM_PROCID").value_or(0), tasks} : LaunchInfo{};
}

std::optional<int> terminal_columns() {
  if (const auto columns = columns_of(STDERR_FILENO)) return columns;
  pid_t launcher = 0;
  for (pid_t pid = getppid(); pid > 1 && is_launcher(describe(pid).name); pid = describe(pid).parent) launcher = pid;
  std::error_code unreadable;
  const std::string target = std::filesystem::read_symlink(fmt::format("/proc/{}/fd/2", launcher), unreadable);
  if (!target.starts_with("/dev/pts/") && !target.starts_with("/dev/tty")) return std::nullopt;
  const int terminal = open(target.c_str(), O_WRONLY | O_NOCTTY | O_NONBLOCK | O_CLOEXEC);
  if (terminal < 0) return std::nullopt;
  const std::optional<int> columns = columns_of(terminal);
  close(terminal);
  return columns;
}

}  // namespace cinch::distributed
