#pragma once

#include <optional>
#include <string>
#include <vector>

#include "tools/sweep/sweep.h"

// What the outcomes of a sweep's runs add up to.
namespace cinch::tools {

// The finished runs at one rate.
struct AtRate {
  double rate = 0;
  int64_t seeds = 0;
  int64_t diverged = 0;
  std::optional<double> loss, least, most;
  std::optional<double> deviation;  // Of the sample, so from two seeds.
  double seconds = 0;
  int64_t peak_memory_bytes = 0;
};

// Where a configuration stands. Runs are given by their places in it.
struct Standing {
  std::vector<AtRate> rates;    // Rising, over the runs that choose the rate.
  std::optional<AtRate> best;   // So far, over all seeds.
  bool tuned = false;           // All runs that choose the rate have ended.
  std::string edge;             // lowest, highest, or empty
  std::vector<size_t> wanted;   // The runs that are to be trained, or have been.
  std::vector<size_t> waiting;  // One run for each task whose rate is still open.
};

Standing standing_of(const Sweep& sweep, const Configuration& configuration);

// y = scale * x ^ exponent
struct PowerLaw {
  double scale = 0;
  double exponent = 0;
  double r2 = 0;
};

struct Family {
  struct Point {
    const Configuration* configuration = nullptr;
    double loss = 0;
  };
  // With the baseline's largest model.
  struct Match {
    double loss = 0;
    double flops = 0;
    double flops_ratio = 0;
    std::optional<double> mean_width_ratio;
    bool extrapolated = false;
  };

  std::string name;
  std::vector<Point> points;  // By rising FLOPs.
  std::optional<PowerLaw> law;
  std::optional<Match> match;
};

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

// sweep_report.cpp

std::string results_json(const Sweep& sweep);
std::string results_text(const Sweep& sweep);
// The configurations with the planner's figures, for a dry run.
std::string forecast_text(const Sweep& sweep);
// Brings results.json up to date.
void write_results(const Sweep& sweep);

}  // namespace cinch::tools
