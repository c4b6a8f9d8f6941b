#pragma once

#include <memory>

#include "device/backend.h"

namespace cinch::device::cpu {

// Ops run at once, on `threads` OpenMP threads. The count applies to all OpenMP work of the calling thread.
std::unique_ptr<Backend> make_backend(int threads);

}  // namespace cinch::device::cpu
