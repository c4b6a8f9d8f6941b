#pragma once

#include <array>
#include <cmath>
#include <deque>
#include <functional>
#include <map>
#include <optional>
#include <set>
#include <tuple>
#include <vector>

#include "parallel/plan/bounds.h"
#include "parallel/plan/choice.h"
#include "parallel/plan/regression.h"
#include "parallel/plan/score.h"

namespace cinch::parallel {

// Branch and bound over the layouts that a request allows. A layout is worked out in steps, each dearer than the last:
// its bounds, a short timetable, more recomputation where that does not fit, the whole timetable, and the simulation.
// It waits in line after each. The bounds are often far too low, so the order goes by hope: the score that a layout
// gets if it turns out well, by what Regression has learned from similar ones.
//
// A further key that groups the ranks needs only to be listed with the shapes (shapes.h) and priced: in the units that
// CostCache builds, and in Network. Give it a place in Regression's traits, and in complexity_penalty() to decide ties.
class Search {
 public:
  // Both must outlive it.
  Search(const Request& request, const Workload& work);

  // The next candidate that is worth simulating, if any; the first call gives one. The effort is bounded by a count,
  // never by a clock, so the same input gives the same result.
  Candidate* next();
  // The caller has corrected that candidate's figures, with so much effort, in nanoseconds of a nominal core. `bytes`
  // is empty, or what its pipeline ranks really take.
  void corrected(const std::vector<double>& bytes, int64_t effort);
  // A few that differ most from the best.
  std::vector<Candidate> rivals();

 private:
  // In nanoseconds of a nominal core. The prices of the steps are fitted to timings.
  static constexpr double kEffort = 6e9;
  static constexpr double kSmall = 0.2;  // The share of that up to which a search leaves nothing out.
  // A layout is not worth its time unless it may gain this share.
  static constexpr double kLeastGain = 0.005;
  // Per mood: by so many standard deviations a start is hoped to be faster than expected.
  static constexpr std::array kOptimism{0.5, 1.5};
  // Where even full recomputation does not seem to fit, time is guessed to grow with this power of the fullness.
  static constexpr double kOverfullPower = 3;

  // From here on, scores and ratios are logarithms.

  enum Step { kStart, kRecomputation, kCheck, kSteps };
  enum Mood { kSober, kHopeful, kMoods };  // Hope is close to what is expected, or well below it.

  // A way to run a shape that has not been tried.
  struct Start {
    Request::Order order;
    model::Spread vocab = model::Spread::None;
    int in_flight = 1;
    double least = 0;  // The bound on its score.
    // The bounds' guesses: with the least recomputation, and what the most would make of those.
    double expected = 0;
    double fullness = 0;
    double slowdown = 0;
    double leanest = 0;
    Regression::OrderTraits traits{};

    double price_of_fitting(double error) const;
  };

  struct Shape {
    const Layout* base = nullptr;
    int shard_weights = 1;
    bool for_memory = false;  // It is tried only at its leanest, and ranks as if it did not fit.
    int64_t number = 0;
    Regression::ShapeTraits traits{};
    double least = INFINITY;
    bool is_listed = false;  // Whether its starts are.
    std::vector<Start> starts;
    // Per mood: of its best start, before the shape's traits. They date from when so much was spent.
    std::array<double, kMoods> hopes{INFINITY, INFINITY};
    double looked_at = 0;

    Layout layout() const;
  };

  // A layout that waits for its next step.
  struct Trial {
    Shape* shape = nullptr;
    Start start;                       // With the least and the expected score by all that is known so far.
    Layout layout;                     // Its cuts and rows are the shape's.
    int rounds = 0;                    // Of more recomputation.
    bool is_whole = false;             // Whether its next timetable is.
    std::vector<double> unseen_bytes;  // Per pipeline rank, by which an estimate has fallen short.
    Candidate* candidate = nullptr;    // Once it may fit, or can recompute no more.
    std::vector<double> bytes;         // By its whole timetable, after which it is ready to be simulated.

    Step step() const { return candidate != nullptr ? kCheck : kRecomputation; }
    Belief belief(Regression::Ratio ratio) const;
    void observe(Regression::Ratio ratio, double logarithm) const;
    double shortfall() const;
    double hope(double deviations) const;
  };

  // The most hopeful start or trial.
  struct Pick {
    double hope = INFINITY;
    Shape* shape = nullptr;  // Null if there is none.
    size_t index = 0;        // Among its starts, or among the trials.
  };

  double spent() const;
  Mood start_mood() const { return best_ == nullptr || starts_ % 4 == 0 ? kSober : kHopeful; }
  bool has_fit() const { return best_ != nullptr && best_->fits; }
  void queue_shapes(bool for_memory);
  std::vector<Start> starts_of(const Shape& shape, bool in_detail);
  std::vector<int> limits_in_flight(const Layout& layout, bool is_roomy) const;
  Pick look_at(Shape& shape, Mood mood, double to_beat);
  Pick best_start(Mood mood, double to_beat, double most_hope, const std::function<bool(const Shape&)>& is_open);
  Pick best_trial(Mood mood, double to_beat, double most_hope, const std::function<bool(const Trial&)>& is_open);
  Pick next_start(double to_beat);
  Pick next_trial(double to_beat, const Pick& start);
  bool is_repeat(const Trial& trial);
  Trial take(const Pick& trial);
  void begin(const Pick& start, double to_beat);
  std::optional<Candidate> attempt(Trial trial, double to_beat);
  bool queue_recomputation(const Trial& trial, const Arrangement& arrangement, const Timetable& timetable,
                           std::vector<double> excess);

  const Request& request_;
  const Workload& work_;
  CostCache costs_;
  Bounds bounds_;
  Regression regression_;
  std::vector<Layout> shapes_by_kind_;  // With a tensor degree for each kind of rank.
  std::deque<Shape> shapes_;            // Those for speed and then any for memory, each by their least score.
  std::vector<Trial> trials_;
  std::set<std::tuple<int64_t, Schedule, model::Spread, int, std::vector<model::Recompute>>> queued_;
  std::map<std::tuple<int64_t, double, double>, double> given_scores_;  // By shape, time and fullness.
  std::deque<Candidate> found_;
  Trial given_;         // By next(),
  Candidate estimate_;  // with these figures.
  const Candidate* best_ = nullptr;
  const Shape* best_shape_ = nullptr;
  double allowed_ = 0;  // The effort, of which listing the shapes has taken some.
  int64_t priced_ = 0;  // By then.
  int64_t effort_ = 0;
  std::array<int64_t, kSteps> efforts_{};  // Among that.
  int starts_ = 0;
  int simulations_ = 0;
  bool is_after_memory_ = false;  // Nothing that promised speed fits, so it tries the leanest.
};

}  // namespace cinch::parallel
