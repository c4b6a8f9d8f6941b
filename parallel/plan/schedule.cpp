#include "parallel/plan/schedule.h"

#include <algorithm>
#include <array>
#include <map>
#include <optional>
#include <tuple>

#include "core/error.h"

namespace cinch::parallel {
namespace {

// A list scheduler. It always starts the pass that can start first, preferring backward, and keeps each stage within
// its limit of micro-batches in flight. A stage takes its micro-batches in order, so gradients are summed in order.
class ListScheduler {
 public:
  ListScheduler(const std::vector<Stage>& stages, const std::vector<Route>& routes, int micro_batches,
                std::vector<int> in_flight_limits)
      : stages_(stages), micro_batches_(micro_batches), limits_(std::move(in_flight_limits)), states_(stages.size()) {
    for (int index = 0; index < std::ssize(routes); ++index) {
      const Route& route = routes[index];
      states_[route.to].sources[kForward].push_back(route.from);
      states_[route.from].sources[kBackward].push_back(route.to);
      states_[route.from].departures[kForward].push_back(index);
      states_[route.to].departures[kBackward].push_back(index);
    }
  }

  std::vector<Event> run() {
    std::vector<Event> events;
    for (int64_t left = 2 * std::ssize(stages_) * micro_batches_; left > 0; --left) {
      const Event pass = earliest();
      events.push_back(pass);
      // Backward has twice the products of forward.
      const int64_t end =
          pass.time + (1 + static_cast<int64_t>(stages_[pass.index].load())) * (pass.direction == kForward ? 1 : 2);
      State& state = states_[pass.index];
      state.ends[pass.direction].push_back(end);
      free_at_[stages_[pass.index].places.begin] = end;
      for (const int route : state.departures[pass.direction]) {
        events.push_back({Event::Kind::Transfer, route, pass.direction, pass.micro, end});
      }
    }
    std::stable_sort(events.begin(), events.end(), [](const Event& a, const Event& b) {
      return std::tie(a.time, a.kind) < std::tie(b.time, b.kind);
    });
    return events;
  }

 private:
  // Each member is per direction.
  struct State {
    std::array<std::vector<int>, 2> sources;     // The stages that a pass waits for.
    std::array<std::vector<int>, 2> departures;  // The routes that it feeds.
    std::array<std::vector<int64_t>, 2> ends;    // Of the passes placed so far.
  };

  std::optional<Event> next_pass(int stage, Direction direction) {
    const State& state = states_[stage];
    const auto micro = std::ssize(state.ends[direction]);
    const auto in_flight = std::ssize(state.ends[kForward]) - std::ssize(state.ends[kBackward]);
    if (micro == micro_batches_ || in_flight == (direction == kForward ? limits_[stage] : 0)) return std::nullopt;
    int64_t start = free_at_[stages_[stage].places.begin];
    for (const int source : state.sources[direction]) {
      const std::vector<int64_t>& ends = states_[source].ends[direction];
      if (std::ssize(ends) <= micro) return std::nullopt;
      start = std::max(start, ends[micro]);
    }
    return Event{Event::Kind::Pass, stage, direction, static_cast<int>(micro), start};
  }

  Event earliest() {
    std::optional<Event> best;
    for (const Direction direction : {kBackward, kForward}) {
      for (int stage = 0; stage < std::ssize(stages_); ++stage) {
        const std::optional<Event> pass = next_pass(stage, direction);
        if (pass && (!best || pass->time < best->time)) best = pass;
      }
    }
    ensure(best.has_value(), "some pass can always start");
    return *best;
  }

  const std::vector<Stage>& stages_;
  int micro_batches_;
  std::vector<int> limits_;
  std::vector<State> states_;
  std::map<int64_t, int64_t> free_at_;  // By a tensor group's first place.
};

}  // namespace

std::vector<Event> one_f_one_b(const std::vector<Stage>& stages, const std::vector<Route>& routes, int micro_batches) {
  std::vector<int> limits;
  for (auto remaining = static_cast<int>(stages.size()); remaining > 0; --remaining) limits.push_back(remaining);
  return ListScheduler(stages, routes, micro_batches, std::move(limits)).run();
}

}  // namespace cinch::parallel
