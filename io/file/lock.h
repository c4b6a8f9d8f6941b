#pragma once

#include <string>
#include <thread>

#include "io/file/files.h"

namespace cinch::io {

// Sixteen hexadecimal digits that no other process has.
std::string random_token();

// The right to write to a folder. On one machine that is a flock, which dies with its process. Many shared file systems
// keep those local or have none, so it is also a lease: the holder rewrites a lock file every second, and the folder is
// free once that has stood still for the lease's length. No two clocks are compared.
class FolderLock {
 public:
  // Changes nothing. Refuses a folder in use, which may take a lease to find out.
  explicit FolderLock(fs::path folder);
  FolderLock(FolderLock&&) = delete;
  ~FolderLock();

  // Once the folder exists. Refuses if another job came since.
  void take();
  // Throws if another job has taken over, as it may while this one is suspended.
  void check() const;

 private:
  void lock();
  [[noreturn]] void refuse(const std::string& lease) const;
  bool is_held() const;

  fs::path folder_;
  fs::path file_;
  Descriptor lock_;
  bool is_locked_ = false;
  std::string found_;  // The expired lease that was there.
  std::string own_;    // All but the count of renewals.
  std::jthread renewal_;
};

}  // namespace cinch::io
