#include "model/layers/expand.h"

#include "model/layers/linear.h"

namespace cinch::model {

void add_expansion(Unit& unit, const Scaling& scaling, Expand how, const std::string& weight_name, int64_t from,
                   int64_t to) {
  if (how == Expand::Zero) {
    const Activation created = unit.slice(kStream, {from, to}, Access::Create);
    unit.forward.push_back(zero_phase(created.value));
    unit.prepend_backward(zero_phase(created.gradient));
    return;
  }
  // The matmul works on copies: under project_all its output overwrites its input.
  const Activation source = unit.slice(kStream, {0, from}, Access::Read);
  const int64_t rows = source.value.box.rows.size();
  const Ref kept = unit.buffer(from, rows);
  const Activation in{kept, unit.buffer(from, rows), kept};
  unit.forward.push_back(copy_phase(in.value, source.value));
  unit.prepend_backward(add_phase(source.gradient, in.gradient));

  const Range cols{how == Expand::Project ? from : 0, to};
  const Activation created = unit.slice(kStream, cols, Access::Create);
  const Activation out{.value = created.value, .gradient = unit.buffer(cols.size(), rows)};
  add_linear(unit, {unit.weight(replicated(scaling.matrix(weight_name, cols.size(), from, Role::Expansion))), in, out});
  unit.prepend_backward(zero_phase(created.gradient));
  unit.prepend_backward(copy_phase(out.gradient, created.gradient));
}

}  // namespace cinch::model
