#include "tools/sweep/halving.h"

#include <algorithm>
#include <map>

#include "core/error.h"
#include "core/text.h"
#include "tools/sweep/baseline.h"

namespace cinch::tools {
namespace {

// Indices of configurations.
using Field = std::vector<size_t>;

// The configurations that are ranked against each other, by their baseline, which is among them unless it is null.
std::map<const Configuration*, Field> fields_of(const Sweep& sweep) {
  std::map<const Configuration*, Field> fields;
  const std::vector<const Configuration*> baselines = baselines_of(sweep);
  for (size_t index = 0; index < baselines.size(); ++index) fields[baselines[index]].push_back(index);
  return fields;
}

// At equal shares of each run's steps, after the longest warm-up.
void place_rungs_of(const Sweep& sweep, const std::vector<SweepRun*>& runs) {
  const auto warm_share = [](const SweepRun* run) { return static_cast<double>(run->warm_after) / run->steps; };
  const SweepRun& slowest = **std::ranges::max_element(runs, {}, warm_share);
  std::vector<double> shares{warm_share(&slowest)};
  for (int64_t left = sweep.halving.rungs; left >= 0; --left) {
    shares.push_back(std::lerp(shares.front(), 1.0, std::pow(sweep.halving.keep, left)));
  }
  double least_gap = 1;
  for (size_t i = 1; i < shares.size(); ++i) least_gap = std::min(least_gap, shares[i] - shares[i - 1]);
  // A run that pauses where it validates anyway keeps all its validations.
  const int64_t every = slowest.valid_every;
  const auto is_alike = [&](const SweepRun* run) { return run->steps == slowest.steps && run->valid_every == every; };
  const bool rounds = sweep.metric == "valid_loss" && every > 0 && every <= least_gap * slowest.steps &&
                      std::ranges::all_of(runs, is_alike);
  const int64_t unit = rounds ? every : 1;
  for (SweepRun* run : runs) {
    int64_t before = run->warm_after;
    for (size_t rung = 0; rung < run->rungs.size(); ++rung) {
      const int64_t step = unit * std::llround(shares[rung + 1] * run->steps / unit);
      if (step <= before || step >= run->steps) {
        throw InputError(
            "sweep.halving: the {} of the run {} leave no room for {} after step {}, where the warm-up ends; raise "
            "train.steps, shorten the warm-up, or lower sweep.halving.rungs",
            counted(run->steps, "step"), run->name, counted(sweep.halving.rungs, "rung"),
            std::llround(shares.front() * run->steps));
      }
      before = run->rungs[rung] = step;
    }
  }
}

// What a configuration's runs say of it at a rung.
struct Showing {
  AtRung best{.loss = INFINITY};
  bool is_due = false;      // A run is yet to get there.
  bool has_failed = false;  // A run did so on its way there.
  bool is_past = false;     // A run has been trained beyond it.

  bool is_whole() const { return !is_due && !has_failed; }
  // No steps are thrown away, and nothing is stopped without evidence.
  bool goes_on_anyway() const { return is_past || (is_whole() && std::isnan(best.loss)); }
};

Showing showing_of(const Configuration& configuration, size_t rung) {
  Showing showing;
  bool is_measured = true;
  for (const SweepRun& run : configuration.runs) {
    const Outcome& outcome = run.outcome;
    showing.is_past = showing.is_past || outcome.state == RunState::Done;
    if (run.rungs.empty()) continue;
    showing.is_past = showing.is_past || outcome.secured_step > run.rungs[rung];
    if (showing.best.step == 0) showing.best.step = run.rungs[rung];
    if (rung < outcome.rung_losses.size()) {
      const double loss = outcome.rung_losses[rung];
      is_measured = is_measured && !std::isnan(loss);
      if (loss < showing.best.loss) showing.best = {run.rungs[rung], run.rate, loss};
    } else if (!outcome.has_ended()) {
      (outcome.state == RunState::Failed ? showing.has_failed : showing.is_due) = true;
    }
  }
  if (!is_measured || showing.best.step == 0) showing.best = {showing.best.step};
  return showing;
}

// Takes the configurations of one baseline from rung to rung.
class Race {
 public:
  Race(const Sweep& sweep, const Configuration* baseline, const Field& field, std::vector<Survival>& survivals)
      : sweep_(sweep), survivals_(survivals), fewest_(baseline == nullptr ? 2 : 1) {
    for (const size_t index : field) {
      if (&sweep.configurations[index] != baseline) {
        field_.push_back(index);
      } else {
        survivals[index].stage = sweep.halving.rungs;
        std::ranges::fill(survivals[index].chances, 1);
      }
    }
  }

  void pass(size_t rung) {
    std::map<size_t, Showing> showings;
    for (const size_t index : field_) showings[index] = showing_of(sweep_.configurations[index], rung);
    // It holds up nothing, and is ranked once it gets there.
    std::erase_if(field_, [&](size_t index) { return showings[index].has_failed && !showings[index].is_past; });
    is_open_ = is_open_ || std::ranges::any_of(field_, [&](size_t index) { return showings[index].is_due; });
    is_open_ ? estimate(rung, showings) : decide(rung, showings);
  }

 private:
  // Two reach the end, so that there is something to compare.
  double places_for(double count) const { return std::max(fewest_, std::ceil(count * sweep_.halving.keep - 1e-9)); }

  void promote(size_t index, size_t rung) {
    Survival& survival = survivals_[index];
    if (survival.stage == rung) ++survival.stage;
    survival.chances[rung + 1] = survival.chances[rung];
  }

  void decide(size_t rung, const std::map<size_t, Showing>& showings) {
    const auto loss_of = [&](size_t index) { return showings.at(index).best.loss; };
    Field ranked = field_;
    std::erase_if(ranked, [&](size_t index) { return std::isnan(loss_of(index)); });
    std::ranges::stable_sort(ranked, {}, loss_of);
    ranked.resize(std::min(ranked.size(), static_cast<size_t>(places_for(ranked.size()))));
    for (const size_t index : field_) {
      const bool has_place = std::isfinite(loss_of(index)) && std::ranges::count(ranked, index) > 0;
      survivals_[index].is_stopped = !has_place && !showings.at(index).goes_on_anyway();
      if (!survivals_[index].is_stopped) promote(index, rung);
    }
    std::erase_if(field_, [&](size_t index) { return survivals_[index].is_stopped; });
  }

  void estimate(size_t rung, const std::map<size_t, Showing>& showings) {
    double sure = 0;
    double unsure = 0;
    for (const size_t index : field_) {
      (showings.at(index).goes_on_anyway() ? sure : unsure) += survivals_[index].chances[rung];
    }
    const double chance = unsure > 0 ? std::clamp((places_for(sure + unsure) - sure) / unsure, 0.0, 1.0) : 0;
    for (const size_t index : field_) {
      if (showings.at(index).goes_on_anyway()) {
        promote(index, rung);
      } else {
        survivals_[index].chances[rung + 1] = survivals_[index].chances[rung] * chance;
      }
    }
  }

  const Sweep& sweep_;
  std::vector<Survival>& survivals_;
  double fewest_;
  Field field_;           // Those that may still be stopped.
  bool is_open_ = false;  // A rung is undecided, and so are all after it.
};

}  // namespace

void place_rungs(Sweep& sweep) {
  for (const auto& [baseline, field] : fields_of(sweep)) {
    std::vector<SweepRun*> runs;
    for (const size_t index : field) {
      for (SweepRun& run : sweep.configurations[index].runs) {
        if (!run.rungs.empty()) runs.push_back(&run);
      }
    }
    if (!runs.empty()) place_rungs_of(sweep, runs);
  }
}

std::vector<Survival> halve(const Sweep& sweep) {
  const auto rungs = static_cast<size_t>(sweep.halving.rungs);
  std::vector<Survival> survivals;
  for (const Configuration& configuration : sweep.configurations) {
    Survival& survival = survivals.emplace_back(Survival{.chances = {1}});
    survival.chances.resize(rungs + 1);
    for (size_t rung = 0; rung < rungs; ++rung) {
      const Showing showing = showing_of(configuration, rung);
      if (!showing.is_whole()) break;
      survival.rungs.push_back(showing.best);
    }
  }
  for (const auto& [baseline, field] : fields_of(sweep)) {
    Race race(sweep, baseline, field, survivals);
    for (size_t rung = 0; rung < rungs; ++rung) race.pass(rung);
  }
  return survivals;
}

void expect_again(SweepRun& run) {
  if (run.rungs.empty() || run.outcome.state != RunState::Failed) return;
  run.outcome.state = RunState::Unfinished;
  run.outcome.message.clear();
}

}  // namespace cinch::tools
