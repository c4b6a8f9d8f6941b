#include "model/model.h"

#include <set>

#include "core/transformed.h"
#include "model/freeze.h"
#include "model/steps.h"
#include "model/stream_norm.h"

namespace cinch::model {

std::vector<Unit> build_units(const ModelSettings& model, const Placement& placement) {
  const UnitBuilder builder(model, placement);
  std::vector<Unit> units;
  const auto append = [&](std::vector<ProbedUnit> more) {
    for (ProbedUnit& probed : more) units.push_back(std::move(probed.unit));
  };
  append(builder.embedding());
  for (int64_t layer = 0; layer < model.layers(); ++layer) {
    append(builder.layer(layer));
    if (placement.execution.norms) add_stream_norm(units.back(), model.widths[layer]);
  }
  append(builder.ending());
  append(builder.head());
  freeze(units, model);
  return units;
}

std::vector<Parameter> list_parameters(const std::vector<Unit>& units) {
  std::vector<Parameter> parameters;
  std::set<std::string> seen;
  for (const Unit& unit : units) {
    for (const Weight& weight : unit.weights) {
      for (const WeightPart& part : weight.parts) {
        if (seen.insert(part.parameter.shape.name).second) parameters.push_back(part.parameter);
      }
    }
  }
  return parameters;
}

std::vector<TensorShape> tensors_of(const ModelSettings& model) {
  return transformed(list_parameters(build_units(model, {})), &Parameter::shape);
}

}  // namespace cinch::model
