// A CUDA driver with no GPU that pretends to load kernels, which is all that cuDNN needs to finish a plan.
// fake_driver.cmake gives these functions the driver's names. Arguments that they do not declare are ignored.
#include <string>

namespace {

constexpr int kSuccess = 0;
constexpr int kStubLibrary = 34;

}  // namespace

extern "C" {

// A test clears this to plant a fault.
bool fake_loads_kernels = true;
// Of all that have been looked up, a line each.
std::string fake_kernel_names;

int fake_failure() { return kStubLibrary; }

int fake_success() { return kSuccess; }

int fake_handle(void** handle) {
  if (!fake_loads_kernels) return kStubLibrary;
  static int object = 0;
  *handle = &object;
  return kSuccess;
}

int fake_kernel(void** handle, void* /*library*/, const char* name) {
  fake_kernel_names.append(name).push_back('\n');
  return fake_handle(handle);
}

int fake_attribute(int* value) {
  *value = 0;
  return kSuccess;
}
}
