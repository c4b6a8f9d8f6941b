#pragma once

#include <memory>

#include "distributed/world.h"

namespace cinch::distributed::mpi {

// Initialises MPI, and finalises it when dropped, unless the program has initialised it already.
std::unique_ptr<World> start_world();

// The first line of its own description. It needs no world.
std::string library();

// For tests, while the world above lives: its first `size` ranks as a world of their own, or null on the other ranks.
// A strict world finishes each collective, unbuffered, before it returns from posting it.
std::unique_ptr<World> first_ranks(int size, bool strict);

}  // namespace cinch::distributed::mpi
