#include "tools/analyze/criticality/results.h"

#include <algorithm>

#include "io/file/json.h"
#include "model/model.h"
#include "tools/analyze/view.h"

namespace cinch::tools::criticality {

CINCH_TO_JSON(Prediction, variance, least, most, added, parallel, perpendicular, product, fluctuation)
CINCH_TO_JSON(Measurement, input, variance, added, overlap, parallel, perpendicular, product, gradient, fluctuation,
              cosine, outputs)

namespace {

// The library writes NaN and infinity as null.
using io::Json;

Json model_json(const Results& results) {
  const model::ModelSettings& model = results.stack.model;
  constexpr std::array kKinds{"transformer", "residual_mlp", "plain_mlp"};
  return {{"path", results.path},
          {"step", io::or_null(results.step)},
          {"kind", kKinds.at(static_cast<size_t>(model.kind))},
          {"residual", results.stack.is_plain() ? Json() : Json(model.residual)},
          {"activation", model.activation},
          {"scaling", results.run.resolved.find("model.scaling.kind").value_or("")},
          {"optimizer", results.run.resolved.find("optimizer.kind").value_or("")},
          {"layers", model.layers()},
          {"width", model.width},
          {"widths", model.widths}};
}

Json branches_json(const Stack& stack) {
  Json branches = Json::array();
  for (const Kind kind : {Kind::Attention, Kind::Mlp, Kind::Experts}) {
    const int64_t channels = stack.channels(kind);
    if (channels == 0) continue;
    double rate = 0;
    for (const Row& row : stack.rows) rate += row.kind == kind ? diffusion_rate(stack, row) : 0;
    branches.push_back({{"kind", name_of(kind)},
                        {"channels", channels},
                        {"alpha", static_cast<double>(stack.model.width) / static_cast<double>(channels)},
                        {"diffusion_rate", rate}});
  }
  return branches;
}

Json plain_json(const Stack& stack) {
  const PlainAdvice advice = advise(stack);
  Json critical;
  if (advice.critical) {
    critical = {{"weight_variance", advice.critical->weight_variance},
                {"bias_variance", advice.critical->bias_variance},
                {"kernel", advice.critical->kernel.value_or(NAN)}};
  }
  return {{"skip", stack.model.skip},
          {"critical", critical},
          {"nu", advice.nu},
          {"outputs", stack.model.vocab},
          {"best_ratio", advice.best_ratio},
          {"best_skip", advice.best_skip}};
}

Json theory_json(const Results& results) {
  const Stack& stack = results.stack;
  const Prediction& last = results.predicted.back();
  const double least = last.least_growth;
  const double most = last.most_growth;
  // The words are for branches that add to a stream which keeps its scale.
  const std::optional<model::ResidualRule>& rule = stack.rows.back().probes.rule;
  const char* regime = !rule || rule->stream_norm ? "" : most < 1.05 ? "ODE-like" : least > 10 ? "block-dominated" : "";
  return {{"branches", branches_json(stack)},
          {"growth", {least, most}},
          {"regime", *regime == 0 ? Json() : Json(regime)},
          {"inverse_widths", stack.rows.back().inverse_widths},
          {"fluctuation", last.fluctuation},
          {"plain", stack.is_plain() ? plain_json(stack) : Json()}};
}

Json groups_json(const train::RunSettings& run) {
  constexpr std::array kKeys{"std", "rate", "eps", "decay"};
  constexpr std::array kOptimizers{"adamw", "sgd", "muon"};
  Json groups = Json::object();
  for (const Parameter& parameter : model::list_parameters(model::build_units(run.model, {}))) {
    const optim::Rule rule = optim::rule_for(run.optimizer, parameter);
    const std::array values{parameter.init_scale * (parameter.init == Init::Ones      ? 0
                                                    : parameter.init == Init::Uniform ? 1 / std::sqrt(3.0)
                                                                                      : 1),
                            rule.lr * run.schedule.peak, rule.eps > 0 ? rule.eps : NAN, rule.decay};
    Json& group = groups[group_of(parameter)];
    if (group.is_null()) group = {{"tensors", 0}, {"optimizer", kOptimizers.at(static_cast<size_t>(rule.kind))}};
    group["tensors"] = group["tensors"].get<int64_t>() + 1;
    for (size_t i = 0; i < kKeys.size(); ++i) {
      Json& range = group[kKeys.at(i)];
      const double value = values.at(i);
      range = range.is_null() ? Json{value, value}
                              : Json{std::min(range[0].get<double>(), value), std::max(range[1].get<double>(), value)};
    }
  }
  return groups;
}

Json rows_json(const Results& results) {
  Json rows = Json::array();
  for (const Row& row : results.stack.rows) {
    const size_t index = rows.size();
    Json json{{"name", row.unit.name},
              {"kind", name_of(row.kind)},
              {"from", row.from},
              {"width", row.width},
              {"channels", row.channels},
              {"tau", row.tau},
              {"inverse_widths", row.inverse_widths},
              {"predicted", results.predicted[index]}};
    if (!results.measured.empty()) json["measured"] = results.measured[index];
    if (results.tuning) json["target"] = results.tuning->targets[index];
    rows.push_back(std::move(json));
  }
  return rows;
}

}  // namespace

std::string results_json(const Results& results) {
  Json json{{"format", kCriticalityFormat},
            {"version", 1},
            {"model", model_json(results)},
            {"theory", theory_json(results)},
            {"groups", groups_json(results.run)}};
  if (!results.method.is_null()) json["method"] = results.method;
  json["rows"] = rows_json(results);
  if (results.tuning) json["tuning"] = {{"file", results.tuned_file}, {"tensors", results.tuning->stds.size()}};
  if (!results.coordinate_checks.empty()) json["coordinates"] = results.coordinate_checks;
  json["notes"] = notes_of(results);
  json["warnings"] = warnings_of(results);
  return json.dump(-1, ' ', false, Json::error_handler_t::replace) + "\n";
}

}  // namespace cinch::tools::criticality
