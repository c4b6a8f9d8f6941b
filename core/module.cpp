#include "core/module.h"

#include <dlfcn.h>

#include <filesystem>

#include "core/error.h"

namespace cinch {

void* find_in_module(const std::string& name, const char* symbol, const char* needs) {
  namespace fs = std::filesystem;
  std::error_code unreadable;
  const fs::path folder = fs::read_symlink("/proc/self/exe", unreadable).parent_path();
  const std::string file = "libcinch_" + name + ".so";
  const fs::path path = fs::exists(folder / file, unreadable) ? folder / file : folder.parent_path() / file;
  // A program that links the library has the module on its search path instead.
  const bool is_beside = fs::exists(path, unreadable);
  void* module = dlopen(is_beside ? path.c_str() : file.c_str(), RTLD_NOW | RTLD_LOCAL);
  if (module == nullptr) {
    const std::string cause = dlerror();
    if (!is_beside && cause.starts_with(file)) {
      throw InputError("this build has no {}; build it again with {}", file, needs);
    }
    throw InputError("cannot load {}: {}; add that library's folder to LD_LIBRARY_PATH", file, cause);
  }
  void* address = dlsym(module, symbol);
  if (address == nullptr) throw InputError("{}", dlerror());
  return address;
}

}  // namespace cinch
