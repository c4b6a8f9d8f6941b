#pragma once

#include "parallel/plan/choice.h"

// What the search ranks layouts by.
namespace cinch::parallel {

// Ranks any layout that does not fit behind all that do.
inline constexpr double kOverflow = 1e30;
inline constexpr double kSlowest = 1e18;  // Of those that do.

// Lower is better. It ranks all that fit ahead of the rest, and of two that are about as fast, the simpler.
double score(const Candidate& candidate);

double log_of(double value);
// Of a layout that fits.
double log_score(const Layout& layout, double seconds);
bool is_overflow(double logarithm);

}  // namespace cinch::parallel
