#include "model/residual/design.h"

#include <algorithm>
#include <array>

#include "core/transformed.h"

namespace cinch::model {
namespace {

constexpr std::array kDesigns{&kPreLn, &kSandwich, &kLns, &kDeepNorm,     &kKeel,
                              &kModa,  &kHc,       &kMhc, &kBlockAttnRes, &kFullAttnRes};

}  // namespace

Keys design_names() {
  return transformed(kDesigns, [](const Design* design) { return std::string(design->name); });
}

const Design& design_of(const ModelSettings& model) {
  return **std::ranges::find_if(kDesigns, [&](const Design* one) { return one->name == model.residual; });
}

bool needs_f32_stream(const ModelSettings& model) {
  constexpr int64_t kMostBf16Layers = 16;
  return model.layers() > kMostBf16Layers || design_of(model).multiplies_stream;
}

}  // namespace cinch::model
