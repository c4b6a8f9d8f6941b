#pragma once

#include <optional>
#include <string>
#include <vector>

#include <cmath>
#include "tools/sweep/baseline.h"
#include "tools/sweep/halving.h"
#include "tools/sweep/sweep.h"

// What the outcomes of a sweep's runs add up to. A number that is not known is NaN, which is null in JSON.
namespace cinch::tools {

// The finished runs at one learning rate.
struct AtLearningRate : OverSeeds {
  double rate = NAN;
  int64_t diverged = 0;
  double least = NAN, most = NAN;
  double seconds = NAN;
  int64_t peak_memory_bytes = 0;
};

// Where a configuration stands. Runs are given by their indices in it.
struct Standing {
  const Configuration& configuration;
  Survival survival;
  std::vector<AtLearningRate> rates;   // Rising, over the runs that choose the learning rate.
  AtLearningRate best;                 // So far, over all seeds.
  bool tuned = true;                   // All runs that choose the learning rate have ended.
  std::string edge;                    // lowest, highest, or empty
  std::vector<size_t> wanted;          // The runs that are to be trained, or have been.
  std::vector<size_t> waiting;         // One run for each task that waits for a learning rate or a rung, or is stopped.
  double step_seconds = NAN;           // Measured: the median over its runs.
  const Standing* baseline = nullptr;  // Among the results' standings. A baseline is its own.
  Comparison comparison;               // With that.

  bool has_best() const { return best.seeds > 0; }
  bool is_finished() const;
  size_t runs() const { return wanted.size() + (survival.is_stopped ? 0 : waiting.size()); }
  // Whether one of its wanted runs may be trained to its goal now.
  bool may_train(const SweepRun& run) const {
    return !run.outcome.has_ended() && run.outcome.rung_losses.size() <= survival.stage;
  }
  bool has_stopped(const SweepRun& run) const { return survival.is_stopped && !run.outcome.has_ended(); }
  const AtRung& stopped_at() const { return survival.rungs[survival.stage]; }
  // The baseline's loss at that rung.
  double baseline_loss_at_stop() const;
};

// One for each configuration, without the comparisons.
std::vector<Standing> standings_of(const Sweep& sweep);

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

// The two finished configurations with the lowest losses.
struct Lead {
  std::string best, runner_up;
  Comparison comparison;
};

// It points into the sweep. While halving has rungs to decide, the runs and hours are those to be expected.
struct SweepResults {
  std::vector<Standing> standings;  // One for each configuration.
  int64_t runs = 0;
  int64_t runs_left = 0;
  double rank_hours = 0;
  double rank_hours_left = 0;
  // The planned hours of the steps that have been taken, and of all without halving. A run that has diverged counts in
  // both as far as it got.
  double rank_hours_spent = 0;
  double full_rank_hours = 0;
  std::optional<Lead> lead;  // Only without a baseline or a fit.
  std::vector<Family> families;
  std::vector<std::string> warnings;

  double spent_share() const { return rank_hours_spent / full_rank_hours; }
  double planned_share() const { return (rank_hours_spent + rank_hours_left) / full_rank_hours; }
};

SweepResults results_of(const Sweep& sweep);

// report.cpp

std::string results_json(const Sweep& sweep);
std::string results_text(const Sweep& sweep);
// The configurations with the planner's figures, for a dry run.
std::string plan_table(const Sweep& sweep);
// "NAME: done, with valid_loss 2.7591", or the like, of a run that was started for `goal`.
std::string outcome_text(const Sweep& sweep, const SweepRun& run, int64_t goal);
// Brings results.json up to date.
void write_results(const Sweep& sweep);

}  // namespace cinch::tools
