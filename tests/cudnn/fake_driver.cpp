// A CUDA driver with no GPU that pretends to load kernels, which is all that cuDNN needs to finish a plan.
// fake_driver.cmake gives these functions the driver's names. Arguments that they do not declare are ignored.
namespace {

constexpr int kSuccess = 0;
constexpr int kStubLibrary = 34;

}  // namespace

extern "C" {

// A test clears this to plant a fault.
bool fake_loads_kernels = true;

int fake_failure() { return kStubLibrary; }

int fake_success() { return kSuccess; }

int fake_handle(void** handle) {
  if (!fake_loads_kernels) return kStubLibrary;
  static int object = 0;
  *handle = &object;
  return kSuccess;
}

int fake_attribute(int* value) {
  *value = 0;
  return kSuccess;
}
}
