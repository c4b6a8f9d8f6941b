#include <algorithm>

#include "tools/analyze/criticality/results.h"

namespace cinch::tools::criticality {
namespace {

using ScalingKind = model::Scaling::Kind;

constexpr double kMostGain = 100;
constexpr double kMostFluctuation = 0.25;
constexpr double kMostCosine = 0.95;

// What makes the branches smaller beside the stream, or larger.
std::string scale_advice(const Stack& stack, const Row& row, bool lower) {
  const model::ModelSettings& model = stack.model;
  const char* verb = lower ? "lower" : "raise";
  if (row.last_matrix() != nullptr && model.scaling.stds.contains(row.last_matrix()->shape.name)) {
    return fmt::format("{} {} in model.scaling.stds", verb, row.last_matrix()->shape.name);
  }
  if (!row.is_branch() && row.kind != Kind::Linear) return "choose another model.expand";
  if (stack.is_plain()) {
    const std::optional<model::CriticalPoint> critical = advise(stack).critical;
    if (!critical) return "no scale is critical at this model.skip; lower it";
    const auto is_near = [](double a, double b) { return std::abs(a - b) <= 1e-4 * b; };
    if (model.scaling.kind == ScalingKind::Critical &&
        is_near(model.scaling.weight_variance, critical->weight_variance) &&
        is_near(model.scaling.bias_variance, critical->bias_variance)) {
      return "the scales are critical already, so lower model.layers, or raise model.skip";
    }
    return fmt::format(
        "the critical values are {}model.scaling.weight_variance={:.6g} model.scaling.bias_variance={:.6g}",
        model.scaling.kind == ScalingKind::Critical ? "" : "model.scaling.kind=critical ", critical->weight_variance,
        critical->bias_variance);
  }
  if (model.scaling.kind == ScalingKind::Sliding) {
    return fmt::format("{} model.scaling.{}", verb, row.kind == Kind::Attention ? "attention_beta" : "beta");
  }
  // A norm of the whole stream divides by the embedding's scale, which init_std is.
  const bool rescales = row.probes.rule && (row.probes.rule->stream_norm || row.probes.rule->output_norm);
  if (rescales) {
    return fmt::format("{} model.scaling.{}, or use --tune", lower ? "raise" : "lower",
                       model.scaling.kind == ScalingKind::Mup ? "embedding_mult" : "init_std");
  }
  return fmt::format("{} model.scaling.{}, or use --tune", verb,
                     model.scaling.kind == ScalingKind::Mup ? "residual_mult" : "init_std");
}

std::string width_advice(const Stack& stack, const Row& last) {
  if (!stack.is_plain()) {
    return fmt::format("raise model.{}, or {}", stack.model.experts > 0 ? "moe.inner" : "mlp_inner",
                       scale_advice(stack, last, true));
  }
  const Row* narrowest = std::ranges::min_element(stack.rows.data(), &last, {}, &Row::width);
  const std::string wider = narrowest == stack.rows.data() ? "raise model.width"
                                                           : fmt::format("widen {} from {} in model.widths",
                                                                         narrowest->unit.name, narrowest->width);
  return wider + ", lower model.layers, or raise model.skip";
}

struct Fault {
  const Row& row;
  double value;
};

// The first row that has it, since the later ones inherit it.
std::optional<Fault> find_fault(const Results& results, Estimate Measurement::*measured, double Prediction::*predicted,
                                bool (*is_bad)(const Estimate&)) {
  const bool is_measured = !results.measured.empty();
  if (!is_measured && predicted == nullptr) return std::nullopt;
  for (size_t i = 1; i < results.stack.rows.size(); ++i) {
    const Estimate value = is_measured ? results.measured[i].*measured : Estimate{results.predicted[i].*predicted, 0};
    if (is_bad(value)) return Fault{results.stack.rows[i], value.mean};
  }
  return std::nullopt;
}

void check_stream(const Results& results, std::vector<std::string>& warnings) {
  const Stack& stack = results.stack;
  // Initial scales no longer matter to stored weights.
  const auto advice = [&](const Row& row, bool lower) {
    return results.is_stored ? "compare an earlier checkpoint, and consider optimizer.lr and optimizer.weight_decay"
                             : scale_advice(stack, row, lower);
  };
  const auto is_lost = [](const Estimate& variance) { return !std::isnormal(variance.mean); };
  if (const auto at = find_fault(results, &Measurement::variance, nullptr, is_lost)) {
    warnings.push_back(fmt::format("{}: the stream is {} in f32; {}", at->row.unit.name,
                                   at->value == 0 ? "zero" : "not finite", advice(at->row, at->value != 0)));
  }
  const auto is_extreme = [](const Estimate& gain) { return gain.mean > kMostGain || gain.mean < 1 / kMostGain; };
  if (const auto at = find_fault(results, &Measurement::product, &Prediction::product, is_extreme)) {
    warnings.push_back(
        fmt::format("{}: the product of chi_perp reaches {:.3g}, so gradients {} on their way to the embedding; {}",
                    at->row.unit.name, at->value, at->value > 1 ? "grow" : "vanish", advice(at->row, at->value > 1)));
  }
  // Few draws give a rough F, which must not raise an alarm by chance.
  const auto is_large = [](const Estimate& value) { return value.mean - value.error > kMostFluctuation; };
  if (const auto at = find_fault(results, &Measurement::fluctuation, &Prediction::fluctuation, is_large)) {
    warnings.push_back(fmt::format("{}: F reaches {:.3g}, so one initialization differs much from another; {}",
                                   at->row.unit.name, at->value, width_advice(stack, at->row)));
  }
  const auto is_alike = [](const Estimate& cosine) { return cosine.mean > kMostCosine; };
  // Data of few distinct tokens starts out alike.
  if (results.measured.empty() || is_alike(results.measured.front().cosine)) return;
  if (const auto at = find_fault(results, &Measurement::cosine, nullptr, is_alike)) {
    warnings.push_back(fmt::format(
        "{}: the mean cosine between tokens reaches {:.3f}, so they are hard to tell apart; {}", at->row.unit.name,
        at->value, stack.is_plain() ? "lower model.layers, or raise model.skip" : advice(at->row, true)));
  }
}

}  // namespace

std::vector<std::string> warnings_of(const Results& results) {
  const Stack& stack = results.stack;
  const model::ModelSettings& model = stack.model;
  std::vector<std::string> warnings;
  if (results.tuning) warnings = results.tuning->warnings;
  const auto first_mlp =
      std::ranges::find_if(stack.rows, [](const Row& row) { return row.is_branch() && row.kind != Kind::Attention; });
  if (first_mlp != stack.rows.end() && !model.norm && !model::critical_point(model.activation)) {
    warnings.push_back(fmt::format(
        "{}: {} has no critical point, and no norm holds its input; set model.norm=true, or another model.activation",
        first_mlp->unit.name, model.activation));
  }
  check_stream(results, warnings);
  if (!results.tuning || !stack.is_plain() || model.activation == "tanh") return warnings;
  const auto is_off = [](const Estimate& gain) { return std::abs(gain.mean - 1) > 0.1 + 3 * gain.error; };
  if (const auto at = find_fault(results, &Measurement::parallel, nullptr, is_off)) {
    warnings.push_back(fmt::format("{}: after tuning, chi_par is {:.3g}; use more --draws, or another model.activation",
                                   at->row.unit.name, at->value));
  }
  return warnings;
}

std::vector<std::string> notes_of(const Results& results) {
  const Stack& stack = results.stack;
  const model::ModelSettings& model = stack.model;
  const bool is_measured = !results.measured.empty() && !results.is_stored;
  const std::string data_dependent = model.experts == 0      ? "attention"
                                     : model.has_attention() ? "attention and experts"
                                                             : "experts";
  std::vector<std::string> notes;
  if (results.is_stored) notes.emplace_back("The predictions are for initialization. One set of weights has no F.");
  if (model.has_attention() || model.experts > 0) {
    notes.push_back(fmt::format(
        "There is no prediction for {}, which the data decides: {}. The predicted F counts dense MLPs alone.",
        data_dependent,
        is_measured ? "the predicted C takes that part as measured"
                    : "C lies between its values with nothing added there, and with the most that can be"));
  }
  if (is_measured && model.has_attention()) {
    notes.emplace_back(
        "Attention leaves early tokens larger than late ones, so chi_perp can well exceed its prediction.");
  }
  const auto is_negative = [](const Prediction& row) { return row.fluctuation < 0; };
  if (!results.is_stored && std::ranges::any_of(results.predicted, is_negative)) {
    notes.emplace_back("F can be negative where a layer's coordinates differ in variance, as after a widening.");
  }
  if (model.scaling.group > 1) notes.emplace_back("Grouped channels have a prediction for neither chi_perp nor F.");
  if (std::isnan(results.predicted.back().fluctuation) && model.scaling.group == 1) {
    notes.emplace_back(stack.is_plain()
                           ? "With a skip, F has a prediction only for linear, tanh, and ReLU without biases."
                           : "F has no prediction after a projection, a post-norm, or unequal widths without norms.");
  }
  if (stack.is_plain() && model.vocab > 100) {
    notes.push_back(
        fmt::format("r* is a heuristic for a few outputs, and says little of model.vocab = {}.", model.vocab));
  }
  if (stack.is_plain() && model.activation == "relu" && (model.skip > 0 || advise(stack).best_skip > 0)) {
    notes.emplace_back("For ReLU with a skip, the book's nu is too low, and so r* too high. F is corrected for that.");
  }
  return notes;
}

}  // namespace cinch::tools::criticality
