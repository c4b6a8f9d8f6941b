#include "parallel/plan/search.h"

#include <algorithm>
#include <cmath>
#include <set>

#include "parallel/plan/network.h"
#include "parallel/plan/timetable.h"

namespace cinch::parallel {
namespace {

using model::Recompute;

constexpr size_t kGroupingsShown = 3;
constexpr size_t kCandidatesShown = 5;
// In ordered events, or as much other work. About a second.
constexpr int64_t kEffort = 8'000'000;
// Ranks any layout that does not fit behind all that do.
constexpr double kOverflow = 1e30;

// Layouts that have these in common count as variants of one another.
using Grouping = std::tuple<int, int, int, int64_t>;

Grouping grouping_of(const Layout& layout) {
  return {layout.replicas, layout.expert, layout.shard_weights, std::ranges::min(layout.tensor)};
}

// Of a shape's score, before any cuts are made.
struct Bounds {
  double least = 0;
  double likely = 0;
};

// A speed-up must be worth what it brings along: memory, messages, or a picture that is harder to read.
double complexity_penalty(const Layout& layout) {
  const double per_doubling =
      0.01 * std::log2(static_cast<double>(layout.micro_batch)) +
      0.003 * std::log2(std::max(1.0, static_cast<double>(layout.in_flight) / layout.pipeline()));
  return 1 + per_doubling + 0.002 * (layout.chunks - 1) + 0.002 * static_cast<int>(layout.vocab) +
         (layout.defers_weights() ? 0.001 : 0) + (layout.ranks_per_replica() * layout.expert > 1 ? 0.002 : 0) +
         (layout.shard_weights > 1 ? 0.005 : 0);
}

class Search {
 public:
  Search(const Request& request, const Workload& work) : request_(request), work_(work), costs_(work) {}

  std::vector<Candidate> run() {
    struct Option {
      Bounds bounds;
      const Layout* shape = nullptr;
      int shard_weights = 1;
    };
    std::vector<Option> options;
    const bool any_within =
        std::ranges::any_of(request_.shapes, [&](const Layout& shape) { return keeps_to_nodes(shape); });
    for (const Layout& shape : request_.shapes) {
      if (any_within && !keeps_to_nodes(shape)) continue;
      Layout sharded = shape;
      for (const int degree : shard_degrees(shape)) {
        sharded.shard_weights = degree;
        options.push_back({bounds_of(sharded), &shape, degree});
      }
    }
    std::ranges::stable_sort(options, {}, [](const Option& one) { return one.bounds.likely; });
    std::set<const Layout*> roomy;
    for (const auto& [bounds, shape, shard_weights] : options) {
      if (is_spent()) break;
      Layout layout = *shape;
      layout.shard_weights = shard_weights;
      if (roomy.contains(shape) || bounds.least >= std::min(best_of(layout), score_to_be_shown())) continue;
      is_tight_ = false;
      try_shape(layout);
      if (!is_tight_ && shard_weights == 1) roomy.insert(shape);
    }
    return shown();
  }

 private:
  bool keeps_to_nodes(const Layout& shape) const {
    const Network network(work_.machine, shape);
    Range ranks;
    return std::ranges::none_of(shape.tensor, [&](int64_t degree) {
      ranks = {ranks.end, ranks.end + degree};
      return network.spans_nodes(ranks);
    });
  }

  // None, within a node, within eight, and over all replicas.
  std::set<int> shard_degrees(const Layout& shape) const {
    std::set degrees{shape.shard_weights};
    if (!request_.may_shard_weights) return degrees;
    const int on_node = work_.machine.ranks_per_node / shape.ranks_per_replica();
    for (const int most : {on_node, 8 * on_node, shape.replicas}) {
      int degree = std::clamp(most, 1, shape.replicas);
      while (shape.replicas % degree != 0) --degree;
      degrees.insert(degree);
    }
    return degrees;
  }

  // While nothing fits, it tries for longer.
  bool is_spent() const {
    const bool fits = std::ranges::any_of(found_, &Candidate::fits);
    return !found_.empty() && effort_ > (fits ? kEffort : 2 * kEffort);
  }

  double best_of(const Layout& shape) const {
    const auto best = best_.find(grouping_of(shape));
    return best != best_.end() ? best->second : INFINITY;
  }

  double score_to_be_shown() const {
    std::multiset<double> scores;
    for (const auto& [grouping, best] : best_) scores.insert(best);
    return scores.size() < kGroupingsShown ? INFINITY : *std::next(scores.begin(), kGroupingsShown - 1);
  }

  // Per unit, the least that any of a shape's degrees needs.
  struct Floor {
    double rank_seconds = INFINITY;
    double seconds = INFINITY;
    double latency = INFINITY;  // Weight gradients hold up nothing.
    double bytes = INFINITY;    // Of parameters, over the pipeline rank.
    double parameters = INFINITY;
    double expert_parameters = INFINITY;
  };

  std::vector<Floor> floors(const Layout& shape) {
    const Network network(work_.machine, shape);
    const std::vector<Recompute>& levels = request_.recompute;
    const Recompute recompute = levels.empty() ? Recompute::None : std::ranges::min(levels);
    std::vector<Floor> units(2 * work_.model.layers() + 2);
    const auto [smallest, largest] = std::minmax_element(shape.tensor.begin(), shape.tensor.end());
    for (const auto pipeline_rank : {smallest - shape.tensor.begin(), largest - shape.tensor.begin()}) {
      const Range ranks = shape.ranks_of(static_cast<int>(pipeline_rank));
      const auto degree = static_cast<double>(ranks.size());
      auto unit = units.begin();
      for (const CostCache::Entry& entry :
           costs_.entries(work_.placement(shape, static_cast<int>(pipeline_rank), recompute))) {
        const std::array<double, kParts> parts = network.seconds(entry.cost, ranks);
        const double seconds = parts[kForward] + parts[kBackward] + parts[kWeightGradient];
        const ParameterBytes parameter_bytes = parameter_bytes_of(entry.cost, shape, work_);
        *unit = {std::min(unit->rank_seconds, seconds * degree),
                 std::min(unit->seconds, seconds),
                 std::min(unit->latency, seconds - parts[kWeightGradient]),
                 std::min(unit->bytes, parameter_bytes.bytes * degree),
                 std::min(unit->parameters, entry.cost.parameters * degree),
                 std::min(unit->expert_parameters, entry.cost.expert_parameters * degree)};
        ++unit;
      }
    }
    return units;
  }

  // Both take it to be balanced as well as its heaviest sublayer allows. It fills in the finest chunks at best, and
  // more likely as 1F1B does.
  Bounds bounds_of(const Layout& shape) {
    const std::vector<Floor> units = floors(shape);
    double period = 0;
    double heaviest = 0;
    double latency = 0;
    double weights = 0;
    Cost held;
    for (size_t unit = 0; unit < units.size(); ++unit) {
      period += units[unit].rank_seconds / shape.ranks_per_replica();
      held.parameters += units[unit].parameters / shape.ranks_per_replica();
      held.expert_parameters += units[unit].expert_parameters / shape.ranks_per_replica();
      if (unit + 1 == units.size()) continue;  // The head may be spread, or tied.
      weights += units[unit].bytes / shape.ranks_per_replica();
      heaviest = std::max(heaviest, units[unit].seconds);
      latency += units[unit].latency;
    }
    if (weights > static_cast<double>(work_.machine.memory)) return {kOverflow * weights, kOverflow * weights};
    const Network network(work_.machine, shape);
    held.largest_parameters = held.parameters;  // As one bucket, for the least latency.
    const Network::BucketSeconds each_pass = network.bucket_seconds(held, shape, work_.execution.dtype, true);
    period = network.overlapped(period, 2 * each_pass.gather + each_pass.reduce);
    const Network::BucketSeconds each_step = network.bucket_seconds(held, shape, work_.execution.dtype, false);
    const double sharing = network.overlapped(period, each_step.gather + each_step.reduce) - period;
    const double filling = latency / 10 * (shape.pipeline() - 1) / shape.pipeline();
    const double passes = std::max(shape.micro_batches(work_.batch) * std::max(period, heaviest) + filling, latency);
    return {(passes + sharing) * complexity_penalty(shape),
            (passes + (shape.pipeline() - 1) * std::max(period, heaviest) + sharing) * complexity_penalty(shape)};
  }

  void try_shape(const Layout& shape) {
    for (const Request::Order& order : request_.orders_for(shape, work_.model.layers())) {
      for (const model::Spread spread : request_.spreads) {
        if (is_spent()) return;
        if (shape.pipeline() == 1 && spread != request_.spreads.front()) break;
        Layout layout = shape;
        layout.schedule = order.schedule;
        layout.chunks = order.chunks;
        layout.vocab = spread;
        layout.recompute = request_.recompute;
        layout.recompute.resize(layout.stages(), request_.recompute.empty() ? Recompute::None : request_.recompute[0]);
        try_order(layout);
      }
    }
  }

  // More micro-batches in flight cover longer waits, until the heaviest pipeline rank is all that limits the pace.
  std::set<int> limits_to_try(const Layout& layout) const {
    const int micro_batches = layout.micro_batches(work_.batch);
    const int depth = layout.pipeline();
    if (layout.schedule == Schedule::GPipe) return {micro_batches};
    if (request_.in_flight) return {*request_.in_flight};
    if (depth == 1 || (layout.schedule == Schedule::OneFOneB && !layout.spreads_head())) return {depth};
    std::set<int> limits;
    for (const int limit : {depth, (3 * depth + 1) / 2, 2 * depth, 3 * depth, 4 * depth}) {
      limits.insert(std::max(depth, std::min(limit, micro_batches)));
    }
    return limits;
  }

  Arrangement arranged(const Layout& layout) {
    const int64_t layers = work_.model.layers();
    effort_ += 30 * layout.stages() * (layers + layout.stages()) + (layout.stages() > 1 ? layers * layers : 0);
    return arrange(layout, costs_);
  }

  Timetable estimate(const Arrangement& arrangement) {
    Timetable result = make_timetable(arrangement, work_, std::max(128, 12 * arrangement.layout.pipeline()));
    effort_ += std::ssize(result.events) * (1 + arrangement.layout.pipeline() / 16);
    return result;
  }

  // Raises the recomputation of the stage that keeps most, in each pipeline rank that is over the limit.
  bool recompute_more(const Arrangement& arrangement, const Timetable& result, Layout& layout) const {
    std::map<int, std::pair<double, int>> fullest;
    for (size_t index = 0; index < arrangement.stages.size() && request_.recompute.empty(); ++index) {
      const Stage& stage = arrangement.stages[index];
      if (stage.kind != Stage::Kind::Layers || layout.recompute[stage.number] == Recompute::Full ||
          result.bytes[stage.pipeline_rank] <= static_cast<double>(work_.machine.memory)) {
        continue;
      }
      const std::pair use(stage.cost.kept * result.tasks[index].in_flight, stage.number);
      fullest[stage.pipeline_rank] = std::max(fullest.try_emplace(stage.pipeline_rank, use).first->second, use);
    }
    for (const auto& [pipeline_rank, use] : fullest) {
      Recompute& level = layout.recompute[use.second];
      level = level == Recompute::None ? Recompute::Cheap : Recompute::Full;
    }
    return !fullest.empty();
  }

  bool may_win(const Arrangement& arrangement) const {
    std::vector<double> loads(arrangement.layout.pipeline());
    for (const Stage& stage : arrangement.stages) loads[stage.pipeline_rank] += stage.total_seconds();
    return std::ranges::max(loads) * arrangement.layout.micro_batches(work_.batch) *
               complexity_penalty(arrangement.layout) <
           best_of(arrangement.layout);
  }

  void try_order(Layout layout) {
    Arrangement arrangement = arranged(layout);
    for (const int limit : limits_to_try(layout)) {
      layout.in_flight = arrangement.layout.in_flight = limit;
      if (!may_win(arrangement)) return;
      Timetable result = estimate(arrangement);
      is_tight_ = is_tight_ || result.peak_bytes() > static_cast<double>(work_.machine.memory);
      while (recompute_more(arrangement, result, layout)) {
        arrangement = arranged(layout);
        if (!may_win(arrangement)) return;
        result = estimate(arrangement);
      }
      const Candidate& found =
          found_.emplace_back(Candidate{arrangement.layout, result.seconds, 0, result.peak_bytes(),
                                        result.peak_bytes() <= static_cast<double>(work_.machine.memory)});
      const double best = std::min(best_of(layout), score(found));
      best_[grouping_of(layout)] = best;
      if (!found.fits) return;
    }
  }

  // The best of each of the best groupings, and then other schedules.
  std::vector<Candidate> shown() {
    std::ranges::stable_sort(found_, {}, score);
    std::vector<Candidate> chosen;
    for (const size_t count : {kGroupingsShown, kCandidatesShown}) {
      for (const Candidate& found : found_) {
        const auto is_like = [&](const Candidate& other) {
          return grouping_of(other.layout) == grouping_of(found.layout) &&
                 (count == kGroupingsShown ||
                  (other.layout.schedule == found.layout.schedule && other.layout.vocab == found.layout.vocab));
        };
        if (chosen.size() < count && std::ranges::none_of(chosen, is_like)) chosen.push_back(found);
      }
    }
    return chosen;
  }

  const Request& request_;
  const Workload& work_;
  CostCache costs_;
  std::vector<Candidate> found_;
  std::map<Grouping, double> best_;  // Scores.
  int64_t effort_ = 0;
  bool is_tight_ = false;  // Memory has limited the shape being tried, so sharding its weights may pay.
};

}  // namespace

double score(const Candidate& candidate) {
  return candidate.fits ? candidate.seconds * complexity_penalty(candidate.layout) : kOverflow * candidate.bytes;
}

std::vector<Candidate> search(const Request& request, const Workload& work) { return Search(request, work).run(); }

}  // namespace cinch::parallel
