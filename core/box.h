#pragma once

#include <algorithm>
#include <compare>
#include <cstdint>

namespace cinch {

// The integers from `begin` up to, but not including, `end`.
struct Range {
  int64_t begin = 0;
  int64_t end = 0;

  int64_t size() const { return end - begin; }
  bool empty() const { return end <= begin; }
  bool contains(int64_t index) const { return begin <= index && index < end; }
  bool contains(Range other) const { return begin <= other.begin && other.end <= end; }
  Range shifted(int64_t offset) const { return {begin + offset, end + offset}; }
  Range scaled(int64_t factor) const { return {begin * factor, end * factor}; }
  auto operator<=>(const Range&) const = default;
};

inline Range intersect(Range a, Range b) {
  const int64_t begin = std::max(a.begin, b.begin);
  return {begin, std::max(begin, std::min(a.end, b.end))};
}

// Shard `index` of `count` items, split into `shards` ranges whose sizes differ by one at most.
inline Range shard(int64_t count, int64_t shards, int64_t index) {
  const auto start = [&](int64_t i) { return count / shards * i + std::min(i, count % shards); };
  return {start(index), start(index + 1)};
}

// As collectives cut. NCCL takes equal shards, so the last member also has the rows that are left over.
inline Range member_rows(int64_t rows, int64_t members, int64_t member) {
  const int64_t each = rows / members;
  return {member * each, member + 1 == members ? rows : (member + 1) * each};
}

inline int64_t ceil_div(int64_t value, int64_t divisor) { return (value + divisor - 1) / divisor; }
inline int64_t round_up(int64_t value, int64_t multiple) { return ceil_div(value, multiple) * multiple; }

// A rectangle of a matrix. A vector is a matrix of one row.
struct Box {
  Range rows;
  Range cols;

  int64_t size() const { return rows.size() * cols.size(); }
  bool empty() const { return rows.empty() || cols.empty(); }
  bool contains(const Box& other) const { return rows.contains(other.rows) && cols.contains(other.cols); }
  // The same box, counted from the corner of `outer`.
  Box within(const Box& outer) const { return {rows.shifted(-outer.rows.begin), cols.shifted(-outer.cols.begin)}; }
  auto operator<=>(const Box&) const = default;
};

inline Box intersect(const Box& a, const Box& b) { return {intersect(a.rows, b.rows), intersect(a.cols, b.cols)}; }

}  // namespace cinch
