#include "parallel/plan/search.h"

#include <algorithm>
#include <cmath>
#include <set>

#include "core/transformed.h"
#include "parallel/plan/recomputation.h"
#include "parallel/plan/shapes.h"

namespace cinch::parallel {
namespace {

using model::Recompute;
using Grouping = std::tuple<int, int, int, bool, int64_t>;

constexpr size_t kGroupingsShown = 3;
constexpr size_t kCandidatesShown = 5;
// In nanoseconds of a nominal core. The prices of the steps are fitted to timings.
constexpr double kEffort = 6e9;
constexpr int64_t kPricing = 400;  // For each of CostCache::priced().
constexpr double kSmall = 0.2;     // The share of that up to which a search leaves nothing out.
// A layout is not worth its time unless it may gain this share.
constexpr double kLeastGain = 0.005;
// Per mood: by so many standard deviations a start is hoped to be faster than expected.
constexpr std::array kOptimism{0.5, 1.5};
// Ranks any layout that does not fit behind all that do.
constexpr double kOverflow = 1e30;
constexpr double kSlowest = 1e18;  // Of those that do.
// Where even full recomputation does not seem to fit, time is guessed to grow with this power of the fullness.
constexpr double kOverfullPower = 3;

Grouping grouping_of(const Layout& layout) {
  return {layout.replicas, layout.context, layout.expert, layout.shard_weights > 1, std::ranges::min(layout.tensor)};
}

// A speed-up must be worth what it brings along: memory, messages, or a picture that is harder to read. All of it
// together costs less than 1.5%.
double complexity_penalty(const Layout& layout) {
  constexpr double kMost = 0.011;
  const double sum = 0.008 * std::log2(static_cast<double>(layout.micro_batch)) +
                     0.003 * std::abs(std::log2(static_cast<double>(layout.in_flight) / layout.pipeline())) +
                     0.002 * (layout.chunks - 1) + 0.002 * static_cast<int>(layout.spread()) +
                     (layout.defers_weights() ? 0.001 : 0) +
                     (layout.ranks_per_replica() * layout.lockstep() > 1 ? 0.004 : 0) +
                     (layout.context > 1 ? 0.002 : 0) + (layout.sequence ? 0.001 : 0);
  return 1 + kMost * sum / (kMost + sum) + (layout.shard_weights > 1 ? 0.004 : 0);
}

// A machine's description may make a step take no time.
double log_of(double value) { return std::log(std::max(value, 1e-30)); }

double log_score(const Layout& layout, double seconds) { return log_of(seconds * complexity_penalty(layout)); }

bool is_overflow(double logarithm) { return logarithm > std::log(kSlowest); }

// Of the simulated time, over the bounds' guess.
Belief time_belief(std::span<Regression::Trait* const> traits) {
  return Regression::sum(traits, Regression::kTimetable) + Regression::sum(traits, Regression::kSimulation);
}

// Of the estimate of memory. Activations that are freed out of order leave gaps.
double usual_shortfall(const Layout& layout) { return layout.pipeline() > 1 ? 0.03 : 0; }

// On one pipeline rank, chunks that all recompute alike are no better than a single stage.
bool has_idle_chunks(const Layout& layout, const Request& request, const Workload& work) {
  return layout.pipeline() == 1 && layout.chunks > 1 &&
         std::ranges::min(layout.recompute) == std::ranges::max(layout.recompute) &&
         request.orders_for(layout, work.model.layers()).front().chunks == 1;
}

// By how much each pipeline rank is over its limit. Fills in what `found` says of memory.
std::vector<double> excess_bytes(const Arrangement& arrangement, const Timetable& timetable,
                                 const std::vector<double>& unseen, Candidate& found) {
  // The exact count is hardly ever under this share of the estimate.
  const double least = arrangement.layout.shard_weights > 1 ? 0.95 : 0.985;
  std::vector<double> excess;
  for (size_t rank = 0; rank < timetable.bytes.size(); ++rank) {
    const double bytes = unseen.empty() ? least * timetable.bytes[rank] : timetable.bytes[rank] + unseen[rank];
    excess.push_back(bytes - arrangement.cluster.memory[rank]);
    found.bytes = std::max(found.bytes, unseen.empty() ? timetable.bytes[rank] : bytes);
    found.fullness = std::max(found.fullness, bytes / arrangement.cluster.memory[rank]);
  }
  found.fits = found.fullness <= 1;
  return excess;
}

}  // namespace

double score(const Candidate& candidate) {
  return candidate.fits ? candidate.seconds * complexity_penalty(candidate.layout) : kOverflow * candidate.fullness;
}

// What it adds to the score if the guess of its memory is short by `error`.
double Search::Start::price_of_fitting(double error) const {
  if (is_overflow(expected)) return fullness + error;
  if (fullness + error <= 0) return 0;
  return leanest + error < 0 ? slowdown * (fullness + error) / (fullness - leanest)
                             : slowdown + kOverfullPower * (leanest + error);
}

Layout Search::Shape::layout() const {
  Layout layout = *base;
  layout.shard_weights = shard_weights;
  return layout;
}

Belief Search::Trial::belief(Regression::Ratio ratio) const {
  return Regression::sum(shape->traits, ratio) + Regression::sum(start.traits, ratio);
}

void Search::Trial::observe(Regression::Ratio ratio, double logarithm) const {
  Regression::observe(shape->traits, start.traits, ratio, logarithm);
}

// The share by which its estimate of memory is expected to fall short. A pipeline's new cuts leave new gaps.
double Search::Trial::shortfall() const {
  const bool is_known = !unseen_bytes.empty() && (rounds == 0 || layout.pipeline() == 1);
  return is_known ? 0 : std::max(0.0, usual_shortfall(layout) + belief(Regression::kMemory).mean);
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

Search::Search(const Request& request, const Workload& work)
    : request_(request),
      work_(work),
      costs_(work),
      bounds_(request, costs_),
      regression_(work),
      shapes_by_kind_(request.shapes_for(work.machine, work.model, work.batch)) {
  queue_shapes(false);
  priced_ = costs_.priced();
  allowed_ = std::max(kEffort - static_cast<double>(std::exchange(effort_, 0) + kPricing * priced_), kEffort / 2);
}

// The share of its effort.
double Search::spent() const {
  return static_cast<double>(effort_ + kPricing * (costs_.priced() - priced_)) / allowed_;
}

void Search::queue_shapes(bool for_memory) {
  constexpr double kUnseen = 0.13;  // The deviation of what the traits of its starts make of its time, or memory.
  const auto first = std::ssize(shapes_);
  for (const std::vector<Layout>* bases : {&request_.shapes, &std::as_const(shapes_by_kind_)}) {
    for (const Layout& base : *bases) {
      const int most = request_.may_shard_weights ? base.replicas : base.shard_weights;
      for (int shards = base.shard_weights; shards <= most; ++shards) {
        if (base.replicas % shards != 0) continue;
        Shape shape{&base, shards, for_memory, std::ssize(shapes_)};
        for (const Start& start : starts_of(shape, false)) {
          shape.least = std::min(shape.least, start.least);
          for (const Mood mood : {kSober, kHopeful}) {
            const double luck = -kUnseen * kOptimism.at(mood);
            shape.hopes.at(mood) = std::min(shape.hopes.at(mood), start.expected + luck + start.price_of_fitting(luck));
          }
        }
        if (shape.least == INFINITY) continue;
        shape.traits = regression_.shape_traits(shape.layout(), for_memory);
        shapes_.push_back(shape);
      }
    }
  }
  std::ranges::stable_sort(shapes_.begin() + first, shapes_.end(), {}, &Shape::least);
}

// With each schedule and each way to spread the vocabulary; `in_detail`, also with each limit in flight, and with
// traits.
std::vector<Search::Start> Search::starts_of(const Shape& shape, bool in_detail) {
  Layout layout = shape.layout();
  const Bounds::Outlook outlook = bounds_.outlook(layout, in_detail && layout.pipeline() > 1 ? 3 : 1);
  std::vector<Request::Order> orders = request_.orders_for(layout, work_.model.layers());
  const bool is_roomy = outlook.levels.size() == 1 && !shape.for_memory;
  if (!orders.empty() && (shape.for_memory || (layout.pipeline() == 1 && is_roomy))) orders.resize(1);
  std::vector<Start> starts;
  for (const Request::Order& order : orders) {
    layout.schedule = order.schedule;
    layout.chunks = order.chunks;
    for (const model::Spread spread : request_.spreads) {
      layout.vocab = spread;
      std::vector<int> limits = limits_in_flight(layout, is_roomy);
      if (shape.for_memory || !in_detail) limits = {shape.for_memory ? std::ranges::min(limits) : limits.front()};
      for (const int limit : limits) {
        layout.in_flight = limit;
        const std::optional<int> given = in_detail ? limit : request_.in_flight;
        const Bounds::Prospect bound = bounds_.bound(outlook, layout, given);
        if (bound.fullness > 1 && !shape.for_memory) continue;
        const auto [fast, lean] = bounds_.guess(outlook, layout, given);
        starts.push_back(shape.for_memory ? Start{order, spread, limit, log_of(kOverflow * bound.fullness),
                                                  log_of(kOverflow), log_of(lean.fullness)}
                                          : Start{order, spread, limit, log_score(layout, bound.seconds),
                                                  log_score(layout, fast.seconds), log_of(fast.fullness),
                                                  log_of(lean.seconds) - log_of(fast.seconds), log_of(lean.fullness)});
        if (in_detail) starts.back().traits = regression_.order_traits(layout, shape.for_memory, shape.number);
      }
      if (layout.pipeline() == 1) break;
    }
  }
  effort_ += 2000 + std::ssize(starts) * (in_detail ? 800 : 400);
  return starts;
}

// The usual one first. More micro-batches in flight cover longer waits, and fewer are the last way to fit.
std::vector<int> Search::limits_in_flight(const Layout& layout, bool is_roomy) const {
  const int depth = layout.pipeline();
  const int micro_batches = layout.micro_batches(work_.batch);
  if (layout.schedule == Schedule::GPipe) return {micro_batches};
  std::vector limits{request_.in_flight.value_or(depth)};
  if (request_.in_flight || depth == 1) return limits;
  // Whoever asks for 1F1B, or sets the rule for the cuts, expects the textbook's.
  const bool is_classic = layout.schedule == Schedule::OneFOneB && !layout.spreads_head() &&
                          (request_.orders.size() == 1 || layout.partition != Layout::Partition::Time);
  // Each later pipeline rank may have one fewer, so this much frees them all.
  const int most = micro_batches + depth - 1;
  for (int now = depth; now < std::min(most, 6 * depth) && !is_classic; limits.push_back(now))
    now = std::min(most, now + (now < 2 * depth ? (depth + 1) / 2 : depth));
  for (int now = std::min(depth, micro_batches) * 3 / 4; now > 0 && !is_roomy; now = now * 3 / 4) limits.push_back(now);
  return limits;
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

Candidate* Search::next() {
  // Even a bound may be this much too high. The first few simulations settle such close calls.
  const double margin = simulations_ < 6 && has_fit() ? 0.015 : 0;
  const double to_beat = best_ != nullptr ? log_of(score(*best_)) + margin : INFINITY;
  while (best_ == nullptr || spent() < (has_fit() ? 1 : 1.2)) {
    const Pick start = next_start(to_beat);
    const Pick trial = next_trial(to_beat, start);
    const bool is_stuck =
        start.shape == nullptr && (trial.shape == nullptr || is_overflow(trial.hope) || spent() > 0.6);
    if (is_stuck && !has_fit() && !std::exchange(is_after_memory_, true)) {
      std::erase_if(trials_, [](const Trial& one) { return one.candidate == nullptr; });
      queue_shapes(true);
    } else if (trial.shape != nullptr) {
      given_ = take(trial);
      if (!given_.bytes.empty()) {
        if (is_repeat(given_)) continue;
        estimate_ = *given_.candidate;
        return given_.candidate;
      }
      const int64_t before = effort_;
      attempt(given_, to_beat);
      efforts_.at(given_.step()) += effort_ - before;
    } else if (start.shape != nullptr) {
      begin(start, to_beat);
    } else {
      break;
    }
  }
  return nullptr;
}

// Many limits in flight give the same timetable. Only a small search takes the time to find the simplest of those.
bool Search::is_repeat(const Trial& trial) {
  const Candidate& candidate = *trial.candidate;
  const auto [known, is_new] =
      given_scores_.try_emplace({trial.shape->number, candidate.seconds, candidate.fullness}, INFINITY);
  if (!is_new && (known->second <= score(candidate) || spent() > kSmall)) return true;
  known->second = score(candidate);
  return false;
}

Search::Trial Search::take(const Pick& trial) {
  std::swap(trials_[trial.index], trials_.back());
  Trial taken = std::move(trials_.back());
  trials_.pop_back();
  return taken;
}

// With the least recomputation that the request allows, or for memory with the most.
void Search::begin(const Pick& start, double to_beat) {
  std::vector<Start>& starts = start.shape->starts;
  Trial trial{start.shape, starts[start.index], start.shape->layout()};
  starts.erase(starts.begin() + static_cast<ptrdiff_t>(start.index));
  Layout& layout = trial.layout;
  layout.schedule = trial.start.order.schedule;
  layout.chunks = trial.start.order.chunks;
  layout.vocab = trial.start.vocab;
  layout.in_flight = trial.start.in_flight;
  layout.recompute = request_.recompute;
  if (layout.recompute.empty()) layout.recompute = {start.shape->for_memory ? Recompute::Full : Recompute::None};
  layout.recompute.resize(layout.stages(), layout.recompute.front());
  ++starts_;
  const int64_t before = effort_;
  const std::optional<Candidate> found = attempt(trial, to_beat);
  efforts_[kStart] += effort_ - before;
  if (found) {
    trial.observe(Regression::kTimetable, log_score(layout, found->seconds) - trial.start.expected);
    trial.observe(Regression::kFullness, log_of(found->fullness) - trial.start.fullness);
    return;
  }
  // Its cuts are too uneven, and would be with more micro-batches in flight.
  const double least = trials_.back().start.least;
  for (Start& other : starts) {
    if (other.order == trial.start.order && other.vocab == layout.vocab && other.in_flight > layout.in_flight)
      other.least = std::max(other.least, least);
  }
  if (least - trial.start.expected > trial.belief(Regression::kTimetable).mean)
    trial.observe(Regression::kTimetable, least - trial.start.expected);
}

// Makes its timetable, and queues what follows from that. If its cuts rule it out, it goes back to the end of the line.
std::optional<Candidate> Search::attempt(Trial trial, double to_beat) {
  const Layout& layout = trial.layout;
  const int64_t layers = work_.model.layers();
  effort_ +=
      300 * layers * layout.stages() + 50 * layers * layers + (layout.spreads_head() ? 20'000 * layout.pipeline() : 0);
  const Arrangement arrangement = arrange(layout, costs_);
  const double least =
      log_score(layout, std::ranges::max(arrangement.loads()) * arrangement.cluster.paced_micro_batches());
  trial.start.least = trial.shape->for_memory ? least : std::max(trial.start.least, least);
  if (trial.start.least >= to_beat - kLeastGain) {
    trials_.push_back(std::move(trial));
    return std::nullopt;
  }
  const Timetable timetable =
      make_timetable(arrangement, work_, trial.is_whole ? INT32_MAX : std::max(32, 4 * layout.in_flight));
  effort_ += 80 * std::ssize(timetable.events);
  Candidate found{arrangement.layout, timetable.seconds};
  const std::vector<double> excess = excess_bytes(arrangement, timetable, trial.unseen_bytes, found);
  if (trial.candidate != nullptr) *trial.candidate = found;
  const bool may_recompute = found.fullness + trial.shortfall() > 1 && request_.recompute.empty() &&
                             queue_recomputation(trial, arrangement, timetable, excess);
  if ((may_recompute && !found.fits) || has_idle_chunks(layout, request_, work_)) return found;
  if (trial.candidate == nullptr) trial.candidate = &found_.emplace_back(found);
  trial.start.expected = log_of(score(found));
  trial.is_whole = true;
  if (timetable.is_whole) trial.bytes = timetable.bytes;
  trials_.push_back(std::move(trial));
  return found;
}

// Returns whether there is any more to be had.
bool Search::queue_recomputation(const Trial& trial, const Arrangement& arrangement, const Timetable& timetable,
                                 std::vector<double> excess) {
  const Layout& layout = trial.layout;
  // New cuts move layers to the ranks that had room. A growing margin keeps that from going on for long.
  const double margin = trial.shortfall() + 0.03 * std::max(0, trial.rounds - 1);
  for (size_t rank = 0; rank < excess.size(); ++rank) excess[rank] += margin * arrangement.cluster.memory[rank];
  const std::vector<Recomputation> options = more_recomputation(arrangement, timetable, excess, costs_);
  for (const auto& [levels, slowdown, fullness] : options) {
    if (!queued_.emplace(trial.shape->number, layout.schedule, layout.vocab, layout.in_flight, levels).second) continue;
    Trial& more = trials_.emplace_back(
        Trial{trial.shape, trial.start, layout, trial.rounds + 1, trial.is_whole, trial.unseen_bytes});
    more.layout.recompute = levels;
    more.start.expected =
        log_score(layout, timetable.seconds * slowdown) + kOverfullPower * std::log(std::max(1.0, fullness - margin));
  }
  return !options.empty();
}

void Search::corrected(const std::vector<double>& bytes, int64_t effort) {
  const int64_t before = std::exchange(effort_, effort_ + effort);
  const Candidate& candidate = *given_.candidate;
  ++simulations_;
  if (best_ == nullptr || score(candidate) < score(*best_)) {
    best_ = &candidate;
    best_shape_ = given_.shape;
  }
  given_.observe(Regression::kSimulation, log_of(candidate.seconds) - log_of(estimate_.seconds));
  if (!bytes.empty() && given_.unseen_bytes.empty())
    given_.observe(Regression::kMemory,
                   log_of(candidate.fullness / estimate_.fullness) - usual_shortfall(candidate.layout));
  if (estimate_.fits && !candidate.fits) {
    Trial again{given_.shape, given_.start, given_.layout, 0, true, bytes};
    for (size_t rank = 0; rank < bytes.size(); ++rank) again.unseen_bytes[rank] += 1 - given_.bytes[rank];
    attempt(std::move(again), INFINITY);
  }
  efforts_[kCheck] += effort_ - before;
}

// The best of each of the best groupings, and then other schedules.
std::vector<Candidate> Search::rivals() {
  for (Shape& shape : shapes_) shape.looked_at = -INFINITY;
  for (const double most = spent() + 0.015; spent() < most;) {
    std::map<Grouping, double> scores;
    for (const Candidate& found : found_) {
      double& least = scores.try_emplace(grouping_of(found.layout), INFINITY).first->second;
      least = std::min(least, log_of(score(found)));
    }
    std::vector<double> ranked = transformed(scores, [](const auto& entry) { return entry.second; });
    ranked.resize(std::max(ranked.size(), kGroupingsShown), INFINITY);
    std::ranges::sort(ranked);
    const double to_beat = ranked[kGroupingsShown - 1];
    const auto is_new = [&](const Shape& shape) { return !scores.contains(grouping_of(shape.layout())); };
    const Pick start = best_start(kSober, to_beat, to_beat, is_new);
    const Pick trial = best_trial(kSober, to_beat, std::min(to_beat, start.hope + 0.1),
                                  [&](const Trial& one) { return is_new(*one.shape); });
    if (trial.shape == nullptr && start.shape == nullptr) break;
    if (trial.shape != nullptr) {
      attempt(take(trial), INFINITY);
    } else {
      begin(start, INFINITY);
    }
  }
  for (const Trial& trial : trials_) {
    if (trial.candidate != nullptr) trial.candidate->seconds *= std::exp(trial.belief(Regression::kSimulation).mean);
  }
  std::vector<const Candidate*> ranked = transformed(found_, [](const Candidate& found) { return &found; });
  std::ranges::stable_sort(ranked, {}, [](const Candidate* found) { return score(*found); });
  std::vector chosen{*best_};
  for (const size_t count : {kGroupingsShown, kCandidatesShown}) {
    for (const Candidate* found : ranked) {
      const Layout& layout = found->layout;
      const auto is_like = [&](const Candidate& other) {
        return grouping_of(other.layout) == grouping_of(layout) &&
               (count == kGroupingsShown ||
                (other.layout.schedule == layout.schedule && other.layout.vocab == layout.vocab));
      };
      if (chosen.size() < count && std::ranges::none_of(chosen, is_like)) chosen.push_back(*found);
    }
  }
  return {chosen.begin() + 1, chosen.end()};
}

}  // namespace cinch::parallel
