#pragma once

#include <functional>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "core/error.h"
#include "distributed/communicator.h"

namespace cinch::distributed {

// The ranks of a job, and the small host messages by which they agree. Every method but abort() is collective.
class World {
 public:
  virtual ~World() = default;

  virtual int rank() const = 0;
  virtual int size() const = 0;
  // Every rank's bytes, in rank order.
  virtual std::vector<std::string> all_gather(const std::string& mine) = 0;
  // For tensors in host memory. All ranks pass the same groups. The communicator must not outlive the world.
  virtual std::unique_ptr<Communicator> connect(const std::vector<Group>& groups) = 0;
  // Ends every rank, for a failure that the others do not know of.
  [[noreturn]] virtual void abort(int exit_status) = 0;
};

// One process, with no MPI behind it.
std::unique_ptr<World> solo_world();

// MPI's world if a launcher started this process, and the solo world if not.
std::unique_ptr<World> join_world();

// An error that all ranks throw at the same point, so one can report it and all can leave in order.
class SharedError : public Error {
 public:
  using Error::Error;
};

// Runs `work`, which must not communicate. If it throws on any rank, all throw the first such rank's error.
void together(World& world, const std::function<void()>& work);

// The same, for work that rank 0 alone does. All ranks get its result.
std::string on_first_rank(World& world, const std::function<std::string()>& work);

// Replaces each value by its sum over the ranks, taken in rank order, so that all get the same bits.
void sum_over_ranks(World& world, std::span<double> values);
int64_t max_over_ranks(World& world, int64_t value);
inline bool on_any_rank(World& world, bool holds) { return max_over_ranks(world, holds ? 1 : 0) > 0; }

}  // namespace cinch::distributed
