#pragma once

#include <cstdlib>
#include <string>

namespace cinch::test {

inline std::string gpu_device() {
  const char* name = std::getenv("CINCH_TEST_DEVICE");
  return name == nullptr ? "emulated" : name;
}

}  // namespace cinch::test
