#pragma once

#include <filesystem>

#include "core/error.h"

namespace cinch::io {

// A failure of the machine, of a network file system or of access. It says nothing about the file's content, and
// another job may succeed.
class TransientIoError : public Error {
 public:
  // `cause` is an errno, here and below. A job script restarts after any but a lack of permission.
  TransientIoError(int cause, const std::string& message);
};

bool is_transient(int cause);

// Throws "cannot ACTION PATH: cause": a TransientIoError, or else an InputError.
[[noreturn]] void fail_to_read(const char* action, const std::filesystem::path& path, int cause);

}  // namespace cinch::io
