#pragma once

#include <optional>
#include <string>
#include <vector>

#include "io/data/dataset.h"
#include "io/run/run_directory.h"
#include "train/setup/memory.h"
#include "train/setup/resume.h"
#include "train/setup/run_tasks.h"
#include "train/setup/run_tokenizer.h"

// All that a job knows before it allocates or writes anything. The constructors are collective: bad input is a
// SharedError, and leaves every file as it was.
namespace cinch::train {

// The run's folder, which the job has locked, and the checkpoints that it found there.
class RunFolder {
 public:
  RunFolder(const io::fs::path& path, distributed::World& world);

  // Null but on rank 0.
  io::RunDirectory* directory() { return directory_ ? &*directory_ : nullptr; }
  // The newest that has not been passed over, or an empty path.
  io::fs::path checkpoint() const { return checkpoints_.empty() ? "" : checkpoints_[damage_.size()]; }
  // Moves on to the one before it. Refuses to, if there is none.
  void pass_over(const DamagedCheckpoint& error);
  // Why each was passed over, the newest first.
  const std::vector<std::string>& damage() const { return damage_; }
  // On rank 0: renames those. Returns lines for the log.
  std::vector<std::string> set_aside_damaged();

 private:
  std::optional<io::RunDirectory> directory_;
  std::vector<std::string> checkpoints_;  // The newest first.
  std::vector<std::string> damage_;
};

// The tokens of a job, the same on all ranks and in the order of its run, and what a checkpoint says of them. Only
// rank 0 lists and scans the files, so the job's calls to the file system do not grow with ranks times files.
class JobData {
 public:
  // `resumed` is the run's own checkpoint, or null. It settles data.eos.
  JobData(RunSettings& run, const parallel::Machine& machine, const io::CheckpointReader* resumed,
          distributed::World& world);
  // Collective. Carries on from what another run has read, and tells `start` of data that is new.
  void branch(const RunSettings& run, const io::CheckpointReader& parent, StartingPoint& start,
              distributed::World& world);
  // Collective, and after any branch(). Gives the other ranks a dataset() to read sequences from.
  void share(const RunSettings& run, distributed::World& world);

  const io::Dataset& dataset() const { return *dataset_; }
  // The rest is for rank 0.
  const RunTokenizer& tokenizer() const { return tokenizer_; }
  const std::string& checksum() const { return checksum_; }
  // The step that the run branched from, or zero.
  int64_t first_step() const { return record_.first_step; }
  io::DataRecord record_at(const io::RunPosition& position) const;

 private:
  RunTokenizer tokenizer_;
  std::optional<io::Dataset> dataset_;
  std::string checksum_;
  io::DataRecord record_;  // Without its streams, which the dataset keeps.
};

class Job {
 public:
  // The folder and the world must outlive it.
  Job(const SettingsNode& given, RunFolder& folder, distributed::World& world);

  const RunSettings& run() const { return run_; }
  const Device& device() const { return device_; }
  const JobData& data() const { return *data_; }
  const RunTasks& tasks() const { return *tasks_; }
  const StartingPoint& start() const { return start_; }
  const parallel::Plan& plan() const { return fitted_.plan; }
  const std::vector<int64_t>& rank_bytes() const { return fitted_.rank_bytes; }
  // Once, for the trainer.
  std::unique_ptr<distributed::Communicator> take_communicator() { return std::move(fitted_.communicator); }
  RunFolder& folder() const { return folder_; }
  // That which it resumes or branches from. Null if there is none, and once it is closed.
  io::CheckpointReader* checkpoint() { return checkpoint_ ? &*checkpoint_ : nullptr; }
  void close_checkpoint() { checkpoint_.reset(); }

  // The next two are for rank 0. This is the first write to the run's folder, and returns lines for the log.
  std::vector<std::string> start_folder();
  // Of a checkpoint, without its stored boxes.
  io::Manifest manifest_at(const io::RunPosition& position) const;

 private:
  void open_own_checkpoint(const io::fs::path& path);
  void share_checkpoint(distributed::World& world);
  void open_branch(distributed::World& world);

  io::FileProgress progress_;
  RunFolder& folder_;
  Device device_;
  RunSettings run_;
  std::optional<io::CheckpointReader> checkpoint_;
  std::optional<JobData> data_;
  std::optional<RunTasks> tasks_;
  StartingPoint start_;
  FittedPlan fitted_;
  std::string plan_json_;  // On rank 0, as is the next.
  io::HfFiles hf_files_;
};

}  // namespace cinch::train
