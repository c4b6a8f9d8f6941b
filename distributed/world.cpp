#include "distributed/world.h"

#include <algorithm>
#include <cmath>
#include <cstdlib>
#include <cstring>

#include "distributed/launcher.h"
#include "distributed/mpi/world.h"

namespace cinch::distributed {
namespace {

class SoloCommunicator final : public Communicator {
 public:
  Ticket post(const Collective& /*collective*/, device::Tensor /*tensor*/, std::optional<Ticket> /*mark*/) override {
    throw std::logic_error("internal error: one rank has nothing to exchange");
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

std::unique_ptr<World> solo_world() { return std::make_unique<SoloWorld>(); }

// Without a launcher, MPI would start a daemon of its own: slow, and forbidden on some login nodes.
std::unique_ptr<World> join_world() { return launch_info().launched ? mpi::start_world() : solo_world(); }

void together(World& world, const std::function<void()>& work) {
  std::string outcome;  // Empty, or the exit status as one byte and then the message.
  try {
    work();
  } catch (const Error& error) {
    outcome = static_cast<char>(error.exit_status()) + std::string(error.what());
  } catch (const std::exception& error) {
    outcome = static_cast<char>(kExitFailure) + std::string(error.what());
  }
  const std::vector<std::string> outcomes = world.all_gather(outcome);
  const auto failed = std::find_if(outcomes.begin(), outcomes.end(), [](const auto& text) { return !text.empty(); });
  if (failed == outcomes.end()) return;
  const auto rank = failed - outcomes.begin();
  throw SharedError(failed->front(), (rank == 0 ? "" : fmt::format("on rank {}: ", rank)) + failed->substr(1));
}

std::string on_first_rank(World& world, const std::function<std::string()>& work) {
  std::string result;
  together(world, [&] {
    if (world.rank() == 0) result = work();
  });
  return world.all_gather(result).front();
}

void sum_over_ranks(World& world, std::span<double> values) {
  const std::string mine(reinterpret_cast<const char*>(values.data()), values.size_bytes());
  std::fill(values.begin(), values.end(), 0.0);
  std::vector<double> theirs(values.size());
  for (const std::string& bytes : world.all_gather(mine)) {
    ensure(bytes.size() == values.size_bytes(), "all ranks sum as many values");
    std::memcpy(theirs.data(), bytes.data(), bytes.size());
    std::transform(values.begin(), values.end(), theirs.begin(), values.begin(), std::plus());
  }
  // The sign of a NaN means nothing, but would be printed.
  std::replace_if(
      values.begin(), values.end(), [](double value) { return std::isnan(value); }, NAN);
}

int64_t max_over_ranks(World& world, int64_t value) {
  for (const std::string& text : world.all_gather(std::to_string(value))) {
    value = std::max<int64_t>(value, std::stoll(text));
  }
  return value;
}

}  // namespace cinch::distributed
