#include "distributed/world.h"

#include <algorithm>
#include <cmath>
#include <cstdlib>

#include "distributed/launcher.h"
#include "distributed/mpi/world.h"

namespace cinch::distributed {
namespace {

class SoloCommunicator final : public Communicator {
 public:
  Ticket post(const Collective& /*collective*/, device::Tensor /*tensor*/, std::optional<Ticket> /*mark*/) override {
    throw std::logic_error("internal error: one rank has nothing to send");
  }
  Ticket post_all_to_all(int /*group*/, std::span<const AllToAllPart> /*parts*/) override { return post({}, {}, {}); }
  void wait(Ticket /*ticket*/) override {}
  void poll() override {}
};

class SoloWorld final : public World {
 public:
  int rank() const override { return 0; }
  int size() const override { return 1; }
  std::vector<std::string> all_gather(const std::string& mine) override { return {mine}; }
  std::unique_ptr<Communicator> connect(const std::vector<Group>& /*groups*/) override {
    return std::make_unique<SoloCommunicator>();
  }
  [[noreturn]] void abort(int exit_status) override { std::_Exit(exit_status); }
};

}  // namespace

std::string World::broadcast(std::string mine, int root) {
  if (rank() != root) mine.clear();
  return std::move(all_gather(mine)[root]);
}

std::vector<std::string> World::gather(const std::string& mine) {
  std::vector<std::string> all = all_gather(mine);
  if (rank() > 0) all.clear();
  return all;
}

int64_t World::max(int64_t mine) { return std::ranges::max(distributed::all_gather(*this, mine)); }

std::unique_ptr<World> solo_world() { return std::make_unique<SoloWorld>(); }

// Without a launcher, MPI would start a daemon of its own: slow, and forbidden on some login nodes.
std::unique_ptr<World> join_world() { return launch_info().launched ? mpi::start_world() : solo_world(); }

void sum_over_ranks(World& world, std::span<double> values) {
  const std::vector<double> mine(values.begin(), values.end());
  std::ranges::fill(values, 0.0);
  for (const std::vector<double>& theirs : all_gather(world, mine)) {
    ensure(theirs.size() == values.size(), "all ranks sum as many values");
    std::transform(values.begin(), values.end(), theirs.begin(), values.begin(), std::plus());
  }
  // The sign of a NaN means nothing, but would be printed.
  std::ranges::replace_if(
      values, [](double value) { return std::isnan(value); }, NAN);
}

}  // namespace cinch::distributed
