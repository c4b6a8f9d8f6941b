#include "device/cuda/grouped.h"

#include <algorithm>
#include <span>

namespace cinch::device::cuda {
namespace {

// With the compute stream and NCCL's three, they stay within the eight queues that a GPU has by default.
constexpr size_t kLanes = 3;

void follow(cudaStream_t later, cudaStream_t earlier, const Event& event) {
  check(cudaEventRecord(event.get(), earlier), "ordering the experts' matmuls");
  check(cudaStreamWaitEvent(later, event.get(), 0), "ordering the experts' matmuls");
}

}  // namespace

void GroupedMatmuls::multiply(const GroupedMatmul& op) {
  lanes_.resize(kLanes);
  const size_t groups = std::ranges::count_if(op.rows, [](int64_t rows) { return rows > 0; });
  if (groups == 0) return;
  const std::span<Lane> lanes = std::span(lanes_).first(std::min(kLanes, groups - 1));
  for (const Lane& lane : lanes) follow(lane.stream.get(), stream_, lane.event);
  size_t next_lane = 0;
  for (int64_t index = 0, first = 0; index < std::ssize(op.rows); first += op.rows[index++]) {
    if (op.rows[index] == 0) continue;
    (next_lane == 0 ? blas_ : lanes[next_lane - 1].blas).multiply_group(op.group(index, first));
    next_lane = (next_lane + 1) % (lanes.size() + 1);
  }
  for (const Lane& lane : lanes) follow(stream_, lane.stream.get(), lane.event);
}

}  // namespace cinch::device::cuda
