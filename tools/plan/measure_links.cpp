#include <algorithm>
#include <set>

#include "core/clock.h"
#include "device/cpu/machine.h"
#include "tools/plan/plan.h"
#include "train/setup/device.h"

namespace cinch::tools {
namespace {

using distributed::Collective;
using distributed::World;

// Between rank 0 and `peer`, on blocks like a run's, and more of them than a cache holds.
parallel::Link time_link(const train::Device& device, World& world, int peer) {
  constexpr int64_t kValues = 24 << 20;
  const int64_t block = device.gpu != nullptr ? 8 << 20 : 1 << 20;
  const auto communicator = device.connect(world, {{0, peer}});
  const bool takes_part = world.rank() == 0 || world.rank() == peer;
  const device::Memory memory = device.backend->allocate(takes_part ? kValues * device::kF32Bytes : 0, "timing links");
  const auto seconds_each = [&](const Collective& collective, int64_t values, int64_t count) {
    double seconds = 0;
    for (int round = 0; round < 4; ++round) {  // The first connects, and touches the memory.
      world.all_gather("");
      const Clock::time_point start = Clock::now();
      for (int64_t index = 0; index < count && takes_part; ++index) {
        const auto message = device::Tensor::packed(memory.get() + index * values * device::kF32Bytes, 1, values);
        communicator->wait(communicator->post(collective, message, std::nullopt));
      }
      device.backend->stream().finish();
      if (round > 0) seconds += seconds_since(start);
    }
    return std::max(seconds, 1e-9) / static_cast<double>(3 * count);
  };
  const auto bandwidth = [&](const Collective& collective) {
    return static_cast<double>(block * device::kF32Bytes) / seconds_each(collective, block, kValues / block);
  };
  return {seconds_each({Collective::Kind::AllReduce, 0, 0}, 64, 200) / 2,
          bandwidth(world.rank() == 0 ? Collective{Collective::Kind::Receive, peer}
                                      : Collective{Collective::Kind::Send, 0}),
          bandwidth({Collective::Kind::Broadcast, peer, 0}), bandwidth({Collective::Kind::Reduce, 0, 0})};
}

}  // namespace

MachineSurvey survey_links(train::DeviceKind device, World& world) {
  const train::Device opened = train::open_device(device, false, world);
  const std::vector<train::Affinity>& affinities = opened.affinities;
  const device::DeviceInfo info = opened.backend->info();
  const bool on_gpu = opened.gpu != nullptr;
  MachineSurvey survey{*parallel::built_in_machine(on_gpu ? parallel::machine_of_gpu(info.name) : "cpu"), opened.kind};
  parallel::Machine& machine = survey.machine;
  machine.name = info.name;
  machine.measured = true;

  std::set<int> cpus;
  std::vector<int> near;
  std::vector<int> far;
  for (int rank = 0; rank < world.size(); ++rank) {
    (affinities[rank].host == affinities[0].host ? near : far).push_back(rank);
    if (affinities[rank].host == affinities[0].host)
      cpus.insert(affinities[rank].cpus.begin(), affinities[rank].cpus.end());
  }
  survey.cpus.assign(cpus.begin(), cpus.end());
  if (on_gpu) {
    constexpr int64_t kLibraries = int64_t{2} << 30;
    machine.memory = std::max(info.free_bytes.value_or(machine.memory) - kLibraries, kLibraries / 2);
  } else {
    machine.cores =
        std::max(1, std::min(device::cpu::count_cores(survey.cpus), device::cpu::cpu_quota().value_or(INT32_MAX)));
  }
  survey.timed_inside = near.size() > 1;
  survey.timed_between = !far.empty();
  if (survey.timed_inside) machine.inside = time_link(opened, world, near[1]);
  if (survey.timed_between) {
    machine.between = time_link(opened, world, far[0]);
    machine.ranks_per_node = static_cast<int>(near.size());
  }
  return survey;
}

}  // namespace cinch::tools
