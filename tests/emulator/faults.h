#pragma once

#include <cstdlib>
#include <string_view>

#include "tests/emulator/contract.h"

// Faults that break no contract, and only give wrong numbers. CINCH_EMULATED_FAULT plants one:
//   kernel     a launch loses its first block: every one, or the one that CINCH_EMULATED_FAULTY_LAUNCH counts to
//   cublaslt   the last value of each result has the wrong sign
//   cudnn      backward makes the scores' gradients a tenth too large
//   cutlass    the second expert gets no weight gradient
// It is on every GPU, or on the one that CINCH_EMULATED_FAULTY_GPU names.
namespace cinch::emulator {

inline int chosen_gpu = 0;

inline bool has_fault(std::string_view name) {
  const char* planted = std::getenv("CINCH_EMULATED_FAULT");
  return planted != nullptr && planted == name && setting("CINCH_EMULATED_FAULTY_GPU", chosen_gpu) == chosen_gpu;
}

}  // namespace cinch::emulator
