#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <span>
#include <vector>

#include "device/backend.h"
#include "distributed/heartbeat.h"
#include "distributed/world.h"
#include "parallel/plan/update.h"
#include "parallel/runtime/tracer.h"

namespace cinch::parallel {

// The tokens of a pass that extends a cache, with their positions and rows as in device::Attention.
struct CachedTokens {
  std::vector<int32_t> ids, positions, rows;
};

// Fills packed values with a box of a tensor.
using ReadWeights = std::function<void(const Parameter&, const Box&, std::span<float>)>;

// Holds one rank's memory and walks its programs. It makes no decisions. All ranks call the same methods in turn.
class Executor {
 public:
  // Allocates all that the programs use. `communicator` is for the plan's groups. The other arguments must outlive it.
  Executor(const Plan& plan, device::Backend& backend, distributed::World& world,
           std::unique_ptr<distributed::Communicator> communicator);

  // On a GPU, the first use of a kernel or shape may wait for the whole device, and so for a peer that is waiting for
  // this rank. This runs every op once, alone, on meaningless values.
  void warm_up_ops();

  const Plan& plan() const { return plan_; }
  const RankPlan& rank_plan() const { return own_; }
  // What this rank updates.
  const std::vector<Block>& blocks() const { return blocks_; }
  const Share& share_of(const Block& block) const { return own_.shares.shares[block.share]; }
  // Of a block: its weights as the model computes with them, its gradient, its f32 weights and a state of the
  // optimizer.
  device::Tensor weights(const Block& block) const { return placed(block, share_of(block).weights(block.values())); }
  device::Tensor gradient(const Block& block) const { return placed(block, share_of(block).gradients(block.values())); }
  device::Tensor master(const Block& block) const { return placed(block, share_of(block).master(block.values())); }
  device::Tensor state(const Block& block, int64_t index) const {
    return placed(block, share_of(block).state(index, block.values()));
  }
  // Sets the weights of blocks(), which `read` gives packed. It does not communicate: the next pass shares them.
  void load_weights(const ReadWeights& read);

  // For the replica's first micro-batches, as whole sequences end to end. Only a rank that reads tokens need call it. A
  // target may be device::kMasked. With Execution::documents, `positions` count from the start of each token's document
  // within its sequence. A GPU pays for every document, so padding is best made one long one.
  void set_tokens(std::span<const int32_t> tokens, std::span<const int32_t> targets,
                  std::span<const int32_t> positions = {});
  // The two halves of a step. Neither waits for the device. The first leaves each block's gradient on its owner:
  // `loss_scale` times that of the losses summed over all replicas. The second changes nothing if their norm is not
  // finite, or if any rank has abandoned the step.
  struct Step {
    int64_t sequences = 0;  // Zero for the plan's batch. See Plan::micro_batches_of.
    bool takes_norms = false;
  };
  void train(float loss_scale, Step step);
  void train(float loss_scale) { train(loss_scale, {}); }
  void update(double lr, int64_t update, const Votes& votes);
  // Waits for the device. The routers' sums are then known too, with a row for each layer, and any norms' sums.
  Agreement agreement();
  std::span<const float> router_sums() const;
  std::span<const float> squares(Norm norm) const;

  // With Execution::scores_documents: whether set_tokens() and evaluate() go by documents. train() must not follow.
  void score_documents(bool wanted);
  bool has_documents() const { return plan_.execution.documents || scores_documents_; }
  // All replicas take as many.
  void evaluate(int micro_batches);
  // The first `tokens` losses on the rank that reports them, and none on the others. Waits for the device.
  std::span<const float> losses(int64_t tokens);
  // One of RankPlan's prefills or decodes, and the logits that a decode left for a row. The second waits for the
  // device.
  void run_cached(const Program& program, const CachedTokens& tokens);
  std::vector<float> logits(int64_t row);

  // Shows each action in `heartbeat`. Once `must_abandon` holds in a pass, the rank leaves out all further
  // ops, and so ends soon, with results that mean nothing. It still communicates all that other ranks wait for.
  void watch(distributed::Heartbeat& heartbeat, std::function<bool()> must_abandon);
  bool has_abandoned() const { return has_abandoned_; }

  // Tells `tracer` of all that follows, until it is given null.
  void trace(Tracer* tracer) { tracer_ = tracer; }

 private:
  using Ticket = distributed::Communicator::Ticket;

  device::Tensor tensor(const Program& program, const Operand& operand, int micro) const;
  device::Tensor front(Region region, int64_t tokens) const;
  device::Tensor placed(const Block& block, const Operand& values) const {
    return tensor(own_.train, block.shaped(values), 0);
  }
  // Calls visit(tokens of the first `count`, their first place among those of a context-parallel rank).
  void for_each_chunk(int64_t count, int context_rank, const std::function<void(Range, int64_t)>& visit) const;
  void upload_own(Region region, std::span<const int32_t> values, std::vector<int32_t>& own);
  void reset_positions();
  std::span<const int32_t> positions_in(int micro) const;
  struct MicroBatches {
    int own = 1;
    int most = 1;  // Of any replica.
  };
  void run(const Program& program, MicroBatches micro_batches, model::Pass pass);
  std::span<const device::Tensor> operands_of(const Program& program, const Action& action);
  Ticket post(const Op& op, std::span<const device::Tensor> operands, const model::Pass& pass,
              std::optional<Ticket> reserved);
  void show(const Action& action, const Op& op) const;
  void clear(Region region);

  const Plan& plan_;
  int rank_;
  int64_t tokens_;  // Of a micro-batch.
  RankPlan own_;
  std::vector<Block> blocks_;
  device::Backend& backend_;
  device::Stream& stream_;
  std::unique_ptr<distributed::Communicator> communicator_;
  std::vector<device::Memory> regions_;
  std::vector<float> gathered_losses_, losses_;
  std::vector<float> sums_;
  std::vector<int32_t> ids_, positions_;  // The host's copies of this rank's.
  model::ReadBacks read_backs_;
  std::vector<device::Tensor> operands_;
  Tracer* tracer_ = nullptr;
  distributed::Heartbeat* heartbeat_ = nullptr;
  std::function<bool()> must_abandon_;
  bool has_abandoned_ = false;
  bool are_weights_shared_ = false;  // Since their owners last changed them.
  bool are_frozen_shared_ = false;   // Since they were loaded. A step gathers only the others.
  bool scores_documents_ = false;
  bool takes_norms_ = false;
};

}  // namespace cinch::parallel
