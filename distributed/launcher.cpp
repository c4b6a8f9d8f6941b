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
#include <vector>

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
  return std::ranges::any_of(kNames, [&](const char* known) { return name.starts_with(known); });
}

// `part` is "cmdline" or "environ".
std::vector<std::string> words_of(pid_t pid, const char* part) {
  std::vector<std::string> words;
  std::ifstream file(fmt::format("/proc/{}/{}", pid, part));
  for (std::string word; std::getline(file, word, '\0');) words.push_back(word);
  return words;
}

// The process that the launcher started: this one, or a shell above it.
pid_t head_of_task() {
  const LaunchInfo launch = launch_info();
  const std::string mark = fmt::format("{}={}", launch.rank_variable, launch.rank);
  pid_t pid = getpid();
  for (pid_t parent = getppid(); parent > 0; parent = describe(pid).parent) {
    if (std::ranges::count(words_of(parent, "environ"), mark) == 0) break;
    pid = parent;
  }
  return pid;
}

// Such a command inherits the variables of the shell's task, though the step's other tasks will never join it. The
// tasks of an srun in that shell have no terminal, and only an interactive shell gives a command a process group of its
// own.
bool is_typed_into_slurms_shell() {
  if (!number_in("SLURM_PTY_PORT") || number_in("OMPI_COMM_WORLD_RANK") || number_in("MPI_LOCALRANKID")) return false;
  return getpgrp() != getsid(0) && std::ifstream("/dev/tty").is_open();
}

std::string values_of(std::initializer_list<const char*> variables) {
  std::string values;
  for (const char* variable : variables) {
    if (const char* value = std::getenv(variable)) values += fmt::format("{}={} ", variable, value);
  }
  return values;
}

}  // namespace

LaunchInfo launch_info() {
  const int tasks = number_in("SLURM_STEP_NUM_TASKS").value_or(0);
  if (is_typed_into_slurms_shell()) return {.tasks_of_shell = tasks};
  // The variables for rank and size. Slurm's come last: mpirun inside an allocation starts its daemons through srun.
  constexpr std::array<std::array<const char*, 2>, 5> kLaunchers{{{"OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"},
                                                                  {"PMI_RANK", "PMI_SIZE"},
                                                                  {"PMI_ID", "PMI_SIZE"},
                                                                  {"PALS_RANKID", "PMI_SIZE"},
                                                                  {"PMIX_RANK", "SLURM_STEP_NUM_TASKS"}}};
  for (const auto& [rank, size] : kLaunchers) {
    if (const auto index = number_in(rank)) return {true, *index, number_in(size).value_or(0), rank};
  }
  return tasks > 1 ? LaunchInfo{true, number_in("SLURM_PROCID").value_or(0), tasks, "SLURM_PROCID"} : LaunchInfo{};
}

int tasks_on_machine() {
  for (const char* variable : {"OMPI_COMM_WORLD_LOCAL_SIZE", "MPI_LOCALNRANKS", "PALS_LOCAL_SIZE"}) {
    if (const auto count = number_in(variable)) return std::max(1, *count);
  }
  return 1;
}

std::string launch_name() {
  // Inside an allocation, the tasks of mpirun lie in different steps of Slurm's, or in none.
  if (number_in("OMPI_COMM_WORLD_RANK")) {
    std::string name = values_of({"PMIX_NAMESPACE", "OMPI_MCA_orte_precondition_transports"});
    if (!name.empty()) return name;
  }
  // MPICH's proxies know their launch only by the address of mpiexec.
  const pid_t launcher = describe(head_of_task()).parent;
  const std::vector<std::string> words = words_of(launcher, "cmdline");
  const auto flag = std::ranges::find(words, "--control-port");
  if (words.end() - flag > 1) return flag[1];
  const std::string name =
      values_of({"I_MPI_HYDRA_UUID", "PALS_APID", "PMIX_NAMESPACE", "SLURM_JOB_ID", "SLURM_RESTART_COUNT"});
  if (name.empty()) {
    std::string boot;
    std::ifstream("/proc/sys/kernel/random/boot_id") >> boot;
    return fmt::format("{} {}", boot, launcher);
  }
  return name + (std::getenv("I_MPI_HYDRA_UUID") == nullptr ? values_of({"SLURM_STEP_ID"}) : "");
}

bool has_own_streams() {
  const pid_t head = head_of_task();
  return std::ranges::any_of(std::array{STDIN_FILENO, STDOUT_FILENO}, [&](int descriptor) {
    const auto of = [&](pid_t pid) { return fmt::format("/proc/{}/fd/{}", pid, descriptor); };
    std::error_code closed;
    return std::filesystem::is_regular_file(of(getpid()), closed) ||
           std::filesystem::read_symlink(of(getpid()), closed) != std::filesystem::read_symlink(of(head), closed);
  });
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
