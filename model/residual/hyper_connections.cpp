// HC and mHC: N streams, which each sublayer reads, mixes and writes by routes that it finds for each token.
#include <algorithm>
#include <array>
#include <cmath>

#include "device/residual.h"
#include "model/layers/linear.h"
#include "model/residual/parts.h"

namespace cinch::model {
namespace {

using device::kRoutes;
using device::kStreams;
using device::Tensor;
using Tensors = std::span<const Tensor>;

// The first is the stream that the embedding writes and the head reads.
int slice_of(int index) { return index == 0 ? kStream : kFirstOwnSlice + index - 1; }

Activation stream(Unit& unit, int index, int64_t width, Access access) {
  return unit.slice(slice_of(index), {0, width}, access);
}

// What tells HC from mHC.
struct Router {
  bool constrained = false;
  Weight matrix;
  std::vector<Parameter> small;
};

Parameter filled(std::string name, std::vector<int64_t> dims, double value, Decay decay = Decay::Always) {
  return {.shape = {std::move(name), std::move(dims)}, .init_scale = value, .decay = decay};
}

// Both start as Pre-LN does, each sublayer reading the next stream in turn.
Router hc_router(const Sublayer& sublayer) {
  const std::string prefix = sublayer.prefix + "hc.";
  Parameter mix = filled(prefix + "mix_static", {kStreams, kStreams + 1}, 1, Decay::Never);
  mix.pattern.resize(mix.shape.whole().size());
  mix.pattern[sublayer.index % kStreams * (kStreams + 1)] = 1;
  for (int i = 0; i < kStreams; ++i) mix.pattern[i * (kStreams + 1) + i + 1] = 1;
  return {false,
          {{whole_of(filled(prefix + "mix_proj.weight", {kStreams + 1, sublayer.width}, 0)),
            whole_of(filled(prefix + "write_proj.weight", {1, sublayer.width}, 0))},
           true},
          {mix, filled(prefix + "write_static", {kStreams}, 1, Decay::Never), filled(prefix + "mix_scale", {1}, 0.01),
           filled(prefix + "write_scale", {1}, 0.01)}};
}

Router mhc_router(const Sublayer& sublayer) {
  const std::string prefix = sublayer.prefix + "mhc.";
  Parameter bias = filled(prefix + "bias", {kRoutes}, 8, Decay::Never);
  bias.pattern.assign(kRoutes, -1);
  bias.pattern[sublayer.index % kStreams] = 1;
  for (int i = 0; i < kStreams; ++i) bias.pattern[kStreams + i] = bias.pattern[(2 + i) * kStreams + i] = 0;
  return {true,
          replicated(filled(prefix + "proj.weight", {kRoutes, kStreams * sublayer.width}, 0)),
          {bias, filled(prefix + "scale", {3}, 0.01, Decay::Never)}};
}

// The operands of all four ops: one vector [T, W], these, the N streams, and then the small tensors.
enum Operand { kVector, kKept, kRouteValues, kFirstStream, kProjections = kFirstStream + kStreams, kFirstSmall };

template <size_t kCount>
void take(Tensor (&to)[kCount], Tensors from) {  // NOLINT(modernize-avoid-c-arrays)
  std::copy_n(from.begin(), std::min(kCount, from.size()), to);
}

// All of it is in the streams' type, the weights included.
class Connection {
 public:
  Connection(Unit& unit, const Router& router, int64_t width, float scale)
      : unit_(unit),
        constrained_(router.constrained),
        scale_(scale),
        width_(width),
        matrix_(unit.as_stream(unit.weight(router.matrix))),
        kept_(unit.stream_buffer((kStreams + 1) * width)),
        routes_(unit.statistics(kRoutes + kStreams, kept_.box.rows.size())),
        projections_{.value = unit.statistics(kStreams * device::kProjectionPitch, kept_.box.rows.size()),
                     .gradient = unit.stream_buffer(kStreams * device::kProjectionPitch)} {
    for (const Parameter& parameter : router.small) small_.push_back(unit.stream_weight(parameter));
    for (int i = 0; i < kStreams; ++i) streams_.at(i) = stream(unit, i, width, Access::Update);
  }

  Activation read() {
    add_projections();
    const Activation input{.value = unit_.stream_buffer(width_), .gradient = unit_.stream_buffer(width_)};
    const auto routing = [constrained = constrained_, count = small_.size()](Tensors t) {
      device::StreamRouting found{constrained, t[kKept], t[kProjections], t[kRouteValues]};
      take(found.small, t.subspan(kFirstSmall, count));
      return found;
    };
    unit_.forward.push_back(
        list_phase("read_streams", with_routing(operands(input, &Activation::value)), [=](const Pass& pass, Tensors t) {
          device::ReadStreams op{.routing = routing(t), .input = t[kVector]};
          take(op.streams, t.subspan(kFirstStream));
          pass.stream.residual({op});
        }));
    std::vector<Ref> refs = with_routing(operands(input, &Activation::gradient));
    const size_t dprojections = refs.size();
    refs.push_back(projections_.gradient);
    for (const Activation& small : small_) refs.push_back(small.gradient);
    unit_.prepend_backward(list_phase("read_streams_backward", refs, [=, scale = scale_](const Pass& pass, Tensors t) {
      device::ReadStreamsBackward op{
          .routing = routing(t), .dinput = t[kVector], .dprojections = t[dprojections], .scale = scale};
      take(op.dstreams, t.subspan(kFirstStream));
      take(op.dsmall, t.subspan(dprojections + 1));
      pass.stream.residual({op});
    }));
    return input;
  }

  void write(const Activation& branch) {
    Activation output = branch;
    if (unit_.dtype_of(branch.value) != unit_.dtype_of(kept_)) {
      output = {.value = unit_.stream_buffer(width_), .gradient = unit_.stream_buffer(width_)};
      unit_.forward.push_back(copy_phase(output.value, branch.value));
      unit_.prepend_backward(copy_phase(branch.gradient, output.gradient));
    }
    unit_.forward.push_back(list_phase("write_streams", operands(output, &Activation::value),
                                       [scale = scale_](const Pass& pass, Tensors t) {
                                         device::WriteStreams op{t[kKept], t[kRouteValues], {}, t[kVector], scale};
                                         take(op.streams, t.subspan(kFirstStream));
                                         pass.stream.residual({op});
                                       }));
    unit_.prepend_backward(list_phase("write_streams_backward", operands(output, &Activation::gradient),
                                      [scale = scale_](const Pass& pass, Tensors t) {
                                        device::WriteStreamsBackward op{t[kRouteValues], {}, t[kVector], scale};
                                        take(op.dstreams, t.subspan(kFirstStream));
                                        pass.stream.residual({op});
                                      }));
  }

  Ref mixing() const { return routes_.cols({kRoutes - kStreams * kStreams, kRoutes}); }

 private:
  // On the raw streams: their norms are factors of the results. HC has one matrix for all, and mHC columns for each.
  void add_projections() {
    for (int i = 0; i < kStreams; ++i) {
      const Range own = Range{i, i + 1}.scaled(width_);
      const Range results =
          Range{0, matrix_.value.box.rows.size()}.shifted(constrained_ ? 0 : i * device::kProjectionPitch);
      const Linear linear{constrained_ ? matrix_.cols(own) : matrix_,
                          {streams_.at(i).value, streams_.at(i).gradient, kept_.cols(own)},
                          projections_.cols(results)};
      unit_.forward.push_back(linear.forward(constrained_ && i > 0));
      unit_.prepend_backward(linear.input_gradient(true));
      unit_.weight_gradient.push_back(linear.weight_gradient());
      unit_.flops += 2 * linear.weight.value.box.size();
    }
  }

  std::vector<Ref> operands(const Activation& vector, Ref Activation::*which) const {
    std::vector<Ref> refs{vector.*which, kept_, routes_};
    for (const Activation& one : streams_) refs.push_back(one.*which);
    return refs;
  }

  std::vector<Ref> with_routing(std::vector<Ref> refs) const {
    refs.push_back(projections_.value);
    for (const Activation& small : small_) refs.push_back(small.value);
    return refs;
  }

  Unit& unit_;
  bool constrained_;
  float scale_;
  int64_t width_;
  Activation matrix_;
  Ref kept_, routes_;
  Activation projections_;
  std::vector<Activation> small_;
  std::array<Activation, kStreams> streams_;
};

void start_streams(Unit& unit, const ModelSettings& model) {
  for (int i = 1; i < kStreams; ++i) {
    const Activation embedding = stream(unit, 0, model.width, Access::Read);
    add_copy(unit, stream(unit, i, model.width, Access::Create), embedding);
  }
}

template <Router (*kRouter)(const Sublayer&)>
void add_connected(Unit& unit, const ModelSettings& model, const Sublayer& sublayer) {
  if (sublayer.index == 0) start_streams(unit, model);
  Connection connection(unit, kRouter(sublayer), sublayer.width, static_cast<float>(model.scaling.residual_mult));
  const Activation input = connection.read();
  connection.write(add_normed_branch(unit, sublayer, norm_with(unit, sublayer.norm_weight, model.norm_eps), input));
  scale_init(unit, model.scaling, {Role::AttentionOutput, Role::MlpDown}, 1 / std::sqrt(kStreams));
  sublayer.probes->mixing = connection.mixing();
  sublayer.probes->rule = ResidualRule{.input_norm = model.norm_eps, .scale = model.scaling.residual_mult};
  Terms& terms = sublayer.probes->terms.emplace(Terms{.averaged = true});
  for (int i = 0; i < kStreams; ++i) terms.all.push_back({slice_of(i), {0, widest(model)}});
}

// The first stream becomes scale times the sum of all.
void collapse(Unit& unit, int64_t width, float scale) {
  const Activation first = stream(unit, 0, width, Access::Update);
  const Ref sum = unit.stream_buffer(width);
  const Ref dsum = unit.stream_buffer(width);
  unit.forward.push_back(copy_phase(sum, first.value, scale));
  unit.prepend_backward(copy_phase(first.gradient, dsum));
  for (int i = 1; i < kStreams; ++i) {
    const Activation other = stream(unit, i, width, Access::Read);
    unit.forward.push_back(add_phase(sum, other.value, scale));
    unit.prepend_backward(add_phase(other.gradient, dsum));
  }
  unit.forward.push_back(copy_phase(first.value, sum));
  unit.prepend_backward(copy_phase(dsum, first.gradient, scale));
}

void collapse_and_finish(Unit& unit, const ModelSettings& model, const Parameter& norm_weight, float scale) {
  collapse(unit, std::max(model.width, model.widths.back()), scale);
  finish_stream(unit, model, norm_weight);
}

void finish_hc(Unit& unit, const ModelSettings& model, const Parameter& norm_weight) {
  if (model.sums_before_norm) return collapse_and_finish(unit, model, norm_weight, 1);
  const Norm norm = stream_norm(unit, norm_weight, model.norm_eps);
  for (int i = 0; i < kStreams; ++i) add_norm(unit, norm, stream(unit, i, model.widths.back(), Access::Update));
  collapse(unit, model.width, 1);
}

void finish_mhc(Unit& unit, const ModelSettings& model, const Parameter& norm_weight) {
  collapse_and_finish(unit, model, norm_weight, 1.0F / kStreams);
}

std::vector<Ref> all_streams(Unit& unit, const ModelSettings& model, const Cut& /*cut*/) {
  std::vector<Ref> streams(kStreams);
  for (int i = 0; i < kStreams; ++i) streams[i] = stream(unit, i, widest(model), Access::Read).value;
  return streams;
}

constexpr Depth kHyperDepth{.start = start_streams, .state = all_streams};

}  // namespace

const Design kHc{.name = "hc",
                 .add_sublayer = add_connected<hc_router>,
                 .finish = finish_hc,
                 .depth = kHyperDepth,
                 .multiplies_stream = true};
const Design kMhc{.name = "mhc",
                  .add_sublayer = add_connected<mhc_router>,
                  .finish = finish_mhc,
                  .depth = kHyperDepth,
                  .multiplies_stream = true};

}  // namespace cinch::model
