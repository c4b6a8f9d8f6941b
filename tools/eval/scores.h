#pragma once

#include <cmath>
#include <cstdint>
#include <numbers>
#include <optional>
#include <string>
#include <tuple>
#include <vector>

// What `cinch eval` finds. Losses are in nats, and a figure that cannot be had is NaN.
namespace cinch::tools {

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

struct SourceScore {
  std::string name;
  double weight = 0;  // Zero in a list without weights.
  LossSum sum;

  auto fields() { return std::tie(name, weight, sum); }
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
};

struct TaskScore {
  std::string name;
  bool is_multiple_choice = false;
  std::vector<ExampleScore> examples;
};

struct Scores {
  std::optional<int64_t> step;
  int64_t context = 0;
  std::vector<SourceScore> sources;
  std::vector<TaskScore> tasks;
};

std::string scores_text(const Scores& scores);
std::string scores_json(const Scores& scores, bool with_examples);

}  // namespace cinch::tools
