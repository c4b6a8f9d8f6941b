#pragma once

#include "device/matmul.h"

// Our own matmul, for AMD processors with AVX2 but no AVX-512. There oneDNN loses a third of its speed on rows whose
// length is a power of two, and some 5% on the others.
namespace cinch::device::cpu {

// Whether this processor is one of those, and the op one that panel_matmul() takes and is the faster for.
bool panel_matmul_pays(const Matmul& op);
void panel_matmul(const Matmul& op);

}  // namespace cinch::device::cpu
