#include "train/train.h"

#include <sstream>

#include "core/text.h"
#include "device/cpu/machine.h"
#include "train/loop.h"

namespace cinch::train {

namespace {

int train_from_newest(const SettingsNode& tree, const EarlySettings& early, distributed::Monitor& monitor,
                      std::chrono::steady_clock::time_point start, std::FILE* log) {
  distributed::World& world = monitor.world();
  std::optional<io::RunDirectory> directory;
  std::istringstream newest_first(distributed::on_first_rank(world, [&] {
    directory.emplace(early.output);
    std::string names;
    for (const io::fs::path& checkpoint : io::list_checkpoints(early.output))
      names.insert(0, checkpoint.filename().string() + " ");
    return names;
  }));
  Origin origin{directory ? &*directory : nullptr};
  for (;;) {
    std::string name;
    if (!(newest_first >> name) && !origin.damaged.empty()) break;
    origin.checkpoint = name.empty() ? "" : early.output / "checkpoints" / name;
    try {
      Job job(tree, origin, monitor.heartbeat(), world);
      return run_loop(job, monitor, start, world.rank() == 0 ? log : nullptr);
    } catch (const distributed::SharedError& error) {
      if (error.exit_status() != kDamaged) throw;
      origin.damaged.emplace_back(origin.checkpoint, error.what());
    }
  }
  std::vector<std::string> causes;
  for (const auto& [checkpoint, cause] : origin.damaged) causes.push_back(cause);
  throw distributed::SharedError(
      kExitBadInput, join(causes, "; ") +
                         ". The run has no other checkpoint: restore one, or choose another `output` to start afresh");
}

}  // namespace

int train(const SettingsNode& tree, distributed::World& world, std::FILE* log) {
  const auto start = std::chrono::steady_clock::now();
  EarlySettings early;
  distributed::together(world, [&] { early = EarlySettings::read(tree); });
  distributed::Monitor monitor(world, {early.timeout, device::cpu::host_name()});
  try {
    const int status = train_from_newest(tree, early, monitor, start, log);
    monitor.dismiss();
    return status;
  } catch (const distributed::SharedError&) {
    monitor.dismiss();
    throw;
  }
}

}  // namespace cinch::train
