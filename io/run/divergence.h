#pragma once

#include <optional>
#include <string>

#include "io/file/files.h"

// The record that a run's latest job ended because it diverged, which an exit status cannot tell from other failures.
namespace cinch::io {

inline constexpr const char* kDivergenceName = "diverged.json";

void record_divergence(const fs::path& run, const std::string& cause);
// The cause, if there is a record. Refuses one that is damaged, or from a newer cinch.
std::optional<std::string> read_divergence(const fs::path& run);

}  // namespace cinch::io
