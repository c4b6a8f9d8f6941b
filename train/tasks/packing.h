#pragma once

#include <cstdint>
#include <span>
#include <tuple>
#include <vector>

#include "core/box.h"

// Lays texts of many lengths end to end in rows of one length, as documents that do not see each other.
namespace cinch::train {

// Ids, of which the last `scored` are to be predicted. At least one comes before those.
struct Passage {
  std::vector<int32_t> ids;
  int64_t scored = 0;

  auto fields() { return std::tie(ids, scored); }
  auto operator<=>(const Passage&) const = default;
};

// What the model sees of a passage at once.
struct Window {
  int64_t passage = 0;
  Range inputs;        // Among its ids. Each has the next id for a target.
  int64_t scored = 0;  // The last of those.
};

// A passage that exceeds the context loses its start. If even its scored ids do, they are taken half a context at a
// time, so that each still sees the half before.
std::vector<Window> cut_windows(std::span<const Passage> passages, int64_t context);

// Long enough that little of a row is left over, and no longer than there is use for.
int64_t row_length_for(std::span<const Window> windows);

// Best-fit decreasing: longest first, each into the fullest row that has room. No window may be longer than a row.
std::vector<std::vector<Window>> pack(std::vector<Window> windows, int64_t length);

}  // namespace cinch::train
