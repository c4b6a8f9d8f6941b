#pragma once

#include <memory>
#include <string_view>

#include "device/cuda/sdpa.h"

namespace cinch::device::cuda {

// For tests: plans for a GPU that is only described, by its architecture (90 for sm90) and its device properties in
// cuDNN's JSON. There is no cuDNN handle, so the plans cannot launch. It needs cuDNN 9.8.
std::unique_ptr<SdpaLibrary> open_sdpa_for_description(int architecture, std::string_view properties);

}  // namespace cinch::device::cuda
