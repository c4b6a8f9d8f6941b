#pragma once

#include <memory>

#include "device/backend.h"

namespace cinch::device::cpu {

// Ops run at once, on OpenMP's threads.
std::unique_ptr<Backend> make_backend();

// For all OpenMP work that the calling thread starts.
void use_threads(int threads);

}  // namespace cinch::device::cpu
