#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "device/backend.h"
#include "distributed/heartbeat.h"
#include "distributed/world.h"
#include "parallel/plan/program.h"
#include "parallel/runtime/tracer.h"

namespace cinch::parallel {

// The tokens of a pass that extends a cache, with their positions and rows as in device::Attention.
struct CachedTokens {
  std::vector<int32_t> ids, positions, rows;
};

// Holds one rank's memory and walks its programs. It makes no decisions. All ranks call the same methods in turn.
class Executor {
 public:
  // Allocates all that the programs use. `communicator` is for the plan's groups. The other arguments must outlive it.
  Executor(const Plan& plan, device::Backend& backend, distributed::World& world,
           std::unique_ptr<distributed::Communicator> communicator);

  // On a GPU, the first use of a kernel, shape or link may wait for the whole device, and so for a peer that is waiting
  // for this rank. These two use each once on meaningless values: first every op, alone, and then every collective.
  void warm_up_ops();
  void warm_up_collectives();

  const Plan& plan() const { return plan_; }
  const RankPlan& rank_plan() const { return own_; }
  // A block that this rank holds, in kWeights or kGradients.
  device::Tensor block(const Block& block, Region region) const;

  // For the replica's first micro-batches, end to end. Only a rank that reads tokens need call it. A target may be
  // device::kMasked. With Execution::documents, `positions` count from the start of each token's document within its
  // sequence. A GPU pays for every document, so padding is best made one long one.
  void set_tokens(std::span<const int32_t> tokens, std::span<const int32_t> targets,
                  std::span<const int32_t> positions = {});
  // Leaves each block's gradient on its owner: `loss_scale` times that of the losses summed over all replicas.
  void train(float loss_scale);
  void evaluate(int micro_batches);
  // The first `tokens` losses on the rank that reports them, and none on the others. Waits for the device.
  std::span<const float> losses(int64_t tokens);
  double summed_loss(int64_t tokens);
  // One of RankPlan's prefills or decodes, and the logits that a decode left for a row. The second waits for the
  // device.
  void run_cached(const Program& program, const CachedTokens& tokens);
  std::vector<float> logits(int64_t row);
  // After train(): the routers' sums over all ranks, a row for each layer. Empty for a dense model. Waits for the
  // device.
  std::span<const float> router_sums();
  // Muon's iteration, on what the hidden matrices' gradients hold. It is never abandoned.
  void orthogonalize();
  void all_gather_weights();
  void sum_over_ranks(const device::Tensor& tensor);

  // Shows each action in `heartbeat`. Once `must_abandon` holds, train() and evaluate() leave out the rest of their
  // ops, and so end soon, with results that mean nothing. They still communicate all that other ranks wait for.
  void watch(distributed::Heartbeat& heartbeat, std::function<bool()> must_abandon);
  bool has_abandoned() const { return has_abandoned_; }

  // Tells `tracer` of all that follows, until it is given null.
  void trace(Tracer* tracer) { tracer_ = tracer; }
  void enter(const Activity& activity) const {
    if (tracer_ != nullptr) tracer_->enter(activity);
  }

 private:
  using Ticket = distributed::Communicator::Ticket;

  device::Tensor tensor(const Program& program, const Operand& operand, int micro) const;
  device::Tensor front(Region region, int64_t tokens) const;
  device::Tensor router_region() const;
  void set_positions(std::span<const int32_t> positions);
  // Without `computes`, only the collectives.
  void run(const Program& program, int micro_batches, model::Pass pass, bool computes = true);
  std::span<const device::Tensor> operands_of(const Program& program, const Action& action);
  Ticket post(const Op& op, std::span<const device::Tensor> operands, const model::Pass& pass,
              std::optional<Ticket> mark);
  void show(const Action& action, const Op& op) const;
  void zero_gradients();

  const Plan& plan_;
  int rank_;
  RankPlan own_;
  device::Stream& stream_;
  std::unique_ptr<distributed::Communicator> communicator_;
  std::vector<device::Memory> regions_;
  std::vector<float> losses_;
  std::vector<float> router_sums_;
  std::vector<int64_t> documents_;  // How many start in each micro-batch.
  model::ReadBacks read_backs_;
  std::vector<device::Tensor> operands_;
  Tracer* tracer_ = nullptr;
  distributed::Heartbeat* heartbeat_ = nullptr;
  std::function<bool()> must_abandon_;
  bool has_abandoned_ = false;
};

}  // namespace cinch::parallel
