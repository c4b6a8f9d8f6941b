#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "train/self_test/miniature.h"
#include "train/setup/device.h"

namespace cinch::train {

// The same on all ranks.
struct SelfTestResult {
  std::optional<std::string> failure;  // It names the op and the GPU.
  std::optional<std::string> warning;  // Why the ranks' back ends have given up their grouped kernel.
  std::string summary;                 // Without a failure.
};

// Collective, for ranks on GPUs. Each runs a miniature of the model on its GPU and on the CPU, and its experts by both
// of the GPU's paths. It uses a back end of its own, so the job's keeps no trace of it.
SelfTestResult self_test(const RunSettings& run, const Device& device, distributed::World& world,
                         std::optional<MiniatureSize> size = {});

// Collective. That, unless the job is on CPUs or CINCH_SELF_TEST is 0. A failure is a SharedError. Returns lines for
// the log.
std::vector<std::string> require_sound_gpus(const RunSettings& run, const parallel::Layout& layout,
                                            const Device& device, distributed::World& world);

}  // namespace cinch::train
