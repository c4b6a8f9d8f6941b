#pragma once

#include <array>
#include <cmath>
#include <deque>
#include <map>
#include <optional>
#include <set>
#include <tuple>
#include <vector>

#include "parallel/plan/bounds.h"
#include "parallel/plan/choice.h"

namespace cinch::parallel {

// Lower is better. It ranks all that fit ahead of the rest, and of two that are about as fast, the simpler.
double score(const Candidate& candidate);

// Layouts that have these in common count as variants of one another.
using Grouping = std::tuple<int, int, int, bool, int64_t>;

// Branch and bound over the layouts that a request allows. A layout is worked out only as far as it may still win: its
// bounds, then its cuts, then its timetable and recomputation. Some bounds are far too low, so the order goes by what
// is likely, and by how similar layouts have turned out.
//
// A further key that groups the ranks needs only to be listed with the shapes (shapes.h) and priced: in the units that
// CostCache builds, and in Network. Give it a place in Grouping, and in complexity_penalty() to decide ties.
class Search {
 public:
  // Both must outlive it.
  Search(const Request& request, const Workload& work);

  // The candidates, in the order of their estimates, while those are under `to_beat`. The caller corrects their
  // figures. The effort is bounded by a count, never by a clock, so the same input gives the same result.
  Candidate* next(double to_beat);
  // Tries it again with more recomputation, as its pipeline ranks turn out to take so many bytes.
  void retry(const Candidate& candidate, const std::vector<double>& bytes);
  // A few that differ most from the winner.
  std::vector<Candidate> rivals_of(const Candidate& winner);

 private:
  // How the scores of some trials compare with what was expected.
  struct Record {
    double least_ratio = INFINITY;
    int count = 0;

    // What it makes of a ratio that was expected without it.
    double corrected(double ratio) const {
      return count == 0 ? ratio : (2 * ratio + count * least_ratio) / (2 + count);
    }
  };

  using Records = std::array<Record*, 3>;  // From the most general on.

  struct Trial {
    const Layout* shape = nullptr;
    int shard_weights = 1;
    // Of its style, its grouping and its shape; and once it has a schedule, of those under that schedule.
    Records records{}, own_records{};
    double bound = 0;  // On its score, before any cuts.
    double least = 0;  // Likewise, by all that is known so far.
    double doubt = 1;  // The ratio of score to bound that is expected without any record.
    // Once its schedule is chosen. Its cuts and rows are the shape's.
    std::optional<Layout> layout;
    std::vector<double> unseen_bytes;   // Per pipeline rank, by which the estimate has fallen short.
    double fewer_in_flight = INFINITY;  // The seconds with the previous limit.

    double likely() const;
    void has_reached(double score) const;
  };
  using Trials = std::vector<Trial>;

  void queue_shapes();
  std::vector<Trial> orders_of(const Trial& trial, bool with_layouts);
  Trials::iterator most_promising(double to_beat);
  void advance(Trials::iterator place, double to_beat);
  void attempt(Trial trial, double to_beat);
  void attempt_again(const Candidate& candidate, std::vector<double> unseen_bytes);
  bool is_likely_over(Candidate& candidate);
  bool recompute_more(const Arrangement& arrangement, const Timetable& timetable, const std::vector<double>& excess,
                      Layout& layout);
  void queue_uniform_recomputation(const Trial& trial);
  std::optional<int> next_in_flight(const Layout& layout, bool fits) const;

  const Request& request_;
  const Workload& work_;
  CostCache costs_;
  Bounds bounds_;
  std::vector<Layout> shapes_by_kind_;  // With a tensor degree for each kind of rank.
  Trials trials_;
  std::map<std::tuple<bool, bool, bool>, Record> style_records_;
  std::map<Grouping, Record> grouping_records_;
  std::map<std::tuple<const Record*, Schedule, bool>, Record> schedule_records_;  // And whether the head is spread.
  std::deque<Record> shape_records_;
  std::deque<Candidate> found_;
  std::multimap<double, Candidate*> unseen_;  // By score: those that next() has not given yet.
  std::map<const Candidate*, std::pair<Trial, std::vector<double>>> origins_;  // With the estimated bytes.
  // Without and with sharded weights: exact memory over its estimate, of those that did not fit.
  std::map<bool, std::multiset<double>> shortfalls_;
  int64_t effort_ = 0;
  bool is_after_memory_ = false;  // Nothing that promised speed fits, so it tries the leanest first.
};

}  // namespace cinch::parallel
