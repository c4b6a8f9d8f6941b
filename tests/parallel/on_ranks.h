#pragma once

#include <functional>

#include "tests/support/runs.h"

// For tests that run under mpirun. Every rank trains the one-rank run too, and compares its own blocks with that.
// Checks must not return early, or the other ranks would be left waiting.
namespace cinch::test {

inline constexpr int kRanks = 8;

// Arguments of the form key=value reach the many-rank runs, which is how they run on a GPU.
Overrides& from_command_line();
// That device is slow, so it takes a sample of the longer lists.
inline bool is_emulated() { return !from_command_line().empty(); }

// Runs `test` on the first ranks, with unbuffered, blocking collectives unless `strict` is false.
void on_ranks(int ranks, const Overrides& overrides, const std::function<void(Rig&, const Scratch&)>& test,
              bool strict = true);

void expect_copies_identical(Rig& rig);
// Loss, norm, the routers' metrics and every gradient, to rounding.
void expect_same_step(Rig& rig, Rig& one);
// Initial weights bit for bit; then two steps, the update and the validation loss, to rounding.
void expect_matches_one_rank(int ranks, Overrides recipe, const Overrides& layout, bool strict = true);

}  // namespace cinch::test
