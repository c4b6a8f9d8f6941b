#include "model/layers/plain.h"

#include "model/layers/linear.h"
#include "model/layers/pointwise.h"

namespace cinch::model {

Hidden add_plain_layer(Unit& unit, const ModelSettings& model, int64_t layer) {
  const int64_t from = model.inners[layer];
  const int64_t to = model.widths[layer];
  const Range mine = unit.placement.part_of(from);
  const std::string prefix = layer_prefix(layer) + "linear.";
  const auto skip = static_cast<float>(model.skip);

  // Backward turns the tensor-parallel rank's columns of z into their gradient, and takes the others from the other
  // ranks.
  const Activation source = unit.slice(kStream, {0, from}, Access::Read);
  const Ref z = unit.buffer(from);
  unit.forward.push_back(copy_phase(unit.stream_rows(z), source.value));
  unit.gather_forward(z);
  unit.prepend_backward(add_phase(source.gradient, unit.stream_rows(z)));
  unit.reduce_backward(z);
  for (const Range others : {Range{0, mine.begin}, Range{mine.end, from}}) {
    if (!others.empty()) unit.prepend_backward(zero_phase(z.cols(others)));
  }

  const Activation hidden = add_activation(unit, model.activation, z.cols(mine));
  const Activation partial{.value = unit.buffer(to), .gradient = unit.buffer(to)};
  const Parameter matrix = model.scaling.matrix(prefix + "weight", to, from, Role::PlainWeight);
  add_linear(unit, {unit.weight({{cols_of(matrix, mine)}}), hidden, partial});
  unit.reduce_forward(partial.value);
  unit.gather_backward(partial.gradient);
  const Activation out = unit.stream_rows(partial);
  if (model.bias) {
    add_bias(unit, unit.weight(replicated(model.scaling.vector(prefix + "bias", to, Role::PlainBias))), out);
  }
  const Hidden probes{.values = hidden.value, .inputs = z.cols(mine)};
  if (skip > 0) {
    // In place, so that the stream is never rounded to the activations' type.
    const Activation x = unit.slice(kStream, {0, to}, Access::Update);
    unit.forward.push_back(copy_phase(x.value, x.value, skip));
    unit.prepend_backward(copy_phase(x.gradient, x.gradient, skip));
    unit.forward.push_back(add_phase(x.value, out.value));
    unit.prepend_backward(copy_phase(out.gradient, x.gradient));
    return probes;
  }

  const Activation created = unit.slice(kStream, {0, std::max(from, to)}, Access::Create);
  unit.forward.push_back(copy_phase(created.value.cols({0, to}), out.value));
  // So that an analysis sees nothing of the layer before.
  if (from > to) unit.forward.push_back(zero_phase(created.value.cols({to, from})));
  unit.prepend_backward(zero_phase(created.gradient));
  unit.prepend_backward(copy_phase(out.gradient, created.gradient.cols({0, to})));
  return probes;
}

}  // namespace cinch::model
