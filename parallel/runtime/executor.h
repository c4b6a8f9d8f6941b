#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "device/backend.h"
#include "distributed/world.h"
#include "parallel/plan/program.h"

namespace cinch::parallel {

// Holds one rank's memory and walks its programs. It makes no decisions. All ranks call the same methods in turn.
class Executor {
 public:
  // Allocates all that the programs use. The plan, the back end and the world must outlive it.
  Executor(const Plan& plan, device::Backend& backend, distributed::World& world);

  const RankPlan& rank_plan() const { return own_; }
  // A block that this rank holds, in kWeights or kGradients.
  device::Tensor block(const Block& block, Region region) const;

  // For the replica's first micro-batches, end to end. Only a rank that reads tokens need call it.
  void set_tokens(std::span<const int32_t> tokens, std::span<const int32_t> targets);
  // Leaves each block's gradient on its owner: `loss_scale` times that of the losses summed over all replicas.
  void train(float loss_scale);
  void evaluate(int micro_batches);
  // The sum of the first `tokens` losses on the rank that reports them, and zero on the others. Waits for the device.
  double summed_loss(int64_t tokens);
  void publish_weights();

 private:
  device::Tensor tensor(const Program& program, const Operand& operand, int micro) const;
  device::Tensor front(Region region, int64_t values) const;
  void run(const Program& program, int micro_batches, float loss_scale);

  const Plan& plan_;
  int rank_;
  RankPlan own_;
  device::Stream& stream_;
  std::unique_ptr<distributed::Communicator> communicator_;
  std::vector<device::Memory> regions_;
  std::vector<float> losses_;
};

}  // namespace cinch::parallel
