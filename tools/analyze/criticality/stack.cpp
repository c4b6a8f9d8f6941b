#include "tools/analyze/criticality/stack.h"

#include "model/layers/linear.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <map>
#include <numbers>

namespace cinch::tools::criticality {
namespace {

Kind kind_of(const std::string& unit_name, const Stack& stack) {
  if (unit_name.ends_with("expand")) return Kind::Expansion;
  if (stack.is_plain()) return Kind::Linear;
  if (unit_name.ends_with("self_attn")) return Kind::Attention;
  return stack.model.experts > 0 ? Kind::Experts : Kind::Mlp;
}

void add_row(Stack& stack, model::ProbedUnit step, int64_t width) {
  const Row& previous = stack.rows.back();
  Row row{.unit = std::move(step.unit), .probes = std::move(step.probes), .width = width, .before = previous.after};
  row.kind = kind_of(row.unit.name, stack);
  row.after = row.probes.terms.value_or(row.before);
  if (row.kind == Kind::Expansion || row.kind == Kind::Linear) {
    row.from = previous.width;
  } else {
    row.from = width;
    row.channels = row.last_matrix()->shape.dims[1] * (row.kind == Kind::Experts ? stack.model.top_k : 1);
  }
  stack.rows.push_back(std::move(row));
}

void measure_depth(Stack& stack) {
  std::map<Kind, double> totals;
  const auto weight_of = [](const Row& row) {
    return row.kind == Kind::Linear ? 1 : static_cast<double>(row.channels);
  };
  for (const Row& row : stack.rows) {
    if (weight_of(row) > 0) totals[row.kind] += weight_of(row);
  }
  const auto kinds = static_cast<double>(totals.size());
  for (size_t i = 1; i < stack.rows.size(); ++i) {
    Row& row = stack.rows[i];
    row.tau = stack.rows[i - 1].tau;
    row.inverse_widths = stack.rows[i - 1].inverse_widths;
    if (weight_of(row) == 0) continue;
    row.tau += weight_of(row) / totals[row.kind] / kinds;
    row.inverse_widths += 1 / static_cast<double>(row.from) / kinds;
  }
}

const model::Weight* matrix_in(const model::Unit& unit, const model::Phase& phase) {
  const std::optional<model::LinearOperands> linear = model::linear_of(phase);
  if (!linear || linear->weight.space != model::Ref::Space::Weight) return nullptr;
  const model::Weight& weight = unit.weights[linear->weight.index];
  const Parameter& first = weight.parts.front().parameter;
  return first.shape.dims.size() == 2 && first.init != Init::Ones ? &weight : nullptr;
}

}  // namespace

const char* name_of(Kind kind) {
  constexpr std::array kNames{"embedding", "expansion", "attention", "mlp", "experts", "linear"};
  return kNames.at(static_cast<size_t>(kind));
}

const Parameter* Row::find(std::string_view ending) const {
  for (const model::Weight& weight : unit.weights) {
    for (const model::WeightPart& part : weight.parts) {
      if (part.parameter.shape.name.ends_with(ending)) return &part.parameter;
    }
  }
  return nullptr;
}

const Parameter* Row::last_matrix() const {
  constexpr std::array kEndings{"embed_tokens.weight", "expand.weight",    "o_proj.weight",
                                "down_proj.weight",    "down_proj.weight", "linear.weight"};
  return find(kEndings.at(static_cast<size_t>(kind)));
}

Stack::Stack(const model::ModelSettings& settings, const Shape& shape)
    : model(settings),
      placement{.execution = {.documents = shape.documents},
                .tokens = shape.windows * shape.length,
                .sequence = shape.length} {
  model.balance_over_replicas = false;  // Those counts come from phases that only training runs.
  const model::UnitBuilder steps(model, placement);
  const model::Terms stream{{{model::kStream, {0, model::widest(model)}}}};
  rows.push_back({.unit = std::move(steps.embedding().front().unit), .width = model.width, .after = stream});
  for (int64_t layer = 0; layer < model.layers(); ++layer) {
    for (model::ProbedUnit& step : steps.layer(layer)) add_row(*this, std::move(step), model.widths[layer]);
  }
  measure_depth(*this);
  if (!shape.with_ending) return;
  ending = steps.ending();
  ending.push_back(std::move(steps.logits().front()));
}

int64_t Stack::channels(Kind kind) const {
  int64_t sum = 0;
  for (const Row& row : rows) sum += row.kind == kind ? row.channels : 0;
  return sum;
}

std::string group_of(const std::string& name) {
  std::string group;
  for (size_t at = 0; at < name.size(); ++at) {
    const size_t end = name.find_first_not_of("0123456789", at);
    const bool is_number = end > at && group.ends_with('.');
    group += is_number ? '*' : name[at];
    if (is_number) at = std::min(end, name.size()) - 1;
  }
  return group;
}

double variance_of(const Parameter& parameter) {
  const double square = parameter.init_scale * parameter.init_scale;
  if (parameter.init != Init::Normal) return parameter.init == Init::Uniform ? square / 3 : 0;
  const double cut = parameter.truncate;
  if (cut == 0) return square;
  const double density = std::exp(-cut * cut / 2) / std::sqrt(2 * std::numbers::pi);
  return square * (1 - 2 * cut * density / std::erf(cut / std::numbers::sqrt2));
}

std::vector<std::pair<std::string, model::Ref>> products_of(const model::Unit& unit, const model::Phase& phase) {
  std::vector<std::pair<std::string, model::Ref>> products;
  const model::Weight* weight = matrix_in(unit, phase);
  if (weight == nullptr) return products;
  const auto [output, input, matrix] = *model::linear_of(phase);
  int64_t first = -matrix.box.rows.begin;
  for (const model::WeightPart& part : weight->parts) {
    const Range cols = intersect(Range{0, part.box.rows.size()}.shifted(first), {0, output.width()});
    if (!cols.empty()) products.emplace_back(group_of(part.parameter.shape.name), output.cols(cols));
    first += part.box.rows.size();
  }
  return products;
}

std::vector<model::Terms::Term> first_columns(const model::Terms& terms, int64_t width) {
  std::vector<model::Terms::Term> cut = terms.all;
  for (auto& [slice, cols] : cut) cols.end = std::min(cols.end, cols.begin + width);
  return cut;
}

}  // namespace cinch::tools::criticality
