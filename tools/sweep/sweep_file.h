#pragma once

#include <optional>
#include <string>
#include <vector>

#include "tools/sweep/sweep.h"
#include "train/setup/config_file.h"

// The section `sweep` of a configuration, and the grid that it spans.
namespace cinch::tools {

inline constexpr const char* kLearningRateAxis = "optimizer.lr";
inline constexpr const char* kSeedAxis = "train.seed";

struct SweepFile {
  // Each setting's `key` is its whole dotted name.
  using Assignments = std::vector<SettingsNode>;

  struct Value {
    std::string label;
    Assignments settings;
  };
  struct Axis {
    std::string name;
    bool is_key = false;  // Its name is the one setting that it gives.
    std::vector<Value> values;
  };
  struct Override {
    std::map<std::string, Keys> when;
    Assignments settings;
    std::map<std::string, std::optional<std::vector<Value>>> axes;  // Nothing drops the axis.
    bool skip = false;

    bool holds(const AxisValues& values) const;
  };
  // One run. It points into the file.
  struct Point {
    AxisValues values;
    std::vector<const Assignments*> settings;  // In the order in which they apply.
    bool has_first_seed = true;
  };

  std::string name;
  std::filesystem::path output;
  SettingsNode base;
  Keys command_line;       // What is applied to each run last.
  std::vector<Axis> axes;  // The learning rate and then the seed come last.
  std::vector<Override> overrides;
  std::string seeds;
  std::string metric;
  std::string along;
  AxisValues baseline;
  AxisValues fit_baseline;
  Halving halving;

  // `axis_flags` are the words after --axis.
  static SweepFile read(const train::ConfigSource& config, const Keys& axis_flags);

  // grid.cpp

  // The runs of a configuration follow one another.
  std::vector<Point> points() const;
  SettingsNode settings_at(const Point& point) const;
  // As "residual=hc,shape=L24", and fit for a folder's name.
  std::string name_of(const AxisValues& values) const;
};

// A map of settings, dotted or nested, as a list.
SweepFile::Assignments assignments_in(const SettingsNode& map, const std::string& prefix = "");

}  // namespace cinch::tools
