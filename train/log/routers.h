#pragma once

#include <span>

#include "io/run/metrics.h"

namespace cinch::train {

// From the routers' sums over a step of `micro_batches` on all replicas: a row of device::kRouterSums + E per layer.
io::ExpertMetrics summarize_routers(std::span<const float> sums, int64_t experts, int64_t micro_batches);

}  // namespace cinch::train
