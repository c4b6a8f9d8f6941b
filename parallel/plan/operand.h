#pragma once

#include <cstdint>

#include "device/tensor.h"

namespace cinch::parallel {

// The blocks of device memory that a rank allocates. Those from kTokens on hold all micro-batches of a step.
enum Region {
  kArena,
  kWeights,
  kGradients,
  kStates,
  kTables,
  kSums,  // Over all ranks, once a step: the Agreement, the routers' sums and the layers' norms.
  kTokens,
  kTargets,
  kPositions,
  kCacheRows,
  kLosses,
  kRegions
};
inline constexpr int64_t kBytesPerToken = 4;  // In each of those.
inline constexpr int64_t kRouterSumsOffset = device::kAlignment;

// A tensor as a place in a region. Offsets and sizes of memory are in bytes.
struct Operand {
  Region region = kArena;
  int buffer = -1;  // In the arena: `offset` counts from this buffer, which moves from micro-batch to micro-batch.
  int64_t offset = 0;
  int64_t rows = 0;
  int64_t cols = 0;
  int64_t stride = 0;
  device::DType dtype = device::DType::F32;

  // With no data, to count work.
  device::Tensor shape() const { return {nullptr, rows, cols, stride, dtype}; }

  Operand view(const Box& box) const {
    return {region,
            buffer,
            offset + (box.rows.begin * stride + box.cols.begin) * size_of(dtype),
            box.rows.size(),
            box.cols.size(),
            stride,
            dtype};
  }

  // A packed one as rows of another length.
  Operand reshaped(int64_t new_cols) const {
    return {region, buffer, offset, rows * cols / new_cols, new_cols, new_cols, dtype};
  }
};

}  // namespace cinch::parallel
