#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>

#include "device/stream.h"

namespace cinch::device {

// Device memory, released when dropped. It must not outlive its back end.
using Memory = std::unique_ptr<std::byte, std::function<void(std::byte*)>>;

class Backend {
 public:
  virtual ~Backend() = default;

  // Zeroed memory on a kAlignment boundary. Called a few times before step 1; `purpose` names it in an error.
  virtual Memory allocate(int64_t bytes, const char* purpose) = 0;
  virtual Stream& stream() = 0;
  // The most memory that this rank has held on the device.
  virtual int64_t peak_bytes() const = 0;
};

}  // namespace cinch::device
