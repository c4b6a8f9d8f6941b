#pragma once

#include <cmath>
#include <cstdint>
#include <numbers>
#include <string>
#include <tuple>
#include <vector>

// Losses are in nats, and a figure that cannot be had is NaN.
namespace cinch::train {

struct LossSum {
  double nats = 0;
  double tokens = 0;
  double bytes = 0;  // That those stand for. Zero if it is not known.

  double loss() const { return nats / tokens; }
  double bits_per_byte() const { return bytes > 0 ? nats / bytes / std::numbers::ln2 : NAN; }
  void add(const LossSum& other, double weight = 1) {
    nats += weight * other.nats;
    tokens += weight * other.tokens;
    bytes += weight * other.bytes;
  }
};

struct EndingScore {
  LossSum sum;
  int64_t characters = 1;  // Of a choice.
  size_t passage = 0;      // Among those of its TaskSet.
};

struct ExampleScore {
  int64_t line = 0;
  std::vector<EndingScore> endings;  // The target, or each choice.
  int64_t answer = 0;
  bool truncated = false;

  auto fields() { return std::tie(line, endings, answer, truncated); }
  // The first of the choices with the least loss, in all or per character.
  int64_t likeliest(bool per_character) const;
};

struct TaskScore {
  std::string name;
  bool is_multiple_choice = false;
  std::vector<ExampleScore> examples;

  auto fields() { return std::tie(name, is_multiple_choice, examples); }
  // Of multiple choice. NaN if a loss is not finite.
  double accuracy(bool per_character) const;
  // Of all endings.
  LossSum total() const;
};

}  // namespace cinch::train
