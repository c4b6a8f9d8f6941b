#pragma once

#include <cstdint>
#include <span>
#include <vector>

namespace cinch::parallel {

// Cuts a row of `costs` into one non-empty run per stage, and returns where each run but the first begins.
// A stage's load is its cost over its degree. The heaviest load is the least possible; among the cuts that achieve it,
// these spread the rest most evenly.
std::vector<int> balanced_cuts(std::span<const int64_t> costs, std::span<const int64_t> degrees);

}  // namespace cinch::parallel
