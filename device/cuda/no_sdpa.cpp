#include "device/cuda/sdpa.h"

namespace cinch::device::cuda {

std::unique_ptr<SdpaLibrary> open_sdpa(cudaStream_t /*stream*/) { return nullptr; }

}  // namespace cinch::device::cuda
