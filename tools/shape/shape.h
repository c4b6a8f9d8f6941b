#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "core/settings.h"
#include "tools/shape/proportions.h"

// The depth and width that spend a budget of parameters.
namespace cinch::tools {

// The section `shape` of a configuration.
class ShapeWish {
 public:
  // Takes it out of the tree.
  explicit ShapeWish(SettingsNode& tree);

  bool is_empty() const;
  bool is_for_backbone() const { return settings_.has("shape.backbone"); }
  const char* budget_key() const { return is_for_backbone() ? "shape.backbone" : "shape.parameters"; }
  std::optional<double> parameters() const;
  std::optional<double> aspect();
  int64_t quantum(const Proportions& proportions);
  [[noreturn]] void refuse_budget(const std::string& problem) const { settings_.refuse(budget_key(), problem); }

 private:
  SettingsNode section_;
  Settings settings_;
};

// Takes the section `shape` out of a tree and solves it for the tree's model. Nothing if there is no such section.
// `start` is the tree before its overrides: a waist or a peak that it gives is meant for its depth.
std::optional<Shape> take_shape(SettingsNode& tree, const SettingsNode& start);

}  // namespace cinch::tools
