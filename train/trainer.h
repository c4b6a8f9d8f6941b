#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <vector>

#include "io/checkpoint/checkpoint.h"
#include "io/data/dataset.h"
#include "io/run/metrics.h"
#include "parallel/runtime/executor.h"
#include "train/setup/device.h"
#include "train/setup/settings.h"

namespace cinch::train {

// One rank's part of a run's state, and the steps that advance it. Its steps are collective, and give all ranks the
// same result.
class Trainer {
 public:
  // The references must outlive it. It connects the plan's ranks, unless they are `connected`.
  Trainer(const RunSettings& run, const parallel::Plan& plan, const io::Dataset& data, const Device& device,
          distributed::World& world, std::unique_ptr<distributed::Communicator> connected = nullptr);

  // Starts from model.init_from, or else from the seed.
  void initialize();
  // Without `with_optimizer`, its state stays zero. It may throw a DamagedCheckpoint.
  void restore(io::CheckpointReader& checkpoint, const io::RunPosition& position, bool with_optimizer);

  struct State {
    std::string name;
    const Parameter* parameter;
    Box box;
    device::Tensor values;
  };
  // What this rank must save.
  std::vector<State> owned_states() const;

  // As Executor::watch.
  void watch(distributed::Heartbeat& heartbeat, std::function<bool()> must_abandon);
  // Whether any rank has cut a pass short. Nothing may then follow but saving the state, which is untouched. It asks
  // the other hosts, so the device must be idle.
  bool is_abandoned();

  // The first half of a step: forward and backward over its batch. It does not wait for the device.
  void compute_gradients();
  // The second, which waits once all is queued. If any gradient is not finite, it leaves the weights and the
  // optimizer's state untouched. A step with no targets only moves on in the data. The result has no times or memory,
  // and there is none if the step was abandoned. It replaces the votes by their sums over the ranks.
  std::optional<io::StepMetrics> update(parallel::Votes& votes);
  // For a caller that neither votes nor abandons.
  io::StepMetrics update() {
    parallel::Votes none;
    return update(none).value();
  }

  // The mean loss over the held-out sequences, each counted once, and how many of their targets counted.
  double validate();
  int64_t validated_targets() const { return validated_targets_; }
  // Of the last validation. It leaves out a set whose targets are all masked.
  const io::NamedValues& set_losses() const { return set_losses_; }

  const io::RunPosition& position() const { return position_; }
  // The positions in the data of the next step's sequences.
  Range next_batch() const {
    return Range{0, run_.loop.ramp.sequences_after(position_.step)}.shifted(position_.sequences);
  }
  const parallel::Executor& executor() const { return executor_; }
  parallel::Executor& executor() { return executor_; }

 private:
  std::optional<device::Tensor> state_of(const parallel::Block& block, const std::string& state) const;
  bool takes_norms() const;
  // Reads the replica's part of a batch, by its positions in the data, unless `samples_` holds it already.
  void read_batch(Range sequences);
  // Of the batch that was read last, on the rank that reports its losses.
  int64_t own_targets() const;
  void read_ahead(parallel::Votes& votes);
  // Whether it was not abandoned.
  bool take_optimizer_step(parallel::Votes& votes, io::StepMetrics& result);
  // Adds to each part's summed loss and count of targets, on the rank that reports them.
  void score_round(Range round, int micro_batches, std::span<double> losses, std::span<double> targets);
  void upload();

  const RunSettings& run_;
  const parallel::Plan& plan_;
  const io::Dataset& data_;
  device::Stream& stream_;
  distributed::World& world_;
  parallel::Executor executor_;
  distributed::Heartbeat* heartbeat_ = nullptr;
  io::RunPosition position_;
  io::Samples samples_;
  std::optional<Range> batch_read_;  // The batch that they hold.
  int64_t step_targets_ = 0;
  std::optional<int64_t> next_targets_;  // Where all ranks are known to hold the next step's batch.
  int64_t validated_targets_ = 0;
  io::NamedValues set_losses_;
};

}  // namespace cinch::train
