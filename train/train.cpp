#include "train/train.h"

#include "device/cpu/machine.h"
#include "train/loop.h"

namespace cinch::train {
namespace {

int train_from_newest(const SettingsNode& tree, const EarlySettings& early, distributed::Monitor& monitor,
                      Clock::time_point start, std::FILE* log) {
  RunFolder folder(early.output, monitor.world());
  for (;;) {
    try {
      Job job(tree, folder, monitor.world());
      return run_loop(job, monitor, start, monitor.world().rank() == 0 ? log : nullptr);
    } catch (const DamagedCheckpoint& error) {
      if (folder.checkpoint().empty()) throw;  // It is another run's.
      folder.pass_over(error);
    }
  }
}

}  // namespace

int train(const SettingsNode& tree, distributed::World& world, std::FILE* log) {
  const Clock::time_point start = Clock::now();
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
