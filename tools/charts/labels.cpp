#include "tools/charts/labels.h"

#include <algorithm>
#include <array>
#include <utility>

namespace cinch::tools {
namespace {

bool overlap(const Rectangle& a, const Rectangle& b) {
  return a.left < b.right && b.left < a.right && a.top < b.bottom && b.top < a.bottom;
}

std::optional<Rectangle> place_label(const LabelWish& wish, const std::vector<Rectangle>& obstacles,
                                     const Rectangle& frame) {
  constexpr std::array<std::pair<double, double>, 8> kDirections{
      {{1, 0}, {-1, 0}, {1, -1}, {1, 1}, {-1, -1}, {-1, 1}, {0, -1}, {0, 1}}};
  for (const double distance : {5, 14, 26, 40, 56, 74}) {
    for (const auto& [across, down] : kDirections) {
      const double left = wish.x + across * distance + (across - 1) * wish.width / 2;
      const double top = wish.y + down * distance + (down - 1) * wish.height / 2;
      const Rectangle place{left, top, left + wish.width, top + wish.height};
      const bool is_inside = place.left >= frame.left && place.right <= frame.right && place.top >= frame.top &&
                             place.bottom <= frame.bottom;
      if (is_inside && std::ranges::none_of(obstacles, [&](const auto& one) { return overlap(one, place); }))
        return place;
    }
  }
  return std::nullopt;
}

}  // namespace

std::vector<std::optional<Rectangle>> place_labels(const std::vector<LabelWish>& wishes,
                                                   std::vector<Rectangle> obstacles, const Rectangle& frame) {
  std::vector<std::optional<Rectangle>> places;
  for (const LabelWish& wish : wishes) {
    if (const auto& place = places.emplace_back(place_label(wish, obstacles, frame))) obstacles.push_back(*place);
  }
  return places;
}

}  // namespace cinch::tools
