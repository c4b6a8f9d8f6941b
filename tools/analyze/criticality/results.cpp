#include "tools/analyze/criticality/results.h"

#include <algorithm>

#include "io/file/json.h"
#include "model/model.h"
#include "tools/analyze/criticality/plain.h"
#include "tools/analyze/criticality/view.h"

namespace cinch::tools::criticality {
namespace {

// The library writes NaN and infinity as null.
using io::Json;

Json json_of(const Estimate& estimate) { return {{"mean", estimate.mean}, {"error", estimate.error}}; }

Json model_json(const Findings& findings) {
  const model::ModelSettings& model = findings.stack.model;
  constexpr std::array kKinds{"transformer", "residual_mlp", "plain_mlp"};
  return {{"path", findings.path},
          {"step", findings.step ? Json(*findings.step) : Json()},
          {"kind", kKinds.at(static_cast<size_t>(model.kind))},
          {"residual", findings.stack.is_plain() ? Json() : Json(model.residual)},
          {"activation", model.activation},
          {"scaling", findings.run.resolved.find("model.scaling.kind").value_or("")},
          {"optimizer", findings.run.resolved.find("optimizer.kind").value_or("")},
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

Json theory_json(const Findings& findings) {
  const Stack& stack = findings.stack;
  const Prediction& last = findings.predicted.back();
  const double least = last.least_growth;
  const double most = last.most_growth;
  // The words are for branches that add to a stream which keeps its scale.
  const std::optional<model::ResidualRule>& law = stack.rows.back().probes.rule;
  const char* regime = !law || law->stream_norm ? "" : most < 1.05 ? "ODE-like" : least > 10 ? "block-dominated" : "";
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
    Json& group = groups[group_of(parameter.shape.name)];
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

Json json_of(const Prediction& found) {
  return {{"variance", found.variance}, {"least", found.least},
          {"most", found.most},         {"added", found.added},
          {"parallel", found.parallel}, {"perpendicular", found.perpendicular},
          {"product", found.product},   {"fluctuation", found.fluctuation}};
}

Json json_of(const Measurement& found) {
  Json json;
  for (const auto& [key, estimate] : {std::pair{"input", found.input},
                                      {"variance", found.variance},
                                      {"added", found.added},
                                      {"overlap", found.overlap},
                                      {"parallel", found.parallel},
                                      {"perpendicular", found.perpendicular},
                                      {"product", found.product},
                                      {"gradient", found.gradient},
                                      {"fluctuation", found.fluctuation},
                                      {"cosine", found.cosine}}) {
    json[key] = json_of(estimate);
  }
  Json& outputs = json["outputs"] = Json::object();
  for (const auto& [group, estimate] : found.outputs) outputs[group] = json_of(estimate);
  return json;
}

Json rows_json(const Findings& findings) {
  Json rows = Json::array();
  for (const Row& row : findings.stack.rows) {
    const size_t index = rows.size();
    Json json{{"name", row.unit.name},
              {"kind", name_of(row.kind)},
              {"from", row.from},
              {"width", row.width},
              {"channels", row.channels},
              {"tau", row.tau},
              {"inverse_widths", row.inverse_widths},
              {"predicted", json_of(findings.predicted[index])}};
    if (!findings.measured.empty()) json["measured"] = json_of(findings.measured[index]);
    if (findings.tuning) json["target"] = findings.tuning->targets[index];
    rows.push_back(std::move(json));
  }
  return rows;
}

Json json_of(const CoordinateCheck& check) {
  Json json{{"axis", check.axis}, {"steps", check.steps}, {"draws", check.draws}, {"rate", check.rate}};
  for (const auto& [factor, width, layers, parameters] : check.sizes) {
    json["sizes"].push_back({{"factor", factor}, {"width", width}, {"layers", layers}, {"parameters", parameters}});
  }
  json["lines"] = Json::object();
  bool transfers = !check.lines.empty();
  for (const CoordinateCheck::Line& line : check.lines) {
    Json& one = json["lines"][line.name];
    one = {{"spread", line.spread()}, {"exponent", line.exponent()}, {"flat", line.is_flat()}};
    for (const Estimate& change : line.changes) one["changes"].push_back(json_of(change));
    transfers = transfers && line.is_flat();
  }
  json["limit"] = CoordinateCheck::kFlat;
  json["transfers"] = transfers;
  return json;
}

}  // namespace

std::string findings_json(const Findings& findings) {
  Json json{{"format", kCriticalityFormat},
            {"version", 1},
            {"model", model_json(findings)},
            {"theory", theory_json(findings)},
            {"groups", groups_json(findings.run)}};
  if (const auto& method = findings.method) {
    const model::Placement& placement = findings.stack.placement;
    json["method"] = {{"weights", method->is_stored ? "stored" : "drawn"},
                      {"draws", method->draws},
                      {"windows", placement.tokens / placement.sequence},
                      {"length", placement.sequence},
                      {"data", method->data},
                      {"seed", method->seed},
                      {"device", method->device}};
  }
  json["rows"] = rows_json(findings);
  if (findings.tuning) json["tuning"] = {{"file", findings.tuned_file}, {"tensors", findings.tuning->stds.size()}};
  for (const CoordinateCheck& check : findings.checks) json["coordinates"].push_back(json_of(check));
  json["notes"] = notes_of(findings);
  json["warnings"] = warnings_of(findings);
  return json.dump(-1, ' ', false, Json::error_handler_t::replace) + "\n";
}

}  // namespace cinch::tools::criticality
