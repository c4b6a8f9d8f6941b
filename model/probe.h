#pragma once

#include <algorithm>
#include <optional>
#include <vector>

#include "model/settings.h"
#include "model/unit.h"

// What an analysis may change in the model, and what it may see.
namespace cinch::model {

// The default changes nothing.
struct Intervention {
  int64_t skipped = -1;
  int64_t first = -1, second = -1;  // Two layers that swap their weights.

  int64_t origin_of(int64_t layer) const { return layer == first ? second : layer == second ? first : layer; }
};

// The values of an MLP's units.
struct Hidden {
  Ref values;                 // [T, F], or with experts [T K, F and padding], sorted by expert
  std::optional<Ref> counts;  // [1, E] f32: the rows of each expert
  std::optional<Ref> inputs;  // Of a dense MLP: the preactivations [T, F], or with a gate [T, 2F], the gate's first
};

// The stream as one vector: the sum, or the mean, of these, each padded with zeros.
struct Terms {
  struct Term {
    int slice = kStream;
    Range cols;
  };
  std::vector<Term> all;
  bool averaged = false;
};

// What a sublayer does to that vector at initialization: x += scale * P(F(boost * N(x))), and then x = Q(x).
// N, P and Q are norms, each given by its eps, or absent. N is also absent without model.norm.
struct ResidualRule {
  std::optional<double> input_norm, output_norm, stream_norm;
  double boost = 1;
  double scale = 1;
};

// Values of a unit, which hold once its forward part has run.
struct Probes {
  std::vector<Ref> state;             // The pieces of a depth state.
  std::optional<Ref> source_weights;  // [T, sources] f32
  std::optional<Ref> mixing;          // [T, N N] f32: the matrix [to, from] that mixes N streams
  std::optional<Hidden> hidden;
  std::optional<Ref> logits;
  std::optional<Ref> branch;   // [T, W]: what a sublayer adds, before its rule's scale.
  std::optional<Terms> terms;  // After the unit, unless kStream is all of it.
  std::optional<ResidualRule> rule;
};

// The stream's length.
inline int64_t widest(const ModelSettings& model) { return std::max(model.width, std::ranges::max(model.widths)); }

}  // namespace cinch::model
