#pragma once

#include <optional>
#include <string>
#include <vector>

#include <cmath>
#include "tools/sweep/sweep.h"

// What the outcomes of a sweep's runs add up to. A number that is not known is NaN, which is null in JSON.
namespace cinch::tools {

// The finished runs at one learning rate.
struct AtLearningRate {
  double rate = NAN;
  int64_t seeds = 0;
  int64_t diverged = 0;
  double loss = NAN, least = NAN, most = NAN;
  double standard_deviation = NAN;  // Of the sample, so from two seeds.
  double seconds = NAN;
  int64_t peak_memory_bytes = 0;
};

// Where a configuration stands. Runs are given by their indices in it.
struct Standing {
  const Configuration& configuration;
  std::vector<AtLearningRate> rates;  // Rising, over the runs that choose the learning rate.
  AtLearningRate best;                // So far, over all seeds.
  bool tuned = true;                  // All runs that choose the learning rate have ended.
  std::string edge;                   // lowest, highest, or empty
  std::vector<size_t> wanted;         // The runs that are to be trained, or have been.
  std::vector<size_t> waiting;        // One run for each task whose learning rate is still open.

  bool has_best() const { return best.seeds > 0; }
  size_t runs() const { return wanted.size() + waiting.size(); }
};

Standing standing_of(const Sweep& sweep, const Configuration& configuration);

// y = scale * x ^ exponent
struct PowerLaw {
  double scale = NAN;
  double exponent = NAN;
  double r2 = NAN;
};

struct Family {
  struct Point {
    std::string configuration;
    double flops = 0;
    double mean_width = 0;
    double loss = 0;
  };
  // With the baseline, at the loss of its largest model.
  struct Match {
    double loss = 0;
    double flops = 0;
    double flops_ratio = 0;
    double mean_width_ratio = 0;
    bool extrapolated = false;
  };

  std::string name;
  std::vector<Point> points;  // By rising FLOPs.
  PowerLaw law;
  std::optional<Match> match;
};

// Compares curve with curve, so that a family matches itself. A baseline of one size has only its point. Nothing if a
// curve does not fall.
std::optional<Family::Match> match(const Family& family, const Family& baseline);

// It points into the sweep.
struct SweepResults {
  std::vector<Standing> standings;  // One for each configuration.
  int64_t runs = 0;
  int64_t runs_left = 0;
  double rank_hours = 0;
  double rank_hours_left = 0;
  std::vector<Family> families;
  std::vector<std::string> warnings;
};

SweepResults results_of(const Sweep& sweep);

// report.cpp

std::string results_json(const Sweep& sweep);
std::string results_text(const Sweep& sweep);
// The configurations with the planner's figures, for a dry run.
std::string plan_table(const Sweep& sweep);
// "NAME: done, with valid_loss 2.7591", or the like.
std::string outcome_text(const Sweep& sweep, const SweepRun& run);
// Brings results.json up to date.
void write_results(const Sweep& sweep);

}  // namespace cinch::tools
