#pragma once

#include <array>
#include <cmath>
#include <cstdint>
#include <initializer_list>
#include <span>
#include <unordered_map>

#include "parallel/plan/costs.h"

namespace cinch::parallel {

// A normal distribution, of a ratio's logarithm.
struct Belief {
  double mean = 0;
  double variance = 0;

  double low(double deviations) const { return mean - deviations * std::sqrt(variance); }
  Belief operator+(const Belief& other) const { return {mean + other.mean, variance + other.variance}; }
};

// Learns by how much the search's quick figures err, from the layouts that it has worked out further. The logarithm of
// each ratio is a sum of effects, one for each trait of the layout, and noise. This is online Bayesian linear
// regression with a diagonal covariance.
class Regression {
 public:
  enum Ratio {
    kTimetable,   // Its time, over the bounds' guess.
    kFullness,    // The timetable's memory, likewise.
    kSimulation,  // Its time, over the timetable's.
    kMemory,      // The exact count, over the timetable's.
    kRatios
  };
  using Trait = std::array<Belief, kRatios>;
  using ShapeTraits = std::array<Trait*, 6>;
  using OrderTraits = std::array<Trait*, 8>;  // The last is the noise.

  explicit Regression(const Workload& work) : work_(work) {}

  // Layouts that are tried `for_memory` have traits of their own, which learn nothing about time.
  ShapeTraits shape_traits(const Layout& shape, bool for_memory);
  // Of the schedule, the vocabulary and the limit in flight. `shape` is a number that only this shape has.
  OrderTraits order_traits(const Layout& layout, bool for_memory, int64_t shape);

  static Belief sum(std::span<Trait* const> traits, Ratio ratio) {
    Belief total;
    for (const Trait* trait : traits) total = total + (*trait)[ratio];
    return total;
  }
  static void observe(const ShapeTraits& shape, const OrderTraits& order, Ratio ratio, double logarithm);

 private:
  // Bounds leave out how messages and collectives hold each other up, and so err alike within a style.
  struct Style {
    int64_t key = 0;
    std::array<double, kRatios> scales{};  // Of the traits' deviations.
    std::array<double, kRatios> noise{};
  };

  Style style_of(const Layout& layout, bool for_memory) const;
  Trait* trait(const Style& style, double deviation, std::initializer_list<int64_t> key);

  const Workload& work_;
  std::unordered_map<uint64_t, Trait> traits_;  // By the hash of their style and key.
};

}  // namespace cinch::parallel
