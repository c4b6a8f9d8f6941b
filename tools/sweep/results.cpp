#include "tools/sweep/results.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <set>

#include <map>
#include "core/error.h"
#include "core/median.h"
#include "core/text.h"
#include "core/transformed.h"

namespace cinch::tools {
namespace {

using Values = std::vector<double>;

double mean_of(const Values& values) {
  return std::accumulate(values.begin(), values.end(), 0.0) / static_cast<double>(values.size());
}

// The covariance, times the number of values.
double comoment(const Values& x, const Values& y) {
  const double mean_x = mean_of(x);
  const double mean_y = mean_of(y);
  double sum = 0;
  for (size_t i = 0; i < x.size(); ++i) sum += (x[i] - mean_x) * (y[i] - mean_y);
  return sum;
}

AtLearningRate at_learning_rate(const Sweep& sweep, const Configuration& configuration, double rate, bool tuning_only) {
  AtLearningRate result;
  result.rate = rate;
  Values losses;
  Values seconds;
  for (const SweepRun& run : configuration.runs) {
    if (run.rate != rate || (tuning_only && !run.tunes())) continue;
    result.diverged += run.outcome.state == RunState::Diverged ? 1 : 0;
    if (run.outcome.state != RunState::Done) continue;
    losses.push_back(sweep.loss_of(run));
    seconds.push_back(run.outcome.seconds);
    result.peak_memory_bytes = std::max(result.peak_memory_bytes, run.outcome.peak_memory_bytes);
  }
  if (losses.empty()) return result;
  result.seeds = std::ssize(losses);
  result.loss = mean_of(losses);
  result.least = std::ranges::min(losses);
  result.most = std::ranges::max(losses);
  result.seconds = mean_of(seconds);
  if (result.seeds > 1)
    result.standard_deviation = std::sqrt(comoment(losses, losses) / static_cast<double>(result.seeds - 1));
  return result;
}

// Least squares on the logarithms. Not known unless the sizes differ, and all values are positive.
PowerLaw fit(const Family& family, double Family::Point::*size) {
  const Values x = transformed(family.points, [&](const Family::Point& point) { return std::log(point.*size); });
  const Values y = transformed(family.points, [](const Family::Point& point) { return std::log(point.loss); });
  if (std::ranges::adjacent_find(x, std::not_equal_to()) == x.end()) return {};
  const double exponent = comoment(x, y) / comoment(x, x);
  const double scale = std::exp(mean_of(y) - exponent * mean_of(x));
  if (!std::isnormal(scale)) return {};
  return {scale, exponent, comoment(y, y) > 0 ? exponent * comoment(x, y) / comoment(y, y) : 1};
}

// The size at which a falling curve reaches a loss.
double size_for(const PowerLaw& law, double loss) {
  const double size = std::pow(loss / law.scale, 1 / law.exponent);
  return law.exponent < 0 && std::isnormal(size) ? size : NAN;
}

std::vector<Family> fit_families(const Sweep& sweep, const std::vector<Standing>& standings) {
  std::vector<Family> families;
  const auto named = [&](const std::string& name) { return std::ranges::find(families, name, &Family::name); };
  for (const Standing& standing : standings) {
    const Configuration& one = standing.configuration;
    if (named(one.family) == families.end()) families.push_back({one.family});
    if (standing.has_best())
      named(one.family)->points.push_back({one.name, one.flops, one.mean_width, standing.best.loss});
  }
  for (Family& family : families) {
    std::ranges::sort(family.points, {}, &Family::Point::flops);
    family.law = fit(family, &Family::Point::flops);
  }
  const auto baseline = named(sweep.baseline);
  if (baseline == families.end() || baseline->points.empty()) return families;
  for (Family& family : families) {
    if (family.name != sweep.baseline) family.match = match(family, *baseline);
  }
  return families;
}

void add_warnings(const Standing& standing, std::vector<std::string>& warnings) {
  const auto warn = [&](const std::string& text) { warnings.push_back(standing.configuration.name + ": " + text); };
  if (!standing.edge.empty()) {
    warn(fmt::format("the best learning rate, {}, is the {} of the grid; add a {} one", standing.best.rate,
                     standing.edge, standing.edge == "lowest" ? "lower" : "higher"));
  }
  if (standing.survival.is_stopped ? std::isinf(standing.stopped_at().loss) : standing.tuned && !standing.has_best())
    warn("it diverged at every learning rate; add a lower one");
  if (standing.best.diverged > 0) {
    warn(fmt::format("at the best learning rate, the loss leaves out {} that diverged",
                     counted(standing.best.diverged, "seed")));
  }
  for (const size_t index : standing.wanted) {
    const SweepRun& run = standing.configuration.runs[index];
    if (run.outcome.state != RunState::Failed) continue;
    warnings.push_back(fmt::format("runs/{} failed: {}", run.name, run.outcome.message));
  }
}

// One for each kind.
void add_warnings_of_runs(const Sweep& sweep, std::vector<std::string>& warnings) {
  struct Kind {
    std::string first;
    int64_t runs = 0;
  };
  std::map<std::string, Kind> kinds;
  for (const Configuration& configuration : sweep.configurations) {
    for (const SweepRun& run : configuration.runs) {
      for (const auto& [key, warning] : run.outcome.warnings) {
        Kind& kind = kinds[key];
        if (kind.runs++ == 0) kind.first = fmt::format("runs/{}: {}", run.name, warning);
      }
    }
  }
  for (const auto& [key, kind] : kinds) {
    warnings.push_back(kind.first +
                       (kind.runs > 1 ? fmt::format(" (and in {})", counted(kind.runs - 1, "more run")) : ""));
  }
}

// Over all stages, as likely as each is.
double expected_steps(const SweepRun& run, const Survival& survival) {
  double steps = 0;
  int64_t before = 0;
  for (size_t rung = 0; rung < run.rungs.size(); ++rung) {
    steps += survival.chances[rung] * static_cast<double>(run.rungs[rung] - before);
    before = run.rungs[rung];
  }
  return steps + survival.chances.back() * static_cast<double>(run.steps - before);
}

void add_hours(const Sweep& sweep, SweepResults& results) {
  double runs = 0;
  double runs_left = 0;
  const auto add = [&](const Standing& standing, const SweepRun& run, const Outcome& outcome) {
    const double hours = run.planned_step_seconds() * sweep.ranks / 3600;  // Of a step.
    const double chance = run.rungs.empty() ? standing.survival.chances.back() : 1;
    const double steps = expected_steps(run, standing.survival);
    runs += chance;
    results.rank_hours += hours * steps;
    results.rank_hours_spent += hours * static_cast<double>(outcome.step);
    results.full_rank_hours += hours * static_cast<double>(outcome.has_ended() ? outcome.step : run.steps);
    if (outcome.has_ended() || standing.survival.is_stopped) return;
    runs_left += chance;
    results.rank_hours_left += hours * std::max(0.0, steps - static_cast<double>(outcome.step));
  };
  for (const Standing& standing : results.standings) {
    const std::vector<SweepRun>& own = standing.configuration.runs;
    for (const size_t index : standing.wanted) add(standing, own[index], own[index].outcome);
    for (const size_t index : standing.waiting) add(standing, own[index], {});
  }
  results.runs = std::llround(runs);
  results.runs_left = std::llround(runs_left);
}

// Nothing is claimed before all runs are in, or of a mean that leaves out a seed that diverged.
Comparison compare_standings(const Standing& own, const Standing& other) {
  const auto is_sound = [](const Standing& one) { return one.is_finished() && one.best.diverged == 0; };
  Comparison comparison = compare(own.best, other.best);
  if (!is_sound(own) || !is_sound(other)) comparison.margin = NAN;
  return comparison;
}

void add_comparisons(const Sweep& sweep, SweepResults& results) {
  const std::vector<const Configuration*> baselines = baselines_of(sweep);
  std::vector<const Standing*> finished;
  for (size_t index = 0; index < baselines.size(); ++index) {
    Standing& standing = results.standings[index];
    if (standing.is_finished() && standing.has_best()) finished.push_back(&standing);
    if (baselines[index] == nullptr) continue;
    standing.baseline = &results.standings[baselines[index] - sweep.configurations.data()];
    if (standing.baseline != &standing) standing.comparison = compare_standings(standing, *standing.baseline);
  }
  if (!sweep.baseline_values.empty() || !sweep.along.empty() || finished.size() < 2) return;
  std::ranges::stable_sort(finished, {}, [](const Standing* one) { return one->best.loss; });
  results.lead = {finished[0]->configuration.name, finished[1]->configuration.name,
                  compare_standings(*finished[0], *finished[1])};
}

Standing standing_of(const Sweep& sweep, const Configuration& configuration, Survival survival) {
  Standing standing{configuration, std::move(survival)};
  std::set<double> rates;
  for (const SweepRun& run : configuration.runs) {
    if (!run.tunes()) continue;
    rates.insert(run.rate);
    standing.tuned = standing.tuned && run.outcome.has_ended();
  }
  standing.rates = transformed(rates, [&](double rate) { return at_learning_rate(sweep, configuration, rate, true); });
  // A learning rate must not gain by a seed that diverged.
  const auto best =
      std::ranges::min_element(standing.rates, {}, [](const auto& at) { return std::pair(-at.seeds, at.loss); });
  if (best != standing.rates.end() && best->seeds > 0) {
    standing.best = at_learning_rate(sweep, configuration, best->rate, false);
  }
  if (standing.has_best() && standing.tuned && rates.size() > 1) {
    standing.edge = best->rate == *rates.begin() ? "lowest" : best->rate == *rates.rbegin() ? "highest" : "";
  }
  std::set<std::string> open_tasks;
  Values step_seconds;
  for (size_t index = 0; index < configuration.runs.size(); ++index) {
    const SweepRun& run = configuration.runs[index];
    const bool is_chosen = run.tunes() || (standing.tuned && run.rate == standing.best.rate);
    if (!run.rungs.empty() || (is_chosen && standing.survival.goes_to_the_end())) {
      standing.wanted.push_back(index);
      // Arithmetic on what is not finite takes another time.
      if (run.outcome.step_seconds > 0 && run.outcome.state != RunState::Diverged)
        step_seconds.push_back(run.outcome.step_seconds);
    } else if ((is_chosen || !standing.tuned) && open_tasks.insert(run.task).second) {
      standing.waiting.push_back(index);
    }
  }
  standing.step_seconds = median_of(std::move(step_seconds));
  return standing;
}

}  // namespace

bool Standing::is_finished() const {
  return waiting.empty() &&
         std::ranges::all_of(wanted, [&](size_t index) { return configuration.runs[index].outcome.has_ended(); });
}

double Standing::baseline_loss_at_stop() const {
  const bool is_there = baseline != nullptr && survival.stage < baseline->survival.rungs.size();
  return is_there ? baseline->survival.rungs[survival.stage].loss : NAN;
}

std::vector<Standing> standings_of(const Sweep& sweep) {
  std::vector<Standing> standings;
  for (Survival& survival : halve(sweep)) {
    standings.push_back(standing_of(sweep, sweep.configurations[standings.size()], std::move(survival)));
  }
  return standings;
}

std::optional<Family::Match> match(const Family& family, const Family& baseline) {
  const Family::Point& largest = baseline.points.back();
  // At that one's loss: the family's size, and its share of the baseline's.
  const auto reach = [&](double Family::Point::*size) {
    const double own = size_for(fit(family, size), largest.loss);
    const double theirs = baseline.points.size() > 1 ? size_for(fit(baseline, size), largest.loss) : largest.*size;
    return std::pair(own, own / theirs);
  };
  const auto [flops, flops_ratio] = reach(&Family::Point::flops);
  if (std::isnan(flops_ratio)) return std::nullopt;
  return Family::Match{.loss = largest.loss,
                       .flops = flops,
                       .flops_ratio = flops_ratio,
                       .mean_width_ratio = reach(&Family::Point::mean_width).second,
                       .extrapolated = flops < family.points.front().flops || flops > family.points.back().flops};
}

SweepResults results_of(const Sweep& sweep) {
  SweepResults results{standings_of(sweep)};
  add_hours(sweep, results);
  add_comparisons(sweep, results);
  for (const Standing& standing : results.standings) add_warnings(standing, results.warnings);
  add_warnings_of_runs(sweep, results.warnings);
  if (!sweep.along.empty()) results.families = fit_families(sweep, results.standings);
  for (const Family& family : results.families) {
    if (!(family.law.exponent >= 0)) continue;
    results.warnings.push_back(family.name + ": the loss does not fall with compute, so the fit says nothing");
  }
  if (!sweep.left_out.empty()) {
    results.warnings.push_back(fmt::format(
        "the table leaves out {} of an earlier grid, such as runs/{}; with those values on the axes again, they are "
        "back without training",
        counted(std::ssize(sweep.left_out), "run"), printable(sweep.left_out.front())));
  }
  return results;
}

}  // namespace cinch::tools
