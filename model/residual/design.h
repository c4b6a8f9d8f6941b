#pragma once

#include <functional>
#include <string>

#include "model/layers/attention.h"
#include "model/probe.h"

// A residual design says how a sublayer reads and writes the slices that units share, and how they end in the vector
// that the head reads. It knows nothing of the branch, the plan or the ranks.
namespace cinch::model {

// A sublayer, as its design sees it.
struct Sublayer {
  int64_t index = 0;  // 2l for the attention of layer l, and 2l + 1 for its MLP.
  int64_t width = 0;
  std::string prefix;  // Of the names of its tensors, ending in a dot.
  Parameter norm_weight;
  bool norm_after = false;
  bool recompute = false;
  // Only attention uses the tap.
  std::function<void(const Activation& in, const Activation& out, const AttentionTap& tap)> branch;
  Intervention intervention;
  Probes* probes = nullptr;  // Where the design names its routing values, if it has any. Never null.

  int64_t layer() const { return index / 2; }
};

// The place before a layer, or for model.layers() the place after the last.
struct Cut {
  int64_t layer = 0;
  Intervention intervention;
};

// What depth means for a design, as analyses ask. A design with one stream leaves all of it empty. None of it needs a
// backward pass, and every slice starts as zeros.
struct Depth {
  // Follows the embedding, and sets up what layer 0 would, so that the model can be read before it or do without it.
  void (*start)(Unit& unit, const ModelSettings& model) = nullptr;
  // Takes the place of the skipped layer. Otherwise nothing does.
  void (*skip)(Unit& unit, const ModelSettings& model, int64_t layer) = nullptr;
  // The depth state, in pieces of widest(model) columns. Otherwise it is kStream.
  std::vector<Ref> (*state)(Unit& unit, const ModelSettings& model, const Cut& cut) = nullptr;
  // As Design::finish, but at any cut. Otherwise that serves.
  void (*read_out)(Unit& unit, const ModelSettings& model, const Parameter& norm_weight, const Cut& cut,
                   Probes& probes) = nullptr;
  // A tensor moves in a swap with the layer in its name. This may give it another name for that purpose.
  std::string (*swap_name)(const ModelSettings& model, const std::string& name) = nullptr;
};

// The embedding arrives in kStream, and `finish` leaves the head's input there.
struct Design {
  const char* name;
  void (*add_sublayer)(Unit& unit, const ModelSettings& model, const Sublayer& sublayer);
  void (*finish)(Unit& unit, const ModelSettings& model, const Parameter& norm_weight);
  Depth depth = {};
  bool multiplies_stream = false;  // By weights of its own, in every sublayer.
};

extern const Design kPreLn, kSandwich, kLns, kDeepNorm, kKeel, kModa, kHc, kMhc, kBlockAttnRes, kFullAttnRes;

// The first is the default.
Keys design_names();
const Design& design_of(const ModelSettings& model);
// Whether a bf16 stream would cost accuracy. docs/reference/precision.md has the measurements.
bool needs_f32_stream(const ModelSettings& model);

}  // namespace cinch::model
