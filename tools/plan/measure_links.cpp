#include <algorithm>
#include <array>
#include <functional>
#include <set>
#include <thread>

#include "core/clock.h"
#include "core/median.h"
#include "device/cpu/machine.h"
#include "parallel/plan/allowance.h"
#include "tools/plan/plan.h"
#include "train/setup/device.h"

namespace cinch::tools {
namespace {

using distributed::Collective;
using distributed::World;

// Times collectives between rank 0 and a peer, on messages like a run's, and more of them than a cache holds.
class LinkTimer {
 public:
  LinkTimer(const train::Device& device, World& world, int peer)
      : device_(device),
        world_(world),
        transfer_(world.rank() == 0 ? Collective{Kind::Receive, peer} : Collective{Kind::Send, 0}),
        takes_part_(world.rank() == 0 || world.rank() == peer),
        communicator_(
            device.connect(world, {{0, peer}},
                           takes_part_ ? std::vector{transfer_, {Kind::AllReduce, -1, 0}} : std::vector<Collective>{})),
        memory_(device.backend->allocate(takes_part_ ? kValues * device::kF32Bytes : 0, "timing links")) {}

  parallel::Link time() {
    const double bytes = kValues * device::kF32Bytes;
    const double gather = seconds({Kind::AllGather, -1, 0});
    const double reduce = seconds({Kind::ReduceScatter, -1, 0});
    parallel::Link link{latency(), bytes / seconds(transfer_), bytes / 2 / gather, bytes / 2 / reduce};
    if (device_.gpu != nullptr) return link;
    const double busy =
        busy_seconds({Kind::AllGather, -1, 0}, gather) + busy_seconds({Kind::ReduceScatter, -1, 0}, reduce);
    link.cpu_share = std::min(1.0, busy / (gather + reduce));
    return link;
  }

 private:
  using Kind = Collective::Kind;
  using Tickets = std::vector<distributed::Communicator::Ticket>;

  static constexpr int64_t kValues = 24 << 20;

  Tickets post(const Collective& collective, int64_t values, int64_t count) {
    Tickets tickets;
    for (int64_t index = 0; index < count && takes_part_; ++index) {
      const auto message = device::Tensor::packed(memory_.get() + index * values * device::kF32Bytes, values, 1);
      tickets.push_back(communicator_->post(collective, message, std::nullopt));
    }
    return tickets;
  }

  Tickets post_all(const Collective& collective) {
    const int64_t values = device_.gpu != nullptr ? 8 << 20 : 1 << 20;
    return post(collective, values, kValues / values);
  }

  void wait(const Tickets& tickets) {
    for (const auto ticket : tickets) communicator_->wait(ticket);
  }

  // One lost packet can stall a round.
  double median_seconds(const std::function<void()>& work) {
    std::array<double, 4> rounds{};
    for (double& round : rounds) {
      world_.all_gather("");
      const Clock::time_point start = Clock::now();
      work();
      device_.backend->stream().finish();
      round = seconds_since(start);
    }
    // The first connects, and touches the memory.
    return std::max(median_of({rounds.begin() + 1, rounds.end()}), 1e-9);
  }

  double seconds(const Collective& collective) {
    return median_seconds([&] { wait(post_all(collective)); });
  }

  double latency() {
    constexpr int kCalls = 200;
    const auto calls = [&] {
      for (int call = 0; call < kCalls; ++call) wait(post({Kind::AllReduce, -1, 0}, 64, 1));
    };
    return median_seconds(calls) / kCalls / 2;
  }

  // The time in the library, when it is called only now and then, as between ops.
  double busy_seconds(const Collective& collective, double likely_seconds) {
    double busy = 0;
    const auto timed = [&](const std::function<void()>& work) {
      const Clock::time_point start = Clock::now();
      work();
      busy += seconds_since(start);
    };
    world_.all_gather("");
    Tickets tickets;
    timed([&] { tickets = post_all(collective); });
    for (const Clock::time_point start = Clock::now(); seconds_since(start) < 2 * likely_seconds;) {
      std::this_thread::sleep_for(std::chrono::milliseconds(1));
      timed([&] { communicator_->poll(); });
    }
    timed([&] { wait(tickets); });
    return busy;
  }

  const train::Device& device_;
  World& world_;
  Collective transfer_;
  bool takes_part_;
  std::unique_ptr<distributed::Communicator> communicator_;
  device::Memory memory_;
};

}  // namespace

int64_t usable_memory(const device::DeviceInfo& info) {
  return info.free_bytes ? std::max(*info.free_bytes - parallel::kHeldBack, parallel::kHeldBack / 2)
                         : parallel::kUnlimited;
}

MachineSurvey survey_links(const train::Device& opened, World& world) {
  const std::vector<train::Affinity>& affinities = opened.affinities;
  const device::DeviceInfo info = opened.backend->info();
  const bool on_gpu = opened.gpu != nullptr;
  MachineSurvey survey{*parallel::built_in_machine(on_gpu ? parallel::machine_of_gpus({info.name}) : "cpu"),
                       opened.kind};
  parallel::Machine& machine = survey.machine;
  machine.name = info.name;
  machine.measured = true;
  machine.grouped_matmul = opened.backend->stream().takes_device_counts(device::DType::BF16);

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
    machine.memory = usable_memory(info);
  } else {
    machine.cores =
        std::max(1, std::min(device::cpu::count_cores(survey.cpus), device::cpu::cpu_quota().value_or(INT32_MAX)));
  }
  survey.timed_inside = near.size() > 1;
  survey.timed_between = !far.empty();
  if (survey.timed_inside) machine.inside = LinkTimer(opened, world, near[1]).time();
  if (survey.timed_between) {
    machine.between = LinkTimer(opened, world, far[0]).time();
    machine.ranks_per_node = static_cast<int>(near.size());
  }
  return survey;
}

}  // namespace cinch::tools
