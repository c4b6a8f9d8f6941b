#include "model/scaling/base_shape.h"

#include "core/error.h"
#include "model/sizing.h"

namespace cinch::model {
namespace {

double channels_per_width(const ModelSettings& model, BranchType type) {
  double channels = 0;
  double widths = 0;
  for (int64_t layer = 0; layer < model.layers(); ++layer) {
    const BranchShape branch = model.branch_shape(type, layer);
    channels += branch.channels;
    widths += branch.width;
  }
  return channels / widths;
}

}  // namespace

BaseShape read_base(Settings& settings, const ModelSettings& model, const Sizing& sizing, FixedSizes fixed) {
  const auto width = static_cast<double>(settings.integer("model.scaling.base.width", {.max = kMaxWidth}));
  const int64_t layers = settings.integer("model.scaling.base.layers", {.max = kMaxLayers});
  const auto channels = [&](BranchType type, bool follows, double usual) {
    const bool is_mlp = type == BranchType::Mlp;
    const std::string key = is_mlp ? "model.scaling.base.mlp_inner" : "model.scaling.base.attention_inner";
    if (!follows && fixed == FixedSizes::Demanded && !settings.has(key)) {
      settings.refuse(key, fmt::format("{0} fixes that size, so give it for the base shape too, or leave out {0}",
                                       is_mlp ? sizing.inner_key : "model.heads"));
    }
    return settings.real(key, {.min = 1e-6, .max = 1e12}, follows ? usual : width * channels_per_width(model, type));
  };
  const double inner = channels(BranchType::Mlp, sizing.over_depth || sizing.inner_key == "model.mlp_ratio",
                                sizing.inner_at(width, layers));
  if (sizing.attends) {
    return {width,
            static_cast<double>(layers),
            {channels(BranchType::Attention, !sizing.fixes_attention(), sizing.attention_at(width, layers)), inner}};
  }
  if (settings.has("model.scaling.base.attention_inner")) {
    settings.refuse("model.scaling.base.attention_inner", "a residual_mlp has no attention; remove it");
  }
  return {width, static_cast<double>(layers), {0, inner}};
}

void require_plain_sums(const Settings& settings, const ModelSettings& model, std::string_view kind) {
  if (model.residual != "pre_ln" && model.residual != "moda") {
    settings.refuse("model.scaling.kind",
                    fmt::format("its rules are for branches that add to one stream, and model.residual = {} rescales "
                                "them; use pre_ln or moda, or another kind",
                                model.residual));
  }
  if (model.norm_after) {
    settings.refuse("model.norm_position",
                    fmt::format("a norm after a branch undoes the scale that model.scaling.kind = {} gives its "
                                "weights; remove it, or use another kind",
                                kind));
  }
}

}  // namespace cinch::model
