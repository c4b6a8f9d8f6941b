// Block and Full AttnRes: each sublayer reads a softmax mix of sources, which are the embedding and the sums of
// the outputs of each block of sublayers. The sources lie side by side in one slice.
#include <algorithm>

#include "device/residual.h"
#include "model/residual/parts.h"

namespace cinch::model {
namespace {

using device::Tensor;

constexpr int kSources = kFirstOwnSlice;
// Of a mixer, and of the norm after it.
constexpr float kEps = 1e-5F;

// Their columns once `sublayers` have run. A source is as wide as its widest term. A skipped layer opens no source and
// adds to none, but the first leaves a second copy of the embedding.
std::vector<Range> sources_after(const ModelSettings& model, int64_t sublayers, const Intervention& intervention) {
  std::vector<Range> sources{{0, model.width}};
  for (int64_t k = 0; k < sublayers; ++k) {
    if (k == 0 && intervention.skipped == 0) sources.push_back(sources.back().shifted(model.width));
    if (k / 2 == intervention.skipped) continue;
    if (k % model.block == 0) sources.push_back({sources.back().end, sources.back().end});
    sources.back().end = std::max(sources.back().end, sources.back().begin + model.widths[k / 2]);
  }
  return sources;
}

Range first_of(Range cols, int64_t most) { return {cols.begin, std::min(cols.end, cols.begin + most)}; }

// Declares what a mixer of this reach reads, and returns a view of all the sources.
Activation read_sources(Unit& unit, const std::vector<Range>& sources, int64_t reach) {
  Range run;
  for (const Range source : sources) {
    if (run.end != source.begin) {
      unit.slice(kSources, run, Access::Read);
      run.begin = source.begin;
    }
    run.end = first_of(source, reach).end;
  }
  Activation all = unit.slice(kSources, run, Access::Read);
  all.value.box.cols.begin = all.gradient.box.cols.begin = 0;
  return all;
}

// Whether the depth state before a layer is a mix, rather than the last source.
bool is_boundary(const ModelSettings& model, int64_t layer) {
  return 2 * layer % model.block == 0 || layer == model.layers();
}

void copy_last(Unit& unit, const std::vector<Range>& sources, const Ref& out) {
  const Range last = first_of(sources.back(), out.width());
  unit.forward.push_back(zero_phase(out));
  unit.forward.push_back(copy_phase(out.cols({0, last.size()}), unit.slice(kSources, last, Access::Read).value));
}

std::string mixer_prefix(const ModelSettings& model, int64_t sublayer) {
  if (sublayer == 2 * model.layers()) return "model.depth.";
  return layer_prefix(sublayer / 2) + (sublayer % 2 == 0 ? "self_attn.depth." : "mlp.depth.");
}

int64_t mixer_width(const ModelSettings& model, int64_t sublayer) {
  return model.widths[std::min(sublayer / 2, model.layers() - 1)];
}

// out = the mix of the sources after `sublayers`, scored by their first coordinates. Returns the sources' weights.
std::optional<Ref> add_mixer(Unit& unit, const ModelSettings& model, int64_t sublayers,
                             const Intervention& intervention, const Activation& out) {
  const std::vector<Range> sources = sources_after(model, sublayers, intervention);
  // The mixer that gives a skipped layer's result is skipped with it.
  if (sublayers == 2 * (intervention.skipped + 1) && is_boundary(model, sublayers / 2)) {
    copy_last(unit, sources, out.value);
    return std::nullopt;
  }
  const Activation all = read_sources(unit, sources, out.value.width());
  const Activation earlier = all.cols({0, sources.back().begin});
  Activation last = all.cols(first_of(sources.back(), out.value.width()));
  // A sum that is still filling will have changed by the time of backward.
  if (sublayers % model.block != 0 && sublayers < 2 * model.layers()) {
    const Ref kept = unit.stream_buffer(last.value.width());
    unit.forward.push_back(copy_phase(kept, std::exchange(last.value, kept)));
  }
  const std::vector<Range> final = sources_after(model, 2 * model.layers(), intervention);
  const Ref widths =
      unit.table({fmt::format("widths of the sources, skipping {}", intervention.skipped), 1, std::ssize(final),
                  [final](int64_t /*row*/, int64_t i) { return static_cast<float>(final[i].size()); }})
          .cols({0, std::ssize(sources) - 1});
  const std::string prefix = mixer_prefix(model, sublayers);
  const int64_t width = mixer_width(model, sublayers);
  const Activation query =
      unit.stream_weight({.shape = {prefix + "query", {width}}, .init_scale = 0, .role = Role::SourceQuery});
  const Activation norm_weight = unit.stream_weight(Scaling::norm_weight(prefix + "key_gain", width, Role::Connection));
  const Ref scores = unit.statistics(3 * std::ssize(sources), out.value.box.rows.size());

  const auto mix = [](std::span<const Tensor> t) {
    return device::MixSources{t[0], t[1], t[2], t[3], t[4], t[5], t[6], kEps};
  };
  unit.forward.push_back(
      list_phase("mix_sources", {out.value, earlier.value, widths, last.value, query.value, norm_weight.value, scores},
                 [mix](const Pass& pass, std::span<const Tensor> t) { pass.stream.residual({mix(t)}); }));
  unit.prepend_backward(
      list_phase("mix_sources_backward",
                 {out.gradient, earlier.value, widths, last.value, query.value, norm_weight.value, scores,
                  earlier.gradient, last.gradient, query.gradient, norm_weight.gradient},
                 [mix](const Pass& pass, std::span<const Tensor> t) {
                   pass.stream.residual({device::MixSourcesBackward{mix(t), t[7], t[8], t[9], t[10]}});
                 }));
  return scores.cols({0, std::ssize(sources)});
}

void copy_embedding(Unit& unit, const ModelSettings& model, int64_t source) {
  const Activation embedding = unit.slice(kStream, {0, model.width}, Access::Read);
  add_copy(unit, unit.slice(kSources, Range{source, source + 1}.scaled(model.width), Access::Create), embedding);
}

Activation add_input(Unit& unit, const ModelSettings& model, const Sublayer& sublayer) {
  if (sublayer.index == 0) {
    copy_embedding(unit, model, 0);
    return unit.slice(kStream, {0, sublayer.width}, Access::Read);
  }
  const Activation mixed{.value = unit.stream_buffer(sublayer.width), .gradient = unit.stream_buffer(sublayer.width)};
  sublayer.probes->source_weights = add_mixer(unit, model, sublayer.index, sublayer.intervention, mixed);
  return mixed;
}

// A fresh mixer takes the mean of n sources, whose norm is that of their sum with n^2 times the eps. Without
// that norm, no rule describes the branch's input.
void show_sum(const ModelSettings& model, const Sublayer& sublayer) {
  const auto count = static_cast<double>(sources_after(model, sublayer.index, sublayer.intervention).size());
  if (!model.norm_after) {
    sublayer.probes->rule = ResidualRule{.input_norm = sublayer.index == 0 ? model.norm_eps : kEps * count * count,
                                         .scale = model.scaling.residual_mult};
  }
  Terms& terms = sublayer.probes->terms.emplace();
  for (const Range cols : sources_after(model, sublayer.index + 1, sublayer.intervention)) {
    terms.all.push_back({kSources, cols});
  }
}

void add_mixed(Unit& unit, const ModelSettings& model, const Sublayer& sublayer) {
  show_sum(model, sublayer);
  const Activation input = add_input(unit, model, sublayer);
  const Norm norm =
      norm_with(unit, sublayer.norm_weight, sublayer.index == 0 || model.norm_after ? model.norm_eps : kEps);
  const Activation output = add_normed_branch(unit, sublayer, norm, input);
  const Range cols = first_of(sources_after(model, sublayer.index + 1, sublayer.intervention).back(), sublayer.width);
  if (sublayer.index % model.block != 0) {
    return add_update(unit, unit.slice(kSources, cols, Access::Update), output, model.scaling.residual_mult);
  }
  const Activation source = unit.slice(kSources, cols, Access::Create);
  const auto scale = static_cast<float>(model.scaling.residual_mult);
  unit.forward.push_back(copy_phase(source.value, output.value, scale));
  unit.prepend_backward(copy_phase(output.gradient, source.gradient, scale));
}

// Before the first layer, the stream still holds the embedding.
void read_out(Unit& unit, const ModelSettings& model, const Parameter& norm_weight, const Cut& cut, Probes& probes) {
  const int64_t width = model.widths.back();
  const int64_t reach = std::max({width, model.width, mixer_width(model, 2 * cut.layer)});
  const Activation mixed = unit.slice(kStream, {0, reach}, Access::Create);
  unit.prepend_backward(zero_phase(mixed.gradient));
  if (cut.layer > 0) probes.source_weights = add_mixer(unit, model, 2 * cut.layer, cut.intervention, mixed);
  add_norm(unit, stream_norm(unit, norm_weight, kEps), mixed.cols({0, width}));
}

void finish_sources(Unit& unit, const ModelSettings& model, const Parameter& norm_weight) {
  Probes unused;
  read_out(unit, model, norm_weight, {model.layers()}, unused);
}

void skip_layer(Unit& unit, const ModelSettings& model, int64_t layer) {
  for (int64_t source = 0; source < 2 && layer == 0; ++source) copy_embedding(unit, model, source);
}

// The mix is of the whole sources, as a single stream's state has the coordinates that the next layer skips.
std::vector<Ref> mix_or_last(Unit& unit, const ModelSettings& model, const Cut& cut) {
  if (cut.layer == 0) return {unit.slice(kStream, {0, widest(model)}, Access::Read).value};
  const Ref state = unit.stream_buffer(widest(model));
  if (is_boundary(model, cut.layer)) {
    add_mixer(unit, model, 2 * cut.layer, cut.intervention, {state});
  } else {
    copy_last(unit, sources_after(model, 2 * cut.layer, cut.intervention), state);
  }
  return {state};
}

// A layer takes along the mixer after it, rather than the one before.
std::string swap_name(const ModelSettings& model, const std::string& name) {
  if (name.find(".depth.") == std::string::npos) return name;
  for (int64_t layer = 0; layer < model.layers(); ++layer) {
    const std::string next = mixer_prefix(model, 2 * layer + 2);
    if (name.starts_with(next)) return layer_prefix(layer) + "next_mixer." + name.substr(next.size());
  }
  return name;
}

constexpr Depth kAttnResDepth{.skip = skip_layer, .state = mix_or_last, .read_out = read_out, .swap_name = swap_name};

}  // namespace

const Design kBlockAttnRes{"block_attnres", add_mixed, finish_sources, kAttnResDepth};
const Design kFullAttnRes{"full_attnres", add_mixed, finish_sources, kAttnResDepth};

}  // namespace cinch::model
