#include "parallel/plan/memory_map.h"

#include <algorithm>
#include <limits>

namespace cinch::parallel {
namespace {

// First fit. Low addresses are reused soonest, which keeps short-lived buffers in the cache.
class FreeList {
 public:
  int64_t take(int64_t size) {
    const auto gap = std::ranges::find_if(gaps_, [&](Range range) { return range.size() >= size; });
    const int64_t offset = gap->begin;
    gap->begin += size;
    if (gap->empty()) gaps_.erase(gap);
    return offset;
  }

  void give_back(Range range) {
    auto after = std::ranges::lower_bound(gaps_, range);
    if (after->begin == range.end) {
      after->begin = range.begin;
    } else {
      after = gaps_.insert(after, range);
    }
    if (after != gaps_.begin() && std::prev(after)->end == after->begin) {
      std::prev(after)->end = after->end;
      gaps_.erase(after);
    }
  }

 private:
  std::vector<Range> gaps_{{0, std::numeric_limits<int64_t>::max()}};
};

template <typename Visit>
void for_each_buffer(const Program& program, const Action& action, const Visit& visit) {
  for (const Operand& operand : program.ops[action.op].operands) {
    if (operand.region != kArena) continue;
    const int64_t size = round_up(program.buffer_sizes[operand.buffer], device::kAlignment);
    visit(program.slot(operand.buffer, action.micro), size);
  }
}

}  // namespace

void map_memory(Program& program) {
  std::vector<int64_t>& offsets = program.buffer_offsets;
  offsets.assign(program.buffer_sizes.size() * program.micro_batches, -1);
  std::vector<int> uses_left(offsets.size());
  for (const Action& action : program.actions) {
    for_each_buffer(program, action, [&](size_t slot, int64_t /*size*/) { ++uses_left[slot]; });
  }
  FreeList free;
  for (const Action& action : program.actions) {
    for_each_buffer(program, action, [&](size_t slot, int64_t size) {
      if (offsets[slot] < 0) offsets[slot] = free.take(size);
      program.arena_size = std::max(program.arena_size, offsets[slot] + size);
    });
    for_each_buffer(program, action, [&](size_t slot, int64_t size) {
      if (--uses_left[slot] == 0) free.give_back({offsets[slot], offsets[slot] + size});
    });
  }
}

}  // namespace cinch::parallel
