// The runtime's copies and fills. They touch memory, the host's too, only when their stream gets to them.
#include <cuda_runtime_api.h>

#include <cstring>
#include <limits>

#include "tests/emulator/contract.h"
#include "tests/emulator/memory.h"
#include "tests/emulator/streams.h"

using namespace cinch::emulator;

namespace {

void check_rows(const void* start, size_t pitch, size_t width, size_t height, bool on_host, const char* what) {
  require(width <= pitch, "{} has a pitch of {} bytes for rows of {}", what, pitch, width);
  require(height <= 1 || pitch <= std::numeric_limits<int>::max(), "{} has too large a pitch", what);
  if (width == 0 || height == 0) return;
  const size_t bytes = (height - 1) * pitch + width;
  if (on_host) {
    require(lies_in(Space::kPinned, start, bytes), "{} ({} bytes) is not within one pinned allocation", what, bytes);
  } else {
    require_device(start, bytes, what);
  }
}

}  // namespace

cudaError_t cudaMemcpy2DAsync(void* dst, size_t dpitch, const void* src, size_t spitch, size_t width, size_t height,
                              cudaMemcpyKind kind, cudaStream_t stream) {
  const auto on_host = [&](const void* start, cudaMemcpyKind host_kind) {
    return kind == cudaMemcpyDefault ? !lies_in(Space::kDevice, start, 0) : kind == host_kind;
  };
  check_rows(dst, dpitch, width, height, on_host(dst, cudaMemcpyDeviceToHost), "a copy's destination");
  check_rows(src, spitch, width, height, on_host(src, cudaMemcpyHostToDevice), "a copy's source");
  enqueue(stream, [=] {
    for (size_t row = 0; row < height && width > 0; ++row) {
      char* to = static_cast<char*>(dst) + row * dpitch;
      const char* from = static_cast<const char*>(src) + row * spitch;
      require(to + width <= from || from + width <= to, "a copy's source and destination overlap");
      std::memcpy(to, from, width);
    }
  });
  return cudaSuccess;
}

cudaError_t cudaMemcpyAsync(void* dst, const void* src, size_t count, cudaMemcpyKind kind, cudaStream_t stream) {
  return cudaMemcpy2DAsync(dst, count, src, count, count, 1, kind, stream);
}

cudaError_t cudaMemset2DAsync(void* devPtr, size_t pitch, int value, size_t width, size_t height, cudaStream_t stream) {
  check_rows(devPtr, pitch, width, height, false, "a memset's destination");
  enqueue(stream, [=] {
    for (size_t row = 0; row < height && width > 0; ++row) {
      std::memset(static_cast<char*>(devPtr) + row * pitch, value, width);
    }
  });
  return cudaSuccess;
}

cudaError_t cudaMemsetAsync(void* devPtr, int value, size_t count, cudaStream_t stream) {
  return cudaMemset2DAsync(devPtr, count, value, count, 1, stream);
}
