#include "tools/shape/costs.h"

#include <algorithm>

#include "model/model.h"
#include "parallel/plan/plan.h"

namespace cinch::tools {

ParameterCount count_parameters(const model::ModelSettings& model) {
  ParameterCount count;
  for (const Parameter& parameter : model::list_parameters(model::build_units(model, {}))) {
    const int64_t size = parameter.shape.whole().size();
    count.total += size;
    count.backbone += parameter.layer >= 0 ? size : 0;
  }
  return count;
}

int64_t flops_per_token(const train::RunSettings& run) {
  return parallel::training_flops(
      model::build_units(run.model, {run.execution, run.batch.sequence, run.batch.sequence}));
}

int64_t kv_cache_bytes(const train::RunSettings& run) {
  const model::ModelSettings& model = run.model;
  int64_t values = 0;
  for (int64_t layer = 0; layer < model.layers(); ++layer) {
    const int64_t window = model.windows[layer] > 0 ? model.windows[layer] : run.batch.sequence;
    values += 2 * model.kv_heads[layer] * model.head_sizes[layer] * std::min(window, run.batch.sequence);
  }
  return values * device::size_of(run.execution.dtype);
}

}  // namespace cinch::tools
