#include "tools/analyze/criticality/stack.h"

#include <algorithm>
#include <array>
#include <boost/algorithm/string/replace.hpp>
#include <cmath>
#include <map>

namespace cinch::tools::criticality {
namespace {

Kind kind_of(const model::Probes& probes, const Stack& stack) {
  if (!probes.hidden) return probes.branch ? Kind::Attention : Kind::Expansion;
  if (stack.is_plain()) return Kind::Linear;
  return stack.model.experts > 0 ? Kind::Experts : Kind::Mlp;
}

void add_row(Stack& stack, model::ProbedUnit probed, int64_t width) {
  const Row& previous = stack.rows.back();
  Row row{.unit = std::move(probed.unit), .probes = std::move(probed.probes), .width = width, .before = previous.after};
  row.kind = kind_of(row.probes, stack);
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

}  // namespace

const char* name_of(Kind kind) {
  constexpr std::array kNames{"embedding", "expansion", "attention", "mlp", "experts", "linear"};
  return kNames.at(static_cast<size_t>(kind));
}

const Parameter* Row::find(Role role) const {
  for (const model::Weight& weight : unit.weights) {
    for (const model::WeightPart& part : weight.parts) {
      if (part.parameter.role == role) return &part.parameter;
    }
  }
  return nullptr;
}

const Parameter* Row::last_matrix() const {
  constexpr std::array kRoles{Role::Embedding, Role::Expansion, Role::AttentionOutput,
                              Role::MlpDown,   Role::MlpDown,   Role::PlainWeight};
  return find(kRoles.at(static_cast<size_t>(kind)));
}

Stack::Stack(const model::ModelSettings& settings, const Shape& shape)
    : model(settings),
      placement{.execution = shape.execution, .tokens = shape.windows * shape.length, .sequence = shape.length} {
  model.balance_over_replicas = false;  // Those counts come from phases that only training runs.
  const model::UnitBuilder builder(model, placement);
  const model::Terms stream{{{model::kStream, {0, model::widest(model)}}}};
  rows.push_back({.unit = std::move(builder.embedding().front().unit), .width = model.width, .after = stream});
  for (int64_t layer = 0; layer < model.layers(); ++layer) {
    for (model::ProbedUnit& probed : builder.layer(layer)) add_row(*this, std::move(probed), model.widths[layer]);
  }
  measure_depth(*this);
}

int64_t Stack::channels(Kind kind) const {
  int64_t sum = 0;
  for (const Row& row : rows) sum += row.kind == kind ? row.channels : 0;
  return sum;
}

std::string group_of(const Parameter& parameter) {
  std::string group = parameter.shape.name;
  for (const int number : {parameter.layer, parameter.expert})
    boost::replace_first(group, fmt::format(".{}.", number), ".*.");
  return group;
}

std::vector<model::Terms::Term> first_columns(const model::Terms& terms, int64_t width) {
  std::vector<model::Terms::Term> cut = terms.all;
  for (auto& [slice, cols] : cut) cols.end = std::min(cols.end, cols.begin + width);
  return cut;
}

}  // namespace cinch::tools::criticality
