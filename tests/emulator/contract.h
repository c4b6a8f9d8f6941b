#pragma once

#include <fmt/core.h>

#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <map>
#include <memory>
#include <utility>

// The emulator stands in for CUDA's libraries and runs the back end's own code on the CPU. It serves one host thread.
namespace cinch::emulator {

// Aborts instead of returning a status, which the code under test could swallow.
template <typename... Args>
[[noreturn, gnu::cold]] void violation(fmt::format_string<Args...> format, Args&&... args) {
  std::fprintf(stderr, "emulated device: %s\n", fmt::format(format, std::forward<Args>(args)...).c_str());
  std::abort();
}

template <typename... Args>
void require(bool holds, fmt::format_string<Args...> format, Args&&... args) {
  if (!holds) violation(format, std::forward<Args>(args)...);
}

// Read at every use, so that a test can change it.
inline int64_t setting(const char* variable, int64_t fallback) {
  const char* text = std::getenv(variable);
  if (text == nullptr) return fallback;
  char* end = nullptr;
  const int64_t value = std::strtoll(text, &end, 10);
  require(end != text && *end == '\0', "{} must be an integer", variable);
  return value;
}

inline int emulated_sm() { return setting("CINCH_EMULATED_SM", 90); }

inline bool aligned(const void* address, uint64_t bytes) { return reinterpret_cast<uintptr_t>(address) % bytes == 0; }

// The live objects behind one of the libraries' opaque pointer types. Queued work may share one past its destruction.
template <typename Handle, typename Object>
class Handles {
 public:
  explicit Handles(const char* name) : name_(name) {}

  Handle add(Object object = {}) {
    auto owner = std::make_shared<Object>(std::move(object));
    const auto handle = reinterpret_cast<Handle>(owner.get());
    live_.emplace(handle, std::move(owner));
    return handle;
  }

  const std::shared_ptr<Object>& at(Handle handle) const {
    const auto found = live_.find(handle);
    require(found != live_.end(), "use of a null or destroyed {}", name_);
    return found->second;
  }

  void remove(Handle handle) { require(live_.erase(handle) == 1, "destruction of a null or destroyed {}", name_); }

  const auto& live() const { return live_; }

 private:
  const char* name_;
  std::map<Handle, std::shared_ptr<Object>> live_;
};

}  // namespace cinch::emulator
