// Which layout the search works on next.
#include <algorithm>
#include <cmath>
#include <span>
#include <utility>

#include "parallel/plan/search.h"

namespace cinch::parallel {
namespace {

// Of the simulated time, over the bounds' guess.
Belief time_belief(std::span<Regression::Trait* const> traits) {
  return Regression::sum(traits, Regression::kTimetable) + Regression::sum(traits, Regression::kSimulation);
}

}  // namespace

// What it adds to the score if the guess of its memory is short by `error`.
double Search::Start::price_of_fitting(double error) const {
  if (is_overflow(expected)) return fullness + error;
  if (fullness + error <= 0) return 0;
  return leanest + error < 0 ? slowdown * (fullness + error) / (fullness - leanest)
                             : slowdown + kOverfullPower * (leanest + error);
}

// New cuts bring some new noise. A candidate that is likely to be over its limit risks the effort of its simulation.
double Search::Trial::hope(double deviations) const {
  if (is_overflow(start.expected)) return start.expected;
  Belief time = belief(Regression::kSimulation);
  if (candidate == nullptr) {
    time.variance += start.traits.back()->at(Regression::kTimetable).variance / 4;
  } else {
    time.mean += 2 * std::max(0.0, candidate->fullness + shortfall() - 1);
  }
  return std::max(start.least, start.expected + time.low(deviations));
}

// Its best start among those that may win.
Search::Pick Search::look_at(Shape& shape, Mood mood, double to_beat) {
  if (!std::exchange(shape.is_listed, true)) shape.starts = starts_of(shape, true);
  const Belief own = time_belief(shape.traits);
  const Belief own_fullness = Regression::sum(shape.traits, Regression::kFullness);
  shape.hopes.fill(INFINITY);
  shape.looked_at = spent();
  Pick best;
  for (size_t index = 0; index < shape.starts.size(); ++index) {
    const Start& start = shape.starts[index];
    if (start.least >= to_beat - kLeastGain) continue;
    effort_ += 40;
    const Belief time = time_belief(start.traits);
    const Belief fullness = own_fullness + Regression::sum(start.traits, Regression::kFullness);
    for (const Mood each : {kSober, kHopeful}) {
      const double deviations = kOptimism.at(each);
      const double hope = std::max(start.least, start.expected + own.low(deviations) + time.low(deviations) +
                                                    start.price_of_fitting(fullness.low(deviations / 1.5)));
      shape.hopes.at(each) = std::min(shape.hopes.at(each), hope - own.low(deviations));
      if (each == mood && hope < best.hope) best = {hope, &shape, index};
    }
  }
  return best;
}

// A shape is looked at only if it was hopeful enough the last time, or that was long ago.
Search::Pick Search::best_start(Mood mood, double to_beat, double most_hope,
                                const std::function<bool(const Shape&)>& is_open) {
  const double long_ago = spent() - 0.03;
  Pick best{most_hope};
  for (Shape& shape : shapes_) {
    if (shape.least >= std::min(to_beat - kLeastGain, best.hope)) break;
    effort_ += 20;
    const bool is_hopeful = time_belief(shape.traits).low(kOptimism.at(mood)) + shape.hopes.at(mood) < best.hope;
    if (!(is_hopeful || (shape.is_listed && shape.looked_at < long_ago)) || !is_open(shape)) continue;
    if (const Pick own = look_at(shape, mood, to_beat); own.hope < best.hope) best = own;
  }
  return best;
}

// Among those that may win. What is far over its limit is simulated only to have a plan to show.
Search::Pick Search::best_trial(Mood mood, double to_beat, double most_hope,
                                const std::function<bool(const Trial&)>& is_open) {
  constexpr double kHopeless = 1.05;
  Pick best{most_hope};
  for (size_t index = 0; index < trials_.size(); ++index) {
    const Trial& trial = trials_[index];
    if (trial.start.least >= std::min(to_beat - (trial.bytes.empty() ? kLeastGain : 0), best.hope)) continue;
    if (best_ != nullptr && trial.candidate != nullptr && trial.candidate->fullness > kHopeless) continue;
    const double hope = trial.hope(kOptimism.at(mood) / 1.5);
    if (hope < best.hope && is_open(trial)) best = {hope, trial.shape, index};
  }
  effort_ += 30 * std::ssize(trials_);
  return best;
}

// First it looks everywhere, for as long as there is some hope, and a small search leaves nothing out. Then it looks at
// the best shape alone. Every fourth start is sober, so that uncertain layouts cannot crowd out a sure one.
Search::Pick Search::next_start(double to_beat) {
  const auto is_open = [&](const Shape& shape) { return has_fit() || shape.for_memory == is_after_memory_; };
  const double end = has_fit() ? 0.7 : !is_after_memory_ ? 0.5 : found_.empty() ? INFINITY : 1;
  Pick start;
  if (spent() < end && start_mood() == kSober) start = best_start(kSober, to_beat, to_beat, is_open);
  if (spent() < end && start.shape == nullptr)
    start = best_start(kHopeful, to_beat, has_fit() && spent() > kSmall ? to_beat + 0.1 : INFINITY, is_open);
  if (start.shape != nullptr || !has_fit() || spent() > 0.85) return start;
  return best_start(kHopeful, to_beat, to_beat + 0.3, [&](const Shape& shape) {
    return shape.base == best_shape_->base && shape.shard_weights == best_shape_->shard_weights;
  });
}

// If one is to come before that start. Starts are the more hopeful for long, but only the later steps teach how they
// end, so each of those is due half as much effort.
Search::Pick Search::next_trial(double to_beat, const Pick& start) {
  const Mood mood = simulations_ % 2 == 0 ? kSober : kHopeful;
  for (const Step step : {kCheck, kRecomputation}) {
    if (start.shape == nullptr || static_cast<double>(efforts_[kStart] - 2 * efforts_.at(step)) < kEffort / 100)
      continue;
    const Pick due = best_trial(mood, to_beat, std::min(to_beat, std::log(kSlowest)),
                                [&](const Trial& one) { return one.step() == step; });
    if (due.shape != nullptr) return due;
  }
  const Pick trial = best_trial(start.shape != nullptr ? start_mood() : mood, to_beat,
                                start.shape != nullptr ? std::min(to_beat, start.hope + 1e-9) : to_beat,
                                [](const Trial&) { return true; });
  if (trial.shape != nullptr || start.shape != nullptr) return trial;
  // With nothing else to do, it takes long shots: those that win by their timetables, or if they turn out very well.
  if (spent() > 0.85) return {};
  return best_trial(mood, to_beat, INFINITY,
                    [&](const Trial& one) { return std::min(one.start.expected, one.hope(2.5)) < to_beat; });
}

}  // namespace cinch::parallel
