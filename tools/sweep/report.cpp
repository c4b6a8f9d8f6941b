#include <cmath>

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
CINCH_TO_JSON(Family::Point, configuration, flops, mean_width, loss)
CINCH_TO_JSON(Family::Match, loss, flops, flops_ratio, mean_width_ratio, extrapolated)

namespace {

using io::Json;
using Row = std::vector<std::string>;

constexpr int kResultsFormat = 1;

Json only_if(bool is_known, Json value) { return is_known ? std::move(value) : Json(); }

Json run_json(const Sweep& sweep, const SweepRun& run) {
  const Outcome& outcome = run.outcome;
  return {{"name", run.name},
          {"folder", "runs/" + run.name},
          {"rate", run.rate},
          {"seed", run.seed},
          {"state", name_of(outcome.state)},
          {"step", outcome.step},
          {"steps", run.steps},
          {"loss", only_if(outcome.state == RunState::Done, sweep.loss_of(run))},
          {"seconds", only_if(outcome.step > 0, outcome.seconds)},
          {"peak_memory_bytes", only_if(outcome.step > 0, outcome.peak_memory_bytes)},
          {"message", only_if(!outcome.message.empty(), outcome.message)}};
}

Json configuration_json(const Sweep& sweep, const Standing& standing) {
  const Configuration& configuration = standing.configuration;
  Json values = Json::object();
  for (const SweepAxis& axis : sweep.axes) {
    if (configuration.values.contains(axis.name)) values[axis.name] = configuration.values.at(axis.name);
  }
  const auto run_at = [&](size_t index) { return run_json(sweep, configuration.runs[index]); };
  const AtLearningRate& best = standing.best;
  return {{"name", configuration.name},
          {"values", std::move(values)},
          {"layers", configuration.layers},
          {"width", configuration.width},
          {"mean_width", configuration.mean_width},
          {"parameters", configuration.parameters},
          {"backbone_parameters", configuration.backbone_parameters},
          {"tokens", configuration.tokens},
          {"flops", configuration.flops},
          {"planned_seconds", configuration.runs.front().planned_seconds},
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

std::string fixed(double value) { return std::isnan(value) ? "-" : fmt::format("{:.4f}", value); }
std::string percent(double value) { return std::isnan(value) ? "-" : fmt::format("{:.1f}%", 100 * value); }
std::string as_time(double seconds) { return seconds < 60 ? fmt::format("{:.2f}s", seconds) : as_duration(seconds); }
std::string as_hours(double hours) {
  return hours >= 100 ? with_commas(std::llround(hours)) : fmt::format("{:.3g}", hours);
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
  const Json json = {{"cinch_sweep_format", kResultsFormat},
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
                     {"warnings", results.warnings}};
  return json.dump(2, ' ', false, Json::error_handler_t::replace) + "\n";
}

std::string results_text(const Sweep& sweep) {
  const SweepResults results = results_of(sweep);
  std::vector<Row> rows{
      row_of(sweep, nullptr,
             {"parameters", "best lr", sweep.metric, "std", "seeds", "time", "peak memory", "KV cache", "ended"})};
  int64_t diverged = 0;
  for (const Standing& standing : results.standings) {
    const Configuration& configuration = standing.configuration;
    int64_t ended = 0;
    for (const size_t index : standing.wanted) {
      ended += configuration.runs[index].outcome.has_ended() ? 1 : 0;
      diverged += configuration.runs[index].outcome.state == RunState::Diverged ? 1 : 0;
    }
    const AtLearningRate& best = standing.best;
    const auto shown = [&](const std::string& text) { return standing.has_best() ? text : "-"; };
    rows.push_back(row_of(
        sweep, &configuration,
        {with_commas(configuration.parameters), shown(fmt::format("{}{}", best.rate, standing.edge.empty() ? "" : "!")),
         fixed(best.loss), fixed(best.standard_deviation), std::to_string(best.seeds), shown(as_time(best.seconds)),
         shown(as_bytes(best.peak_memory_bytes)), as_bytes(configuration.kv_bytes),
         fmt::format("{}/{}", ended, standing.runs())}));
  }
  std::string text = table(rows, sweep.axes.size());
  text += fmt::format("\n{}: {} done, {} diverged, {} left\n", counted(results.runs, "run"),
                      results.runs - results.runs_left - diverged, diverged, results.runs_left);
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
  return fmt::format("{}\n{}, each on {} ({}): {} {}-hours of planned steps{}\n", table(rows, sweep.axes.size()),
                     counted(results.runs, "run"), counted(sweep.ranks, "rank"), printable(sweep.machine),
                     as_hours(results.rank_hours), sweep.device == "cpu" ? "rank" : "GPU", left);
}

std::string outcome_text(const Sweep& sweep, const SweepRun& run) {
  const Outcome& outcome = run.outcome;
  if (outcome.state == RunState::Done)
    return fmt::format("{}: done, with {} {:.4f}", run.name, sweep.metric, sweep.loss_of(run));
  if (outcome.message.empty()) return fmt::format("{}: stopped after step {} of {}", run.name, outcome.step, run.steps);
  return fmt::format("{}: {}: {}", run.name, name_of(outcome.state), outcome.message);
}

void write_results(const Sweep& sweep) {
  io::write_atomically(sweep.folder / "results.json", results_json(sweep), io::Writers::Many);
}

}  // namespace cinch::tools
