#pragma once

#include <optional>
#include <vector>

// Places names beside the points of a chart. Everything is in pixels.
namespace cinch::tools {

struct Rectangle {
  double left = 0, top = 0, right = 0, bottom = 0;
};

struct LabelWish {
  double x = 0, y = 0;  // Of its point.
  double width = 0, height = 0;
};

// Each label takes the nearest place within `frame` that covers neither an obstacle nor an earlier label, or none.
std::vector<std::optional<Rectangle>> place_labels(const std::vector<LabelWish>& wishes,
                                                   std::vector<Rectangle> obstacles, const Rectangle& frame);

}  // namespace cinch::tools
