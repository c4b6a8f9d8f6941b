#include "parallel/plan/memory_map.h"

#include <algorithm>
#include <limits>
#include <map>

namespace cinch::parallel {
namespace {

// First fit. Low addresses are reused soonest, which keeps short-lived buffers in the cache.
class FreeList {
 public:
  explicit FreeList(int64_t first) : gaps_{{first, std::numeric_limits<int64_t>::max()}} {}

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
  std::vector<Range> gaps_;
};

template <typename Visit>
void for_each_buffer(const Program& program, const Action& action, const Visit& visit) {
  for (const Operand& operand : program.ops[action.op].operands) {
    if (operand.region != kArena) continue;
    const int64_t size = round_up(program.buffer_sizes[operand.buffer], device::kAlignment);
    visit(program.slot(operand.buffer, action.micro), size);
  }
}

// Whole buckets are few at a time and large, and first fit would strand much room between them. So they lie below all
// else, the largest placed first.
void place_buckets(Program& program) {
  struct Life {
    size_t slot = 0;
    int64_t size = 0;
    Range actions;
    std::vector<const Life*> overlapping;
  };
  std::map<size_t, Life> lives;
  for (int64_t at = 0; at < std::ssize(program.actions); ++at) {
    for_each_buffer(program, program.actions[at], [&](size_t slot, int64_t size) {
      if (program.actions[at].of_bucket) lives.try_emplace(slot, Life{slot, size, {at, at}});
      if (const auto life = lives.find(slot); life != lives.end()) life->second.actions.end = at + 1;
    });
  }
  std::vector<Life*> ordered;
  ordered.reserve(lives.size());
  for (auto& [slot, life] : lives) ordered.push_back(&life);
  std::ranges::stable_sort(ordered, {}, &Life::actions);
  for (auto life = ordered.begin(); life != ordered.end(); ++life) {
    for (auto later = life + 1; later != ordered.end() && (*later)->actions.begin < (*life)->actions.end; ++later) {
      (*life)->overlapping.push_back(*later);
      (*later)->overlapping.push_back(*life);
    }
  }
  std::ranges::stable_sort(ordered, std::greater(), &Life::size);
  std::vector<int64_t>& offsets = program.buffer_offsets;
  for (Life* life : ordered) {
    std::ranges::sort(life->overlapping, {}, [&](const Life* other) { return offsets[other->slot]; });
    int64_t offset = 0;
    for (const Life* other : life->overlapping) {
      const int64_t taken = offsets[other->slot];
      if (taken >= 0 && taken < offset + life->size) offset = std::max(offset, taken + other->size);
    }
    offsets[life->slot] = offset;
    program.arena_size = std::max(program.arena_size, offset + life->size);
  }
}

}  // namespace

void map_memory(Program& program) {
  std::vector<int64_t>& offsets = program.buffer_offsets;
  offsets.assign(program.buffer_sizes.size() * program.micro_batches, -1);
  place_buckets(program);
  std::vector<int> uses_left(offsets.size());
  for (const Action& action : program.actions) {
    for_each_buffer(program, action, [&](size_t slot, int64_t /*size*/) { ++uses_left[slot]; });
  }
  const int64_t first_free = program.arena_size;
  FreeList free(first_free);
  for (const Action& action : program.actions) {
    for_each_buffer(program, action, [&](size_t slot, int64_t size) {
      if (offsets[slot] < 0) offsets[slot] = free.take(size);
      program.arena_size = std::max(program.arena_size, offsets[slot] + size);
    });
    for_each_buffer(program, action, [&](size_t slot, int64_t size) {
      if (--uses_left[slot] == 0 && offsets[slot] >= first_free) free.give_back({offsets[slot], offsets[slot] + size});
    });
  }
}

}  // namespace cinch::parallel
