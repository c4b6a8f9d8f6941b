#pragma once

#include <functional>
#include <string>
#include <vector>

#include "distributed/world.h"
#include "io/checkpoint/checkpoint.h"
#include "train/setup/settings.h"

namespace cinch::train {

// A checkpoint that cannot be loaded. If it is the run's own, the job tries the one before it.
class DamagedCheckpoint : public distributed::SharedError {
 public:
  using SharedError::SharedError;
};

// As `together`, for work whose InputErrors mean a DamagedCheckpoint.
void read_checkpoint(distributed::World& world, const std::function<void()>& work);

inline constexpr const char* kWayToANewRun =
    "To start a new run, choose another `output`, with train.resume_from to keep the weights";

// The settings for carrying on from a checkpoint. Refuses, with the differences, any change that would make it another
// run. Keeps the saved layout if the rank count and every `parallel` key that is given agree with it.
RunSettings resumed_settings(const SettingsNode& given, int ranks, const io::CheckpointReader& checkpoint);

SettingsNode settings_in(const io::CheckpointReader& checkpoint);
// Read by this release's code, so that a setting added since then has its default.
RunSettings saved_settings(const io::CheckpointReader& checkpoint);

// The `data` section of a stored model's settings.
io::DataSettings data_settings_in(const SettingsNode& tree, int64_t vocab);

// Whether `key` is the micro-batch or the router loss's balance, and its change leaves the result as it is.
bool is_free_balance(const std::string& key, const RunSettings& saved, const RunSettings& now);

struct Difference {
  std::string key;
  std::string text;  // Both values, for the user.
};
// The changes that would make it another run, and a list of them, indented, one to a line.
std::vector<Difference> differences(const RunSettings& saved, const RunSettings& now);
std::string as_lines(const std::vector<Difference>& changes);
// RoPE and the windows, which a branch may change, as for a longer context.
bool is_of_context(const std::string& key);

// Has `read` read the given settings so that `train.precision: auto` keeps the run's precision. A CPU carries on a
// GPU's bf16 run in fp32, from its master weights, and records `auto`, so that the run is bf16 again on its next GPU.
// `saved`, which was read from `saved_tree`, is made to compare with the result.
RunSettings in_saved_precision(const SettingsNode& given, const SettingsNode& saved_tree, RunSettings& saved,
                               const std::function<RunSettings(const SettingsNode&)>& read);

// A schedule that is laid out over train.steps moves with it, and a branch may have another. This gives the learning
// rates on both sides of the checkpoint, or nothing if the next step's is as it would have been.
std::string learning_rate_jump(const RunSettings& run, const io::CheckpointReader& checkpoint);

// The state that a job's first step starts from.
struct StartingPoint {
  bool is_branch = false;  // It is another run's checkpoint.
  io::RunPosition position;
  bool keeps_optimizer = true;
  std::vector<std::string> notes;  // For the log.
};

// The run's own checkpoint. Refuses a train.resume_from that names another of them.
StartingPoint resume_from(const RunSettings& run, const io::CheckpointReader& checkpoint);
// Refuses another model.
StartingPoint branch_from(const RunSettings& run, const io::CheckpointReader& checkpoint);
// Once the run's length is settled: refuses a run that has become shorter, and a branch with no step to take.
void check_length(const RunSettings& run, const StartingPoint& start, const io::CheckpointReader& checkpoint);

}  // namespace cinch::train
