#include "train/log/routers.h"

#include <algorithm>
#include <numeric>

#include "device/experts.h"

namespace cinch::train {

io::ExpertMetrics summarize_routers(std::span<const float> sums, int64_t experts, int64_t micro_batches) {
  const int64_t cols = device::kRouterSums + experts;
  const int64_t layers = std::ssize(sums) / cols;
  io::ExpertMetrics metrics;
  for (int64_t layer = 0; layer < layers; ++layer) {
    const std::span<const float> row = sums.subspan(layer * cols, cols);
    const std::vector<int64_t>& load = metrics.load.emplace_back(row.begin() + device::kRouterSums, row.end());
    const double mean = std::accumulate(load.begin(), load.end(), 0.0) / static_cast<double>(experts);
    metrics.aux_loss += row[0] / static_cast<double>(micro_batches);
    metrics.router_entropy += row[1] / static_cast<double>(micro_batches * layers);
    metrics.imbalance =
        std::max(metrics.imbalance, static_cast<double>(*std::max_element(load.begin(), load.end())) / mean);
    metrics.unused += std::count(load.begin(), load.end(), 0);
  }
  return metrics;
}

}  // namespace cinch::train
