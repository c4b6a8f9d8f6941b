#include <algorithm>

#include "optim/optimizer.h"
#include "optim/schedule.h"

namespace cinch::optim {
namespace {

using Kind = OptimizerSettings::Kind;
using MuonScale = OptimizerSettings::MuonScale;

constexpr const char* kMuonMomentum = "muon_momentum";

void read_adamw(Settings& settings, OptimizerSettings& optimizer) {
  const std::vector<double> betas = settings.reals("optimizer.betas", kBelowOne, {{0.9, 0.999}});
  if (betas.size() != 2) settings.refuse("optimizer.betas", "expected two numbers, such as [0.9, 0.95]");
  optimizer.beta1 = betas[0];
  optimizer.beta2 = betas[1];
  // With an eps that f32 rounds to zero, a weight without gradient would become 0 / 0.
  optimizer.eps = settings.real("optimizer.eps", {.min = 1e-30}, 1e-8);
}

void read_sgd(Settings& settings, OptimizerSettings& optimizer) {
  optimizer.momentum = settings.real("optimizer.momentum", kBelowOne, 0);
  optimizer.dampening = settings.real("optimizer.dampening", {.max = 1}, 0);
  optimizer.nesterov = settings.flag("optimizer.nesterov", false);
  if (optimizer.nesterov && (optimizer.momentum == 0 || optimizer.dampening != 0)) {
    settings.refuse("optimizer.nesterov", "needs optimizer.momentum above 0 and no optimizer.dampening");
  }
}

void read_muon(Settings& settings, bool sliding, OptimizerSettings& optimizer) {
  optimizer.momentum = settings.real("optimizer.momentum", kBelowOne, 0.95);
  optimizer.nesterov = settings.flag("optimizer.nesterov", true);
  if (!sliding && settings.is("optimizer.muon_scale", "sliding"))
    settings.refuse("optimizer.muon_scale", "needs model.scaling.kind: sliding; or choose original or match_rms_adamw");
  Keys scales{"original", "match_rms_adamw"};
  scales.insert(sliding ? scales.begin() : scales.end(), "sliding");  // The first is the default.
  const std::string scale = settings.choice("optimizer.muon_scale", scales);
  optimizer.muon_scale = scale == "original"  ? MuonScale::Original
                         : scale == "sliding" ? MuonScale::Sliding
                                              : MuonScale::MatchRmsAdamW;
  // Left out, it is not recorded, and so follows a later change of optimizer.lr.
  if (!settings.has("optimizer.adamw_lr")) return;
  const double peak = Schedule::read_peak(settings);
  if (peak < 1e-30) settings.refuse("optimizer.adamw_lr", "needs optimizer.lr above 0, whose schedule it follows");
  optimizer.adamw_ratio = settings.real("optimizer.adamw_lr", kNonNegative) / peak;
}

}  // namespace

Keys OptimizerSettings::keys() {
  return {"optimizer.kind",          "optimizer.betas",      "optimizer.eps",          "optimizer.momentum",
          "optimizer.dampening",     "optimizer.nesterov",   "optimizer.weight_decay", "optimizer.decay_norms",
          "optimizer.clip",          "optimizer.muon_scale", "optimizer.adamw_lr",     "optimizer.lr_mults",
          "optimizer.weight_decays", "optimizer.freeze"};
}

OptimizerSettings OptimizerSettings::read(Settings& settings, HasFactors has_factors) {
  const std::string name = settings.choice("optimizer.kind", {"adamw", "sgd", "muon"});
  const Kind kind = name == "adamw" ? Kind::AdamW : name == "sgd" ? Kind::Sgd : Kind::Muon;
  OptimizerSettings optimizer{kind};
  kind == Kind::Sgd ? read_sgd(settings, optimizer) : read_adamw(settings, optimizer);
  if (kind == Kind::Muon) read_muon(settings, has_factors.muon, optimizer);
  optimizer.weight_decay = settings.real("optimizer.weight_decay", kNonNegative,
                                         kind == Kind::AdamW  ? 0.01
                                         : kind == Kind::Muon ? 0.1
                                                              : 0);
  optimizer.decay_norms = settings.flag("optimizer.decay_norms", false);
  // The gradient's norm changes with the shape, so a fixed limit would undo SGD's factors.
  optimizer.clip = settings.real("optimizer.clip", kNonNegative, has_factors.sgd && kind == Kind::Sgd ? 0 : 1);
  optimizer.tensors = TensorRules::read(settings);
  return optimizer;
}

std::vector<std::string> OptimizerSettings::state_names(const Parameter& parameter) const {
  if (kind_for(parameter) == Kind::Muon) return {kMuonMomentum};
  if (kind != Kind::Sgd) return {"adam_mean", "adam_variance"};
  if (momentum > 0) return {"sgd_velocity"};
  return {};
}

std::vector<std::string> OptimizerSettings::state_names() const {
  std::vector<std::string> names = state_names(Parameter{});
  if (kind == Kind::Muon) names.emplace_back(kMuonMomentum);
  return names;
}

bool OptimizerSettings::keeps(const std::string& state, const Parameter& parameter) const {
  const std::vector<std::string> names = state_names(parameter);
  return !freezes(parameter) && std::ranges::find(names, state) != names.end();
}

}  // namespace cinch::optim
