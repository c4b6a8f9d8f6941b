// As much of libcuda.so.1 as the search for a GPU uses. FAKE_CUDA_STATUS is what starting it returns.
#include <cstdlib>

extern "C" int cuInit(unsigned /*flags*/) {
  const char* status = std::getenv("FAKE_CUDA_STATUS");
  return status == nullptr ? 0 : static_cast<int>(std::strtol(status, nullptr, 10));
}

extern "C" int cuGetErrorString(int /*status*/, const char** text) {
  *text = "a fault of the fake driver";
  return 0;
}
