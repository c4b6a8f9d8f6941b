#include "train/tasks/packing.h"

#include <algorithm>
#include <map>

namespace cinch::train {

std::vector<Window> cut_windows(std::span<const Passage> passages, int64_t context) {
  std::vector<Window> windows;
  for (int64_t index = 0; index < std::ssize(passages); ++index) {
    const Passage& passage = passages[index];
    const int64_t inputs = std::ssize(passage.ids) - 1;
    const int64_t stride = passage.scored <= context ? passage.scored : ceil_div(context, 2);
    for (int64_t first = inputs - passage.scored; first < inputs; first += stride) {
      const int64_t end = std::min(first + stride, inputs);
      windows.push_back({index, {std::max<int64_t>(0, end - context), end}, end - first});
    }
  }
  return windows;
}

int64_t row_length_for(std::span<const Window> windows) {
  int64_t longest = 1;
  int64_t total = 0;
  for (const Window& window : windows) {
    longest = std::max(longest, window.inputs.size());
    total += window.inputs.size();
  }
  return std::max(longest, std::min(total, std::clamp<int64_t>(4 * longest, 512, 4096)));
}

std::vector<std::vector<Window>> pack(std::vector<Window> windows, int64_t length) {
  std::ranges::stable_sort(windows, [](const Window& a, const Window& b) { return a.inputs.size() > b.inputs.size(); });
  std::vector<std::vector<Window>> rows;
  std::multimap<int64_t, size_t> rows_by_room;
  for (const Window& window : windows) {
    auto fullest = rows_by_room.lower_bound(window.inputs.size());
    if (fullest == rows_by_room.end()) {
      fullest = rows_by_room.emplace(length, rows.size());
      rows.emplace_back();
    }
    auto entry = rows_by_room.extract(fullest);
    rows[entry.mapped()].push_back(window);
    entry.key() -= window.inputs.size();
    rows_by_room.insert(std::move(entry));
  }
  return rows;
}

}  // namespace cinch::train
