#include "cli/ranks.h"

#include <linux/magic.h>
#include <sys/vfs.h>

#include <algorithm>
#include <array>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <fstream>
#include <thread>

#include "core/output.h"
#include "core/settings_tree.h"
#include "device/cpu/machine.h"
#include "distributed/launcher.h"
#include "distributed/mpi/world.h"
#include "io/file/checksum.h"
#include "io/file/files.h"
#include "launch/mpi_family.h"

namespace cinch::cli {
namespace {

namespace fs = std::filesystem;

constexpr std::chrono::seconds kHeadStart(2);
constexpr std::chrono::days kLocksKept(7);

std::string digest(const std::string& text) { return io::hexadecimal(io::checksum(std::as_bytes(std::span(text)))); }

fs::path launches_folder() {
  const char* cache = std::getenv("XDG_CACHE_HOME");
  const bool has_home = std::getenv("HOME") != nullptr;
  return (cache != nullptr && *cache != '\0' ? cache : expand_home(has_home ? "~/.cache" : "/tmp")) / "cinch/launches";
}

// There, one name is another file on each machine.
bool is_on_local_disk(const fs::path& output) {
  constexpr std::array<int64_t, 5> kLocal{EXT4_SUPER_MAGIC, XFS_SUPER_MAGIC, BTRFS_SUPER_MAGIC, TMPFS_MAGIC,
                                          OVERLAYFS_SUPER_MAGIC};
  struct statfs system {};
  fs::path path = fs::absolute(output);
  while (statfs(path.c_str(), &system) != 0 && path.has_relative_path()) path = path.parent_path();
  return std::ranges::find(kLocal, system.f_type) != kLocal.end();
}

void remove_old_launches(const fs::path& launches) {
  std::error_code raced;
  for (const fs::path& launch : io::list_folder(launches)) {
    const fs::file_time_type time = fs::last_write_time(launch, raced);
    if (!raced && time < fs::file_time_type::clock::now() - kLocksKept) fs::remove_all(launch, raced);
  }
}

// Launchers give rank 0 the standard input, so it gets the lock first.
void wait_for(const fs::path& file) {
  const auto end = std::chrono::steady_clock::now() + kHeadStart;
  while (!io::is_reachable(file) && std::chrono::steady_clock::now() < end) {
    std::this_thread::sleep_for(std::chrono::milliseconds(20));
  }
}

// The words after the program's name, each ended by a zero byte.
std::string command_line() {
  std::ifstream file("/proc/self/cmdline", std::ios::binary);
  const std::string words(std::istreambuf_iterator<char>(file), {});
  return words.substr(words.find('\0') + 1);
}

// The same in the tasks of a launch that have the same work.
fs::path lock_of(const fs::path& output) {
  const std::string host = !output.empty() && is_on_local_disk(output) ? device::cpu::host_name() : "";
  return launches_folder() / digest(distributed::launch_name()) /
         digest(host + '\0' + fs::current_path().string() + '\0' + command_line());
}

// Ranks work on one model. With commands of their own, they would compute a mixture, or wait for each other for ever.
void check_same_command(distributed::World& world) {
  require_same(world, command_line(),
               "the arguments differ from rank 0's, but the ranks of this command work as one. Give all the same, or "
               "give each command its own mpirun or srun");
}

}  // namespace

int report_error(const std::exception& error) {
  std::fprintf(stderr, "cinch: error: %s\n", error.what());
  const auto* known = dynamic_cast<const Error*>(&error);
  return known != nullptr ? known->exit_status() : kExitFailure;
}

int run_on_all_ranks(const std::function<void(distributed::World&)>& work) {
  let_writes_fail();
  const std::unique_ptr<distributed::World> world = distributed::join_world();
  const distributed::LaunchInfo launch = distributed::launch_info();
  if (launch.tasks > 0 && launch.tasks != world->size()) {
    const InputError error(
        "the launcher started {} tasks, but MPI sees {}. This cinch uses {}: start it with that library's own "
        "mpirun, or with srun --mpi=pmix (Open MPI), --mpi=cray_shasta (Cray) or --mpi=pmi2 (MPICH, and Intel MPI with "
        "I_MPI_PMI_LIBRARY naming Slurm's libpmi2.so)",
        launch.tasks, world->size(), distributed::mpi::library());
    return launch.rank == 0 ? report_error(error) : error.exit_status();
  }
  if (launch.tasks_of_shell > 1) {
    fmt::print(
        stderr,
        "note: running as one rank; to use all {} tasks of `srun --pty`, start it with `srun --overlap --mpi={}`\n",
        launch.tasks_of_shell, launch::slurm_plugin(launch::mpi_family()));
  }
  try {
    check_same_command(*world);
    work(*world);
    return 0;
  } catch (const distributed::SharedError& error) {
    return world->rank() == 0 ? report_error(error) : error.exit_status();
  } catch (const std::exception& error) {
    if (world->size() == 1) return report_error(error);
    world->abort(report_error(RunError("on rank {}: {}", world->rank(), error.what())));
  }
  return kExitFailure;
}

// MPI cannot tell tasks of each other's commands: it starts once in a task, and waits for all of them. So a task locks
// its command by making a link, which is atomic on network file systems too, in a folder of the launch.
bool is_own_work(const fs::path& output) {
  const distributed::LaunchInfo launch = distributed::launch_info();
  if (!launch.launched || launch.tasks == 1 || (output.empty() && distributed::has_own_streams())) return true;
  const fs::path lock = lock_of(output);
  const fs::path folder = lock.parent_path();
  const std::string rank = std::to_string(launch.rank);
  std::error_code failure;
  const bool is_new = fs::create_directories(folder, failure);
  // Without locks, work may be done twice, but none is left undone.
  if (failure) return true;
  if (is_new) remove_old_launches(folder.parent_path());
  if (launch.rank != 0) wait_for(folder / "begun");
  fs::create_symlink(rank, lock, failure);
  fs::create_directory(folder / "begun", failure);
  const fs::path owner = fs::read_symlink(lock, failure);
  return failure || owner == rank;
}

void run_with_help(const fs::path& output, const std::function<void()>& work,
                   const std::function<void(const HasEnded&)>& help) {
  if (!distributed::launch_info().launched) return work();
  const fs::path ended = lock_of(output) += ".ended";
  if (!is_own_work(output)) return help([&] { return io::is_reachable(ended); });
  std::error_code ignored;
  fs::remove(ended, ignored);
  try {
    work();
  } catch (...) {
    fs::create_directory(ended, ignored);
    throw;
  }
  fs::create_directory(ended, ignored);
}

}  // namespace cinch::cli
