#pragma once

#include <cuda_runtime_api.h>

#include <memory>

#include "device/backend.h"

namespace cinch::device::cuda {

// A back end with what a communicator needs of it.
class CudaBackend : public Backend {
 public:
  virtual cudaStream_t compute_stream() const = 0;
};

// The GPUs that this process sees. A driver that cannot serve this build is an InputError.
int count_devices();

// Makes GPU `index` the process's own. One that cinch cannot use is an InputError.
std::unique_ptr<CudaBackend> open_backend(int index, bool deterministic);

}  // namespace cinch::device::cuda
