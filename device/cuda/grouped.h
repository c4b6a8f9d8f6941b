#pragma once

#include <vector>

#include "device/cuda/blas.h"

namespace cinch::device::cuda {

// The experts' matmuls. One of them rarely fills a GPU, so they take turns on `stream` and on a few more. Those
// start after the ops before, and the ops after wait for them. Each has its own workspace, so the bits still repeat.
class GroupedMatmuls {
 public:
  GroupedMatmuls(cudaStream_t stream, Blas& blas) : stream_(stream), blas_(blas) {}

  // The first call allocates.
  void multiply(const GroupedMatmul& op);

 private:
  struct Lane {
    OwnedStream stream = make_stream(false);
    Event event = make_event();
    Blas blas{stream.get()};
  };

  cudaStream_t stream_;
  Blas& blas_;
  std::vector<Lane> lanes_;
};

}  // namespace cinch::device::cuda
