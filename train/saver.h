#pragma once

#include <functional>
#include <future>
#include <optional>
#include <string>
#include <vector>

#include "io/checkpoint/retention.h"
#include "train/log/training_log.h"
#include "train/setup/job.h"
#include "train/stop.h"
#include "train/trainer.h"

namespace cinch::train {

// Its message is the cause.
class Divergence : public distributed::SharedError {
 public:
  using SharedError::SharedError;
};

// Writes a job's checkpoints. Each rank writes its shard, and once all are on the disk rank 0 commits them. Both may
// run on another thread, while the ranks agree between steps on how far they are. All methods but the accessors and
// prepare() are collective, and after an error no save is under way.
class Saver {
 public:
  // Call it before the trainer has touched its memory. All arguments must outlive it.
  Saver(const Job& job, const Trainer& trainer, distributed::Monitor& monitor, TrainingLog& log,
        const StopRule& stop_rule, std::function<void()> sync_metrics);

  // Whether a copy of the state fits beside it. If not, every save blocks and streams.
  bool can_save_async() const { return can_save_async_; }
  // The newest whole checkpoint.
  int64_t saved_step() const { return saved_step_; }
  // Whether this rank's part of a save is still running, so that poll() would be in vain.
  bool is_busy() const;
  // For a save in a hurry.
  double likely_seconds() const { return likely_write_seconds_ + likely_commit_seconds_; }

  // Readies the memory for save_async(), on another thread: fresh pages take many times as long as the copy.
  void prepare();
  // Returns once the state is copied.
  void save_async();
  // Returns once the present step is saved, if it was not yet.
  void save_now();
  // Takes a save that is under way as far as it can go without waiting, or to its end.
  void poll() { advance(false); }
  void finish() { advance(true); }

 private:
  void begin(bool is_async);
  void advance(bool waits);
  std::vector<io::StoredBox> write_shard(bool from_copy);
  std::string commit(const std::vector<std::string>& shards);

  const Job& job_;
  const Trainer& trainer_;
  distributed::Heartbeat& heartbeat_;
  distributed::World& world_;
  TrainingLog& log_;
  const StopRule& stop_rule_;
  std::function<void()> sync_metrics_;
  std::optional<io::Retention> retention_;  // On rank 0.
  std::vector<Trainer::State> states_;
  int64_t values_ = 0;
  bool can_save_async_ = false;
  int64_t saved_step_ = 0;
  double likely_write_seconds_ = 0;
  double likely_commit_seconds_ = 0;

  io::RunPosition position_;  // Of the save under way.
  io::fs::path draft_;
  double stall_ = 0;
  double write_seconds_ = 0;
  double commit_seconds_ = 0;
  std::vector<float> copy_;
  // These come last, since their threads use the rest. Of the last two, the one that a save has reached is valid.
  std::future<void> preparing_;
  std::future<std::vector<io::StoredBox>> writing_;
  std::future<std::string> committing_;
};

}  // namespace cinch::train
