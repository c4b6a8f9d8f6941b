#pragma once

#include <string>
#include <thread>

#include "io/file/files.h"

namespace cinch::io {

// The right to write to a folder. On one machine that is a lock, which dies with its process. Many shared file systems
// keep such locks local or have none, so the holder also keeps rewriting a file there: while that changes, the folder
// is taken, and when it has stood still for its lease, it is free. No two clocks are compared.
class FolderLock {
 public:
  // Changes nothing. Refuses a folder in use, which may take a lease to find out.
  explicit FolderLock(fs::path folder);
  FolderLock(const FolderLock&) = delete;
  FolderLock& operator=(const FolderLock&) = delete;
  ~FolderLock();

  // Once the folder exists. Refuses if another job came since.
  void take();
  // Throws if another job has taken over, as it may while this one is suspended.
  void check() const;

 private:
  void lock();
  [[noreturn]] void refuse(const std::string& claim) const;
  bool is_held() const;

  fs::path folder_;
  fs::path file_;
  int lock_ = -1;
  bool is_locked_ = false;
  std::string found_;  // The dead claim that was there.
  std::string own_;    // All but the count of renewals.
  std::jthread renewal_;
};

}  // namespace cinch::io
