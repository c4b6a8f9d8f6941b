#include <algorithm>
#include <cmath>

#include "core/error.h"
#include "core/table.h"
#include "core/text.h"
#include "io/file/json.h"
#include "tools/sweep/results.h"

namespace cinch::tools {
namespace {

using io::Json;
using Row = std::vector<std::string>;

constexpr int kResultsFormat = 1;

Json known(const std::optional<double>& value) { return value ? Json(*value) : Json(); }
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

Json configuration_json(const Sweep& sweep, const Configuration& configuration, const Standing& standing) {
  Json values = Json::object();
  for (const SweepAxis& axis : sweep.axes) {
    if (configuration.values.contains(axis.name)) values[axis.name] = configuration.values.at(axis.name);
  }
  Json rates = Json::array();
  for (const AtRate& at : standing.rates) {
    rates.push_back({{"rate", at.rate}, {"loss", known(at.loss)}, {"seeds", at.seeds}, {"diverged", at.diverged}});
  }
  Json runs = Json::array();
  for (const size_t place : standing.wanted) runs.push_back(run_json(sweep, configuration.runs[place]));
  const AtRate best = standing.best.value_or(AtRate{});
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
          {"rate", only_if(best.seeds > 0, best.rate)},
          {"tuned", standing.tuned},
          {"edge", only_if(!standing.edge.empty(), standing.edge)},
          {"loss", known(best.loss)},
          {"loss_std", known(best.deviation)},
          {"loss_min", known(best.least)},
          {"loss_max", known(best.most)},
          {"seeds", best.seeds},
          {"seconds", only_if(best.seeds > 0, best.seconds)},
          {"peak_memory_bytes", only_if(best.seeds > 0, best.peak_memory_bytes)},
          {"rates", std::move(rates)},
          {"runs", std::move(runs)}};
}

Json family_json(const Family& family) {
  Json points = Json::array();
  for (const Family::Point& point : family.points) {
    points.push_back({{"configuration", point.configuration->name},
                      {"flops", point.configuration->flops},
                      {"mean_width", point.configuration->mean_width},
                      {"loss", point.loss}});
  }
  const PowerLaw law = family.law.value_or(PowerLaw{});
  const Family::Match match = family.match.value_or(Family::Match{});
  return {{"name", family.name},
          {"points", std::move(points)},
          {"scale", only_if(family.law.has_value(), law.scale)},
          {"exponent", only_if(family.law.has_value(), law.exponent)},
          {"r2", only_if(family.law.has_value(), law.r2)},
          {"match", only_if(family.match.has_value(), {{"loss", match.loss},
                                                       {"flops", match.flops},
                                                       {"flops_ratio", match.flops_ratio},
                                                       {"mean_width_ratio", known(match.mean_width_ratio)},
                                                       {"extrapolated", match.extrapolated}})}};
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

std::string fixed(const std::optional<double>& value) { return value ? fmt::format("{:.4f}", *value) : "-"; }
std::string percent(const std::optional<double>& value) { return value ? fmt::format("{:.1f}%", 100 * *value) : "-"; }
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
                           printable(family.points.back().configuration->name));
    }
    if (!family.law) continue;
    row[2] = fmt::format("{:.4g}", family.law->scale);
    row[3] = fixed(family.law->exponent);
    row[4] = fixed(family.law->r2);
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
  Json axes = Json::array();
  for (const SweepAxis& axis : sweep.axes) axes.push_back({{"name", axis.name}, {"values", axis.values}});
  Json configurations = Json::array();
  for (size_t i = 0; i < results.standings.size(); ++i) {
    configurations.push_back(configuration_json(sweep, sweep.configurations[i], results.standings[i]));
  }
  Json families = Json::array();
  for (const Family& family : results.families) families.push_back(family_json(family));
  const Json json = {{"cinch_sweep_format", kResultsFormat},
                     {"name", sweep.name},
                     {"metric", sweep.metric},
                     {"seeds", sweep.seeds},
                     {"axes", std::move(axes)},
                     {"planned",
                      {{"device", sweep.device},
                       {"machine", sweep.machine},
                       {"ranks", sweep.ranks},
                       {"runs", results.runs},
                       {"runs_left", results.runs_left},
                       {"rank_hours", results.rank_hours},
                       {"rank_hours_left", results.rank_hours_left}}},
                     {"configurations", std::move(configurations)},
                     {"fit", only_if(!sweep.along.empty(),
                                     {{"along", sweep.along}, {"baseline", sweep.baseline}, {"families", families}})},
                     {"warnings", results.warnings}};
  return json.dump(2, ' ', false, Json::error_handler_t::replace) + "\n";
}

std::string results_text(const Sweep& sweep) {
  const SweepResults results = results_of(sweep);
  std::vector<Row> rows{
      row_of(sweep, nullptr,
             {"parameters", "best lr", sweep.metric, "std", "seeds", "time", "peak memory", "KV cache", "ended"})};
  int64_t diverged = 0;
  for (size_t i = 0; i < results.standings.size(); ++i) {
    const Configuration& configuration = sweep.configurations[i];
    const Standing& standing = results.standings[i];
    int64_t ended = 0;
    for (const size_t place : standing.wanted) {
      ended += configuration.runs[place].outcome.has_ended() ? 1 : 0;
      diverged += configuration.runs[place].outcome.state == RunState::Diverged ? 1 : 0;
    }
    const AtRate best = standing.best.value_or(AtRate{});
    const auto shown = [&](const std::string& text) { return standing.best ? text : "-"; };
    rows.push_back(row_of(
        sweep, &configuration,
        {with_commas(configuration.parameters), shown(fmt::format("{}{}", best.rate, standing.edge.empty() ? "" : "!")),
         fixed(best.loss), fixed(best.deviation), std::to_string(best.seeds), shown(as_time(best.seconds)),
         shown(as_bytes(best.peak_memory_bytes)), as_bytes(configuration.kv_bytes),
         fmt::format("{}/{}", ended, standing.wanted.size() + standing.waiting.size())}));
  }
  std::string text = table(rows, sweep.axes.size());
  text += fmt::format("\n{}: {} done, {} diverged, {} left\n", counted(results.runs, "run"),
                      results.runs - results.runs_left - diverged, diverged, results.runs_left);
  if (!results.families.empty()) text += fit_text(sweep, results.families);
  if (!results.warnings.empty()) text += "\n";
  for (const std::string& warning : results.warnings) text += "warning: " + warning + "\n";
  return text;
}

std::string forecast_text(const Sweep& sweep) {
  const SweepResults results = results_of(sweep);
  std::vector<Row> rows{
      row_of(sweep, nullptr, {"layers", "width", "parameters", "tokens", "FLOPs", "KV cache", "runs", "time of each"})};
  for (size_t i = 0; i < results.standings.size(); ++i) {
    const Configuration& configuration = sweep.configurations[i];
    rows.push_back(row_of(sweep, &configuration,
                          {std::to_string(configuration.layers), std::to_string(configuration.width),
                           with_commas(configuration.parameters), with_commas(configuration.tokens),
                           fmt::format("{:.3e}", configuration.flops), as_bytes(configuration.kv_bytes),
                           std::to_string(results.standings[i].wanted.size() + results.standings[i].waiting.size()),
                           as_time(configuration.runs.front().planned_seconds)}));
  }
  const std::string left = results.rank_hours_left < results.rank_hours
                               ? fmt::format("; {} and {} hours are left", counted(results.runs_left, "run"),
                                             as_hours(results.rank_hours_left))
                               : "";
  return fmt::format("{}\n{}, each on {} ({}): {} {}-hours of planned steps{}\n", table(rows, sweep.axes.size()),
                     counted(results.runs, "run"), counted(sweep.ranks, "rank"), printable(sweep.machine),
                     as_hours(results.rank_hours), sweep.device == "cpu" ? "rank" : "GPU", left);
}

void write_results(const Sweep& sweep) { write_shared(sweep.folder / "results.json", results_json(sweep)); }

}  // namespace cinch::tools
