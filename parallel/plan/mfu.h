#pragma once

#include <optional>
#include <span>
#include <string>

namespace cinch::parallel {

// Model FLOPs utilization: a job's tokens per second times Plan::flops_per_token, over the sum of its GPUs' dense bf16
// peaks, in any precision. `gpus` has a name for each rank, a driver's or a built-in machine's. There is no MFU if any
// peak is unknown, as a CPU's is.
std::optional<double> mfu(double flops_per_second, std::span<const std::string> gpus);

}  // namespace cinch::parallel
