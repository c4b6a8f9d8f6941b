#pragma once

#include <stdexcept>
#include <string>

// Apart from error.h, because nvcc cannot compile every version of fmt.
namespace cinch {

// Checks a contract between parts of cinch, in every build. No input should be able to break one.
inline void ensure(bool holds, const char* contract) {
  if (!holds) throw std::logic_error(std::string("internal error: ") + contract);
}

}  // namespace cinch
