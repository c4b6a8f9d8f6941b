#pragma once

#include <cstdint>
#include <vector>

#include "model/unit.h"

namespace cinch::parallel {

struct SliceRange {
  int slice = 0;
  Range cols;

  bool operator==(const SliceRange&) const = default;
};

// All that one stage hands to a later one for a micro-batch. Its gradient returns the same way.
struct Route {
  // What arrives replaces what was there, except for a term of a sum, and the gradient of a read-only send.
  enum class Kind { Move, Term, ReadOnly };

  Kind kind = Kind::Move;
  int from = 0;
  int to = 0;
  bool statistics = false;  // It holds the softmax's, rather than activations.
  bool split = false;       // It holds ranges of one split slice.
  std::vector<SliceRange> ranges;
  device::DType dtype = device::DType::F32;

  int64_t values_per_token() const;
  // Then a rank has it for the stream's rows, and otherwise for all tokens.
  bool is_of_stream() const { return !statistics && !split; }
  // Whether what arrives is added to what was there.
  bool adds(bool forward) const { return kind == (forward ? Kind::Term : Kind::ReadOnly); }
};

struct RouteTable {
  std::vector<Route> routes;                    // Moves first.
  std::vector<std::vector<SliceRange>> zeroed;  // Per stage: what it reads before anything has written it.
};

// Derives the transfers from the slices that each stage's units declare: a coordinate travels from the last stage that
// touched it to the next that reads it. Without `bypass`, a move goes through every stage between.
RouteTable derive_routes(const std::vector<std::vector<model::SliceAccess>>& stages, bool bypass);

}  // namespace cinch::parallel
