#pragma once

#include <fmt/core.h>

#include <stdexcept>
#include <string>
#include <utility>

#include "core/ensure.h"

// Every folder speaks the vocabulary of `core`, so it lives in the outer namespace.
namespace cinch {

inline constexpr int kExitFailure = 1;
inline constexpr int kExitBadInput = 2;
inline constexpr int kExitUnfinished = 75;  // Saved and stopped, on a signal or for its budget of time.

// An error whose message is written for the user, with the exit status that it calls for.
class Error : public std::runtime_error {
 public:
  Error(int exit_status, const std::string& message) : std::runtime_error(message), exit_status_(exit_status) {}
  int exit_status() const { return exit_status_; }

 private:
  int exit_status_;
};

// A mistake in settings, files or layout. The message names the culprit and the way out.
class InputError : public Error {
 public:
  template <typename... Args>
  explicit InputError(fmt::format_string<Args...> format, Args&&... args)
      : Error(kExitBadInput, fmt::format(format, std::forward<Args>(args)...)) {}
};

// A failure that correct input can meet: a full disk, a diverged run.
class RunError : public Error {
 public:
  template <typename... Args>
  explicit RunError(fmt::format_string<Args...> format, Args&&... args)
      : Error(kExitFailure, fmt::format(format, std::forward<Args>(args)...)) {}
};

}  // namespace cinch
