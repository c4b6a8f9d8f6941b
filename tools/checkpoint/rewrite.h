#pragma once

#include <cstdio>
#include <functional>
#include <memory>
#include <span>
#include <string>

#include "io/checkpoint/checkpoint.h"
#include "tools/checkpoint/new_run.h"
#include "train/setup/settings.h"

// Making a new run of a checkpoint, a block at a time.
namespace cinch::tools {

// As CheckpointReader::read.
using ReadBox =
    std::function<void(const std::string& state, const std::string& tensor, const Box& box, std::span<float> values)>;

// The newest checkpoint of a run, or one checkpoint. Refuses a `new_run` that lies among the checkpoints.
std::unique_ptr<io::CheckpointReader> open_to_rewrite(const io::fs::path& run, const io::fs::path& new_run);
// Its errors name the checkpoint before the damaged one.
ReadBox reader_of(io::CheckpointReader& checkpoint);

// A run that carries on from a checkpoint's position, with other settings. Without commit(), it leaves nothing.
class Rewrite {
 public:
  // Plans the layout, and locks the folder.
  Rewrite(const io::CheckpointReader& checkpoint, train::RunSettings run, const io::fs::path& new_run);

  const parallel::Plan& plan() const { return plan_; }
  int64_t bytes() const;

  // Returns the folder that holds the checkpoint until it is committed.
  io::fs::path write(const ReadBox& read, std::FILE* log);
  // Returns the checkpoint's own.
  io::fs::path commit(std::FILE* log);

 private:
  const io::CheckpointReader& checkpoint_;
  train::RunSettings run_;
  io::fs::path new_run_;
  parallel::Plan plan_;
  NewRun folder_;
  double seconds_ = 0;
};

}  // namespace cinch::tools
