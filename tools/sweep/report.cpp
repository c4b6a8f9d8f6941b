#include <algorithm>
#include <cmath>
#include <set>

#include "core/error.h"
#include "core/table.h"
#include "core/text.h"
#include "core/transformed.h"
#include "io/file/atomic_output.h"
#include "io/file/json.h"
#include "tools/sweep/results.h"

namespace cinch::tools {

CINCH_TO_JSON(SweepAxis, name, values)
CINCH_TO_JSON(AtLearningRate, rate, loss, seeds, diverged)
CINCH_TO_JSON(AtRung, step, rate, loss)
CINCH_TO_JSON(Family::Point, configuration, flops, mean_width, loss)
CINCH_TO_JSON(Family::Match, loss, flops, flops_ratio, mean_width_ratio, extrapolated)

namespace {

using io::Json;
using Row = std::vector<std::string>;

constexpr int kResultsFormat = 1;

Json only_if(bool is_known, Json value) { return is_known ? std::move(value) : Json(); }

Json run_json(const Sweep& sweep, const Standing& standing, const SweepRun& run) {
  const Outcome& outcome = run.outcome;
  return {{"name", run.name},
          {"folder", "runs/" + run.name},
          {"rate", run.rate},
          {"seed", run.seed},
          {"state", standing.has_stopped(run) ? "stopped" : name_of(outcome.state)},
          {"step", outcome.step},
          {"steps", run.steps},
          {"loss", only_if(outcome.state == RunState::Done, sweep.loss_of(run))},
          {"seconds", only_if(outcome.step > 0, outcome.seconds)},
          {"peak_memory_bytes", only_if(outcome.step > 0, outcome.peak_memory_bytes)},
          {"message", only_if(!outcome.message.empty(), outcome.message)}};
}

Json with_comparison(Json json, const Comparison& comparison) {
  json["difference"] = comparison.difference;
  json["margin"] = comparison.margin;
  json["verdict"] = only_if(!comparison.verdict().empty(), comparison.verdict());
  return json;
}

Json stop_json(const Standing& standing) {
  if (!standing.survival.is_stopped) return {};
  Json json = standing.stopped_at();
  json["baseline_loss"] = standing.baseline_loss_at_stop();
  return json;
}

Json configuration_json(const Sweep& sweep, const Standing& standing) {
  const Configuration& configuration = standing.configuration;
  Json values = Json::object();
  for (const SweepAxis& axis : sweep.axes) {
    if (configuration.values.contains(axis.name)) values[axis.name] = configuration.values.at(axis.name);
  }
  const auto run_at = [&](size_t index) { return run_json(sweep, standing, configuration.runs[index]); };
  const AtLearningRate& best = standing.best;
  return {
      {"name", configuration.name},
      {"values", std::move(values)},
      {"layers", configuration.layers},
      {"width", configuration.width},
      {"mean_width", configuration.mean_width},
      {"parameters", configuration.parameters},
      {"backbone_parameters", configuration.backbone_parameters},
      {"tokens", configuration.tokens},
      {"flops", configuration.flops},
      {"planned_seconds", configuration.runs.front().planned_seconds},
      {"planned_step_seconds", configuration.runs.front().planned_step_seconds()},
      {"step_seconds", standing.step_seconds},
      {"kv_values_per_token", configuration.kv_values_per_token},
      {"kv_bytes", configuration.kv_bytes},
      {"rate", best.rate},
      {"tuned", standing.tuned},
      {"edge", only_if(!standing.edge.empty(), standing.edge)},
      {"loss", best.loss},
      {"loss_std", best.standard_deviation},
      {"loss_min", best.least},
      {"loss_max", best.most},
      {"seeds", best.seeds},
      {"seconds", best.seconds},
      {"peak_memory_bytes", only_if(standing.has_best(), best.peak_memory_bytes)},
      {"comparison", standing.baseline == nullptr
                         ? Json()
                         : with_comparison({{"baseline", standing.baseline->configuration.name}}, standing.comparison)},
      {"rungs", standing.survival.rungs},
      {"stopped", stop_json(standing)},
      {"rates", standing.rates},
      {"runs", transformed(standing.wanted, run_at)}};
}

Json family_json(const Family& family) {
  return {{"name", family.name},       {"points", family.points},
          {"scale", family.law.scale}, {"exponent", family.law.exponent},
          {"r2", family.law.r2},       {"match", io::or_null(family.match)}};
}

// The first `names` columns are flush left, and the others flush right.
std::string table(const std::vector<Row>& rows, size_t names) {
  return as_table(rows, {static_cast<int64_t>(names), std::ssize(rows.front())});
}

// The axes' names, or with a configuration its values, and then the other cells.
Row row_of(const Sweep& sweep, const Configuration* configuration, const Row& cells) {
  Row row;
  for (const SweepAxis& axis : sweep.axes) {
    row.push_back(printable(configuration == nullptr                    ? axis.name
                            : configuration->values.contains(axis.name) ? configuration->values.at(axis.name)
                                                                        : "-"));
  }
  row.insert(row.end(), cells.begin(), cells.end());
  return row;
}

std::string fixed(double value) { return !std::isfinite(value) ? "-" : fmt::format("{:.4f}", value); }
std::string percent(double value) { return std::isnan(value) ? "-" : fmt::format("{:.1f}%", 100 * value); }
std::string as_time(double seconds) { return seconds < 60 ? fmt::format("{:.2f}s", seconds) : as_duration(seconds); }
std::string as_hours(double hours) {
  return hours >= 100 ? with_commas(std::llround(hours)) : fmt::format("{:.3g}", hours);
}

std::string as_step_time(double seconds) { return std::isnan(seconds) ? "-" : with_seconds(seconds); }

std::string lead_sentence(const Lead& lead) {
  const Comparison& comparison = lead.comparison;
  const std::string start = fmt::format("The best, {}, is {} below the runner-up, {}", lead.best,
                                        fixed(std::abs(comparison.difference)), lead.runner_up);
  if (comparison.verdict().empty()) {
    return fmt::format("{}; a verdict needs {} seeds of each, none of them diverged.", start, kFewestSeeds);
  }
  return fmt::format("{}, which {} the spread over seeds (a margin of {}).", start,
                     comparison.verdict() == "better" ? "clears" : "is within", fixed(comparison.margin));
}

// What the table and the report both say in words.
std::vector<std::string> summary_of(const Sweep& sweep, const SweepResults& results) {
  std::vector<std::string> sentences;
  if (sweep.halving.rungs > 0) {
    const auto stopped =
        std::ranges::count_if(results.standings, [](const auto& one) { return one.survival.is_stopped; });
    sentences.push_back(
        fmt::format("Halving has stopped {} of {}, and the sweep has spent {} of the full grid's compute{}.", stopped,
                    counted(std::ssize(results.standings), "configuration"), percent(results.spent_share()),
                    results.runs_left > 0 ? " so far" : ""));
  }
  if (results.lead) sentences.push_back(lead_sentence(*results.lead));
  if (!sweep.baseline_values.empty()) {
    sentences.push_back(
        fmt::format("A verdict needs {} seeds on both sides. Better or worse means that the difference from the "
                    "baseline exceeds the margin.",
                    kFewestSeeds));
  }
  if (!sweep.baseline_values.empty() || (results.lead && !results.lead->comparison.verdict().empty())) {
    sentences.emplace_back(
        "The margin is half of Welch's 95% confidence interval, and at least either side's standard deviation.");
  }
  return sentences;
}

Json halving_json(const Sweep& sweep, const SweepResults& results) {
  if (sweep.halving.rungs == 0) return {};
  return {{"rungs", sweep.halving.rungs},
          {"keep", sweep.halving.keep},
          {"full_rank_hours", results.full_rank_hours},
          {"share_planned", results.planned_share()},
          {"share_spent", results.spent_share()}};
}

std::string final_table(const Sweep& sweep, const SweepResults& results) {
  const bool compares = !sweep.baseline_values.empty();
  std::vector<Row> rows{row_of(sweep, nullptr,
                               {"parameters", "best lr", sweep.metric, "std", "seeds", "time", "planned step",
                                "measured step", "peak memory", "KV cache", "ended"})};
  if (compares) rows[0].insert(rows[0].end(), {"difference", "margin", "verdict"});
  for (const Standing& standing : results.standings) {
    if (standing.survival.is_stopped) continue;
    const Configuration& configuration = standing.configuration;
    const auto ended = std::ranges::count_if(
        standing.wanted, [&](size_t index) { return configuration.runs[index].outcome.has_ended(); });
    const AtLearningRate& best = standing.best;
    const auto shown = [&](const std::string& text) { return standing.has_best() ? text : "-"; };
    Row& row = rows.emplace_back(row_of(
        sweep, &configuration,
        {with_commas(configuration.parameters), shown(fmt::format("{}{}", best.rate, standing.edge.empty() ? "" : "!")),
         fixed(best.loss), fixed(best.standard_deviation), std::to_string(best.seeds), shown(as_time(best.seconds)),
         as_step_time(configuration.runs.front().planned_step_seconds()), as_step_time(standing.step_seconds),
         shown(as_bytes(best.peak_memory_bytes)), as_bytes(configuration.kv_bytes),
         fmt::format("{}/{}", ended, standing.runs())}));
    if (!compares) continue;
    const Comparison& comparison = standing.comparison;
    const std::string verdict = standing.baseline == &standing ? "baseline" : comparison.verdict();
    row.insert(row.end(), {std::isnan(comparison.difference) ? "-" : fmt::format("{:+.4f}", comparison.difference),
                           fixed(comparison.margin), verdict.empty() ? "-" : verdict});
  }
  return table(rows, sweep.axes.size());
}

// Apart from the others, as these losses are from before the end of the schedule.
std::string stopped_table(const Sweep& sweep, const SweepResults& results) {
  const bool compares = !sweep.baseline_values.empty();
  std::vector<Row> rows{row_of(
      sweep, nullptr,
      {"parameters", "stopped at", "best lr", sweep.metric + " there", "planned step", "measured step", "KV cache"})};
  if (compares) rows[0].insert(rows[0].end() - 3, "baseline there");
  for (const Standing& standing : results.standings) {
    if (!standing.survival.is_stopped) continue;
    const Configuration& configuration = standing.configuration;
    const AtRung& at = standing.stopped_at();
    Row& row = rows.emplace_back(row_of(sweep, &configuration,
                                        {with_commas(configuration.parameters), fmt::format("step {}", at.step),
                                         std::isnan(at.rate) ? "-" : fmt::format("{}", at.rate), fixed(at.loss),
                                         as_step_time(configuration.runs.front().planned_step_seconds()),
                                         as_step_time(standing.step_seconds), as_bytes(configuration.kv_bytes)}));
    if (compares) row.insert(row.end() - 3, fixed(standing.baseline_loss_at_stop()));
  }
  return rows.size() > 1 ? "\n" + table(rows, sweep.axes.size()) : "";
}

std::string counts_of_runs(const Sweep& sweep, const SweepResults& results) {
  int64_t diverged = 0;
  int64_t stopped = 0;
  for (const Standing& standing : results.standings) {
    for (const size_t index : standing.wanted) {
      const SweepRun& run = standing.configuration.runs[index];
      diverged += run.outcome.state == RunState::Diverged ? 1 : 0;
      stopped += standing.has_stopped(run) ? 1 : 0;
    }
  }
  return fmt::format("{}: {} done, {} diverged, {}{} left\n", counted(results.runs, "run"),
                     results.runs - results.runs_left - diverged - stopped, diverged,
                     sweep.halving.rungs > 0 ? fmt::format("{} stopped, ", stopped) : "", results.runs_left);
}

std::string halving_plan(const Sweep& sweep, const SweepResults& results) {
  if (sweep.halving.rungs == 0) return "";
  std::set<std::vector<int64_t>> steps;
  for (const Configuration& configuration : sweep.configurations) {
    for (const SweepRun& run : configuration.runs) {
      if (!run.rungs.empty()) steps.insert(run.rungs);
    }
  }
  return fmt::format("with halving at {}, that is {} of the full grid's {} hours\n",
                     steps.size() == 1 ? "the steps " + as_list(*steps.begin()) : counted(sweep.halving.rungs, "rung"),
                     percent(results.planned_share()), as_hours(results.full_rank_hours));
}

std::string fit_text(const Sweep& sweep, const std::vector<Family>& families) {
  std::vector<Row> rows{
      {"family", "sizes", "scale", "exponent", "r2", "FLOPs to match", "of its FLOPs", "of its width"}};
  std::string target;
  bool extrapolates = false;
  for (const Family& family : families) {
    Row& row = rows.emplace_back(rows.front().size(), "-");
    row[0] = printable(family.name);
    row[1] = std::to_string(family.points.size());
    if (family.name == sweep.baseline && !family.points.empty() && families.size() > 1) {
      target = fmt::format(", to match the loss {} of {}", fixed(family.points.back().loss),
                           printable(family.points.back().configuration));
    }
    if (std::isnan(family.law.scale)) continue;
    row[2] = fmt::format("{:.4g}", family.law.scale);
    row[3] = fixed(family.law.exponent);
    row[4] = fixed(family.law.r2);
    if (!family.match) continue;
    row[5] = fmt::format("{:.3e}{}", family.match->flops, family.match->extrapolated ? "*" : "");
    row[6] = percent(family.match->flops_ratio);
    row[7] = percent(family.match->mean_width_ratio);
    extrapolates = extrapolates || family.match->extrapolated;
  }
  return fmt::format("\nloss = scale * FLOPs ^ exponent{}\n{}{}", target, table(rows, 1),
                     extrapolates ? "* beyond the family's own sizes\n" : "");
}

}  // namespace

std::string results_json(const Sweep& sweep) {
  const SweepResults results = results_of(sweep);
  const auto row_json = [&](const Standing& standing) { return configuration_json(sweep, standing); };
  const Json fit = {
      {"along", sweep.along}, {"baseline", sweep.baseline}, {"families", transformed(results.families, family_json)}};
  const Json json = {
      {"cinch_sweep_format", kResultsFormat},
      {"name", sweep.name},
      {"metric", sweep.metric},
      {"seeds", sweep.seeds},
      {"axes", sweep.axes},
      {"planned",
       {{"device", sweep.device},
        {"machine", sweep.machine},
        {"ranks", sweep.ranks},
        {"runs", results.runs},
        {"runs_left", results.runs_left},
        {"rank_hours", results.rank_hours},
        {"rank_hours_left", results.rank_hours_left}}},
      {"configurations", transformed(results.standings, row_json)},
      {"fit", only_if(!sweep.along.empty(), fit)},
      {"halving", halving_json(sweep, results)},
      {"lead", !results.lead ? Json()
                             : with_comparison({{"best", results.lead->best}, {"runner_up", results.lead->runner_up}},
                                               results.lead->comparison)},
      {"summary", summary_of(sweep, results)},
      {"warnings", results.warnings}};
  return json.dump(2, ' ', false, Json::error_handler_t::replace) + "\n";
}

std::string results_text(const Sweep& sweep) {
  const SweepResults results = results_of(sweep);
  std::string text =
      final_table(sweep, results) + stopped_table(sweep, results) + "\n" + counts_of_runs(sweep, results);
  for (const std::string& sentence : summary_of(sweep, results)) text += sentence + "\n";
  if (!results.families.empty()) text += fit_text(sweep, results.families);
  if (!results.warnings.empty()) text += "\n";
  for (const std::string& warning : results.warnings) text += "warning: " + warning + "\n";
  return text;
}

std::string plan_table(const Sweep& sweep) {
  const SweepResults results = results_of(sweep);
  std::vector<Row> rows{
      row_of(sweep, nullptr, {"layers", "width", "parameters", "tokens", "FLOPs", "KV cache", "runs", "time of each"})};
  for (const Standing& standing : results.standings) {
    const Configuration& configuration = standing.configuration;
    rows.push_back(row_of(sweep, &configuration,
                          {std::to_string(configuration.layers), std::to_string(configuration.width),
                           with_commas(configuration.parameters), with_commas(configuration.tokens),
                           fmt::format("{:.3e}", configuration.flops), as_bytes(configuration.kv_bytes),
                           std::to_string(standing.runs()), as_time(configuration.runs.front().planned_seconds)}));
  }
  const std::string left = results.rank_hours_left < results.rank_hours
                               ? fmt::format("; {} and {} hours are left", counted(results.runs_left, "run"),
                                             as_hours(results.rank_hours_left))
                               : "";
  return fmt::format("{}\n{}, each on {} ({}): {} {}-hours of planned steps{}\n{}", table(rows, sweep.axes.size()),
                     counted(results.runs, "run"), counted(sweep.ranks, "rank"), printable(sweep.machine),
                     as_hours(results.rank_hours), sweep.device == "cpu" ? "rank" : "GPU", left,
                     halving_plan(sweep, results));
}

std::string outcome_text(const Sweep& sweep, const SweepRun& run, int64_t goal) {
  const Outcome& outcome = run.outcome;
  if (outcome.state == RunState::Done)
    return fmt::format("{}: done, with {} {:.4f}", run.name, sweep.metric, sweep.loss_of(run));
  if (run.has_paused_at(goal)) {
    return fmt::format("{}: paused after step {} of {}, with {} {}", run.name,
                       run.rungs[outcome.rung_losses.size() - 1], run.steps, sweep.metric,
                       fixed(outcome.rung_losses.back()));
  }
  if (outcome.message.empty()) return fmt::format("{}: stopped after step {} of {}", run.name, outcome.step, run.steps);
  return fmt::format("{}: {}: {}", run.name, name_of(outcome.state), outcome.message);
}

void write_results(const Sweep& sweep) {
  io::write_atomically(sweep.folder / "results.json", results_json(sweep), io::Writers::Many);
}

}  // namespace cinch::tools
