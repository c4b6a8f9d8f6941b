#pragma once

#include <cstddef>
#include <cstdint>

#include "distributed/communicator.h"

namespace cinch::distributed {

// A GPU has a stream for each lane, on which collectives run one after another. Across the lanes, each starts only
// once the one that was posted before it has started.
enum Lane : uint8_t { kSendLane, kReceiveLane, kBackgroundLane, kForegroundLane };
inline constexpr size_t kLanes = 4;

// A receive waits on the GPU beside the matmuls, with a multiprocessor for each channel. NCCL takes half of these for
// up to 64 MiB within a node, and two between nodes.
inline constexpr int kTransferChannels = 8;

inline Lane lane_of(const Collective& collective) {
  if (collective.kind == Collective::Kind::Send) return kSendLane;
  if (collective.kind == Collective::Kind::Receive) return kReceiveLane;
  return collective.in_background ? kBackgroundLane : kForegroundLane;
}

}  // namespace cinch::distributed
