#pragma once

#include "parallel/plan/program.h"

namespace cinch::parallel {

// Gives every buffer of every micro-batch a place in the arena, from the first action that names it to the last.
// Fills `buffer_offsets` and `arena_size`.
void map_memory(Program& program);

}  // namespace cinch::parallel
