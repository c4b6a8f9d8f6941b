#pragma once

#include <filesystem>
#include <string>

namespace cinch::train {

// Writes the weights of a run's newest checkpoint, or of one checkpoint, whole and in f32, in bounded memory.
// Returns a line that says what it wrote.
std::string export_weights(const std::filesystem::path& run, const std::filesystem::path& file);

}  // namespace cinch::train
