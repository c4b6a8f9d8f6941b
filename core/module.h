#pragma once

#include <string>

// Parts of cinch that need a large or optional library are modules, which are loaded on first use and never unloaded.
namespace cinch {

// The address of `symbol` in libcinch_NAME.so. If there is no such module, the InputError says to build again with
// `needs`.
void* find_in_module(const std::string& name, const char* symbol, const char* needs);

}  // namespace cinch
