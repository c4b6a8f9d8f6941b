#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "core/settings.h"
#include "model/settings.h"
#include "train/setup/config_file.h"

// The depth and width that spend a budget of parameters.
namespace cinch::tools {

inline constexpr const char* kUsualShapeConfig = "depthbench";

struct ShapeRequest {
  train::ConfigSource config{kUsualShapeConfig};
  std::vector<std::string> wishes;  // The flags, as overrides.
  bool json = false;
};

void shape_command(const ShapeRequest& request);

struct ParameterCount {
  int64_t total = 0;
  int64_t backbone = 0;  // What lies in the layers.
};

ParameterCount count_parameters(const model::ModelSettings& model);

struct Shape {
  int64_t layers = 0;
  int64_t width = 0;
  int64_t inner = 0;  // Of the MLP or of an expert, at that width.
  int64_t head_size = 0;
  Keys overrides;  // That give the model this shape.
};

// Takes the section `shape` out of a tree and solves it for the tree's model. Nothing if there is no such section.
// `start` is the tree before its overrides: a waist that it gives is meant for its depth.
std::optional<Shape> take_shape(SettingsNode& tree, const SettingsNode& start);

// Reads the `model` section alone.
model::ModelSettings read_model(const SettingsNode& tree);

}  // namespace cinch::tools
