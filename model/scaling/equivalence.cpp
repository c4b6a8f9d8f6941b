#include "model/scaling/equivalence.h"

#include <algorithm>
#include <cmath>

#include "core/error.h"
#include "model/model.h"
#include "model/scaling/critical_point.h"

namespace cinch::model {
namespace {

// Of one logit's derivatives by a tensor's entries: the sum of their squares, and their count times their RMS.
struct Sensitivity {
  double squares = 0;
  double sizes = 0;

  void add(int64_t entries, double their_squares) {
    squares += their_squares;
    sizes += std::sqrt(static_cast<double>(entries) * their_squares);
  }
};

struct PlainLayer {
  const Parameter* weight = nullptr;
  const Parameter* bias = nullptr;
  double input = 0;          // The sum of the squared activations that it reads.
  double perpendicular = 0;  // Its gain on the summed squares of a gradient.
};

std::map<std::string, Sensitivity> sensitivities_of(const ModelSettings& model) {
  const std::vector<Parameter> parameters = list_parameters(build_units(model, {}));
  const Parameter& embedding = parameters.front();
  const Parameter& head = model.tie_embeddings ? embedding : parameters.back();
  std::vector<PlainLayer> layers(model.layers());
  for (const Parameter& parameter : parameters) {
    if (parameter.role == Role::PlainWeight) layers[parameter.layer].weight = &parameter;
    if (parameter.role == Role::PlainBias) layers[parameter.layer].bias = &parameter;
  }

  const double kept = model.skip * model.skip;
  double kernel = variance_of(embedding);
  for (PlainLayer& layer : layers) {
    const auto fan_in = static_cast<double>(layer.weight->shape.dims.back());
    const double variance = variance_of(*layer.weight);
    const GaussianAverages at = gaussian_averages(model.activation, kernel);
    layer.input = fan_in * at.square;
    layer.perpendicular = kept + variance * fan_in * at.slope;
    kernel = kept * kernel + variance * layer.input + (layer.bias != nullptr ? variance_of(*layer.bias) : 0);
  }

  std::map<std::string, Sensitivity> found;
  const auto last_width = static_cast<double>(model.head_width());
  found[head.shape.name].add(model.head_width(), last_width * kernel);
  double gain = last_width * variance_of(head);
  std::reverse(layers.begin(), layers.end());
  for (const PlainLayer& layer : layers) {
    found[layer.weight->shape.name].add(layer.weight->shape.whole().size(), gain * layer.input);
    if (layer.bias != nullptr) found[layer.bias->shape.name].add(layer.bias->shape.whole().size(), gain);
    gain *= layer.perpendicular;
  }
  // A token's row is the first layer's bias.
  found[embedding.shape.name].add(model.width, gain);
  return found;
}

}  // namespace

std::map<std::string, Factors> equivalence_factors(const Settings& settings, ModelSettings model,
                                                   const Scaling& scaling) {
  constexpr double kMostSquares = 1e20;
  model.scaling = scaling;
  const std::map<std::string, Sensitivity> sensitivities = sensitivities_of(model);
  const auto tensors = static_cast<double>(sensitivities.size());
  std::map<std::string, Factors> factors;
  for (const auto& [name, of] : sensitivities) {
    const bool is_in_range = of.squares > 1 / kMostSquares && of.squares < kMostSquares;
    if (!is_in_range) {
      settings.refuse("model.scaling.learning_rates",
                      fmt::format("the gradient of {} vanishes or explodes at these initial scales, which no learning "
                                  "rate makes up for; use the critical ones, or `uniform`",
                                  name));
    }
    factors[name] = {.adam = 1 / (tensors * of.sizes), .sgd = 1 / (tensors * of.squares), .eps = of.squares / of.sizes};
  }
  return factors;
}

}  // namespace cinch::model
