#pragma once

#include <functional>

#include "io/file/files.h"

namespace cinch::io {

// Keeps a checkpoint from being pruned while it is read. It is a shared flock on the manifest, which needs no right to
// write, dies with its process, and reaches other machines on NFS.
class Pin {
 public:
  // Never fails: reading the checkpoint will say what is wrong with it.
  explicit Pin(fs::path checkpoint);

  const fs::path& folder() const { return folder_; }

 private:
  fs::path folder_;
  Descriptor lock_;
};

// As find_checkpoint, also of a run that is saving and pruning meanwhile.
Pin pin_checkpoint(const fs::path& run_or_checkpoint);

// Runs `action` while no reader can pin the checkpoint. Returns false instead if one has.
bool unless_pinned(const fs::path& checkpoint, const std::function<void()>& action);

}  // namespace cinch::io
