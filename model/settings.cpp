#include "model/settings.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "core/random.h"
#include "core/text.h"
#include "model/model.h"
#include "model/residual/design.h"
#include "model/sizing.h"
#include "model/widths.h"

namespace cinch::model {
namespace {

constexpr int64_t kMaxVocab = 1 << 24;
constexpr int64_t kMaxExperts = 1024;
constexpr int64_t kMaxExpertsInAll = 1 << 16;

// `names` are in the order of the enum.
template <typename Enum>
Enum read_enum(Settings& settings, const std::string& key, const Keys& names) {
  return static_cast<Enum>(std::ranges::find(names, settings.choice(key, names)) - names.begin());
}

void read_plain_parts(Settings& settings, ModelSettings& model) {
  model.activation = settings.choice("model.activation", {"relu", "gelu", "tanh", "silu", "linear"}, " in a plain_mlp");
  model.bias = settings.flag("model.bias", true);
  model.norm = model.final_norm = false;
  for (const char* key : {"model.norm", "model.final_norm"}) {
    if (settings.has(key) && settings.flag(key, false)) settings.refuse(key, "a plain_mlp has no norms; remove it");
  }
  if (settings.has("model.moe")) settings.refuse("model.moe", "a plain_mlp has no experts; remove it");
  model.skip = settings.real("model.skip", {.max = 1}, 0);
}

// A micro-batch of several sequences that is asked for is part of the recipe, unless the balance is given too.
void read_balance(Settings& settings, ModelSettings& model) {
  Keys balances{"sequence", "micro_batch", "replicas"};
  if (settings.has("train.micro_batch") && !settings.is("train.micro_batch", "1")) std::swap(balances[0], balances[1]);
  const std::string balance = settings.choice("model.moe.balance", balances);
  model.balance_over_micro_batch = balance != "sequence";
  model.balance_over_replicas = balance == "replicas";
}

void read_block_parts(Settings& settings, ModelSettings& model, int64_t layers) {
  model.activation = settings.choice("model.activation", {"swiglu", "relu", "gelu", "tanh", "silu", "linear"});
  model.bias = settings.flag("model.bias", false);
  model.norm = settings.flag("model.norm", true);
  model.norm_after = settings.choice("model.norm_position", {"before", "after"}) == "after";
  if (model.norm_after && !model.norm)
    settings.refuse("model.norm_position", "model.norm is false; remove one of them");
  model.final_norm = settings.flag("model.final_norm", true);
  if (!settings.has("model.moe")) return;
  if (!model.is_gated() || model.bias) {
    settings.refuse(model.bias ? "model.bias" : "model.activation",
                    "experts are SwiGLU without biases; remove it, or set model.moe=null");
  }
  model.experts = settings.integer("model.moe.experts", {.max = kMaxExperts});
  model.top_k = settings.integer("model.moe.top_k", {.max = model.experts});
  model.shared_experts = settings.integer("model.moe.shared", {.min = 0, .max = kMaxExperts}, 0);
  model.normalizes_top_k = settings.flag("model.moe.normalize", true);
  if (settings.has("model.moe.bias_rate")) model.bias_rate = settings.real("model.moe.bias_rate", {.max = 1});
  model.aux_weight = settings.real("model.moe.aux_weight", kNonNegative, model.bias_rate ? 0 : 0.01);
  read_balance(settings, model);
  if (model.experts * layers > kMaxExpertsInAll) {
    settings.refuse("model.moe.experts", fmt::format("times model.layers = {} is over the limit of {}", layers,
                                                     with_commas(kMaxExpertsInAll)));
  }
}

void read_attention(Settings& settings, ModelSettings& model) {
  model.windows.resize(model.layers());
  model.ropes.resize(model.layers());
  if (!model.has_attention()) return;
  model.qk_norm = read_enum<QkNorm>(settings, "model.qk_norm", {"none", "head", "projection"});
  model.attention_bias = read_enum<AttentionBias>(settings, "model.attention_bias", {"none", "qkv", "qkvo"});
  model.ropes = Rope::read(settings, model.layers());
  const char* key = "model.window";
  if (!settings.has(key)) return;
  model.windows = by_layer(
      settings, key, model.layers(),
      settings.is_list(key) ? settings.integers(key, {.min = 0}) : std::vector{settings.integer(key, {.min = 0})});
}

std::vector<int64_t> read_width_list(Settings& settings, const Sizing& sizing, int64_t layers) {
  std::vector<int64_t> widths = read_per_layer(settings, "model.widths", "width", kMaxWidth, layers);
  for (int64_t layer = 0; layer < layers; ++layer) {
    if (widths[layer] % sizing.width_multiple(layer) != 0) {
      settings.refuse("model.widths", fmt::format("holds {}, but {}", widths[layer], sizing.head_rule(layer)));
    }
  }
  return widths;
}

int64_t read_turning_layer(Settings& settings, const std::string& shape, int64_t layers) {
  if (shape == "growing") return 1;
  if (shape == "shrinking") return layers;
  const IntegerLimits inside{.min = 2, .max = layers - 1};
  if (shape == "diamond") return settings.integer("model.widths.peak_layer", inside, (layers + 1) / 2);
  return settings.integer("model.widths.bottleneck_layer", inside, waist_layer(kUsualWaist, layers));
}

std::vector<int64_t> read_profile(Settings& settings, const ModelSettings& model, const Sizing& sizing,
                                  const std::string& shape, int64_t layers) {
  if (model.kind == Kind::PlainMlp) settings.refuse("model.widths", "a plain_mlp takes a list of widths, or null");
  if (layers < 3) {
    settings.refuse("model.layers", "a profile of widths needs at least 3 layers; add some, or set model.widths=null");
  }
  if (const std::string key = sizing.key_out_of_proportion(); !key.empty()) {
    const char* whole_heads = "leave out model.heads and model.kv_heads, which model.kv_group replaces; ";
    settings.refuse(key, fmt::format("a profile is solved for blocks that grow in proportion to their width; {}list "
                                     "model.widths, or set model.widths=null",
                                     sizing.listed_key.empty() ? whole_heads : ""));
  }
  const int64_t multiple = sizing.width_multiple(0);
  std::vector<int64_t> widths = solve_widths(
      {.reference_width = model.width,
       .layers = layers,
       .turning_layer = read_turning_layer(settings, shape, layers),
       .turns_at_peak = shape == "diamond",
       .narrowest_ratio = settings.real("model.widths.bottleneck_ratio", {.min = 1e-6, .max = 1}, 0.3),
       .quantum = settings.integer("model.widths.quantum", {.max = kMaxWidth}, std::lcm<int64_t>(32, multiple)),
       .matches_before_rounding = shape == "bowtie" && (sizing.kv_group == 1 || !sizing.heads.empty()),
       .kv_ratio = sizing.kv_ratio(),
       .mlp_ratio = sizing.inner_at(static_cast<double>(model.mlps()), layers),
       .experts = model.experts,
       .attention_ratio = sizing.attention_at(1, layers),
       .mlp_matrices = model.is_gated() ? 3 : 2});
  for (const int64_t width : widths) {
    if (width == 0) {
      settings.refuse("model.widths.quantum",
                      "rounds the narrowest layer to 0; lower it, or raise model.width or bottleneck_ratio");
    }
    if (width > kMaxWidth) settings.refuse("model.width", fmt::format("gives a layer over the limit of {}", kMaxWidth));
    if (width % multiple != 0) {
      settings.refuse("model.widths.quantum",
                      fmt::format("gives a layer of width {}, but {}", width, sizing.head_rule(0)));
    }
  }
  return widths;
}

std::vector<int64_t> read_widths(Settings& settings, const ModelSettings& model, const Sizing& sizing, int64_t layers) {
  if (settings.is_list("model.widths")) return read_width_list(settings, sizing, layers);
  // A map that leaves out the shape means a bowtie.
  const Keys shapes = settings.has("model.widths") ? width_shapes() : Keys{"constant"};
  if (const std::string shape = settings.choice("model.widths.shape", shapes); shape != "constant") {
    return read_profile(settings, model, sizing, shape, layers);
  }
  for (int64_t layer = 0; layer < layers; ++layer) {
    if (model.width % sizing.width_multiple(layer) != 0) settings.refuse("model.width", sizing.head_rule(layer));
  }
  std::vector<int64_t> widths(layers, model.width);
  return widths;
}

bool all_equal(const std::vector<int64_t>& values) {
  return std::ranges::count(values, values.front()) == std::ssize(values);
}

void read_residual(Settings& settings, ModelSettings& model) {
  model.residual = settings.kind("model.residual", design_names(), {"block_attnres", "hc"});
  if (model.residual == "block_attnres") {
    const int64_t for_eight = std::max<int64_t>(1, std::llrint(static_cast<double>(model.layers()) / 4));
    model.block = settings.integer("model.residual.block", {}, for_eight);
  }
  if (model.residual == "hc") model.sums_before_norm = settings.flag("model.residual.sum_before_norm", false);
  if (model.residual == "pre_ln") return;
  if (!model.has_attention()) {
    settings.refuse("model.residual", "only model.kind = transformer has a choice of designs; use pre_ln");
  }
  if (!model.norm || !model.final_norm) {
    settings.refuse(model.norm ? "model.final_norm" : "model.norm",
                    fmt::format("model.residual = {} needs its norms; only pre_ln does without", model.residual));
  }
  if (model.expand != Expand::Carry) {
    settings.refuse("model.expand", fmt::format("model.residual = {} takes only carry", model.residual));
  }
  if (model.norm_after && (model.residual == "sandwich" || model.residual == "deepnorm" || model.residual == "keel")) {
    settings.refuse("model.norm_position",
                    fmt::format("model.residual = {} has its own norm after each branch; remove it", model.residual));
  }
  if (model.residual != "moda") return;
  if (!all_equal(model.kv_heads)) {
    settings.refuse("model.kv_heads",
                    "model.residual = moda needs as many key/value heads in all layers; give one number");
  }
  if (!all_equal(model.head_sizes)) {
    settings.refuse(all_equal(model.widths) ? "model.heads" : "model.widths",
                    "model.residual = moda needs one head size in all layers; set model.head_size, or "
                    "model.widths=null and one number of heads");
  }
}

void check_plain(const Settings& settings, const ModelSettings& model) {
  if (model.expand != Expand::Carry) {
    settings.refuse("model.expand", "the layers of a plain_mlp change the width themselves; remove it");
  }
  if (model.skip > 0 && model.inners != model.widths) {
    settings.refuse("model.skip", "needs all layers as wide as model.width; remove it, or set model.widths=null");
  }
  if (model.tie_embeddings && model.head_width() != model.width) {
    settings.refuse("model.tie_embeddings", "needs the last layer of a plain_mlp as wide as model.width");
  }
}

void check_tuned_shape(Settings& settings, const ModelSettings& model) {
  const std::string key = "model.scaling.tuned_for";
  if (!settings.has(key) || settings.integer(key, {.min = 0}) == shape_digest(model) || model.scaling.stds.empty())
    return;
  settings.refuse(key,
                  "model.scaling.stds was tuned for a model of another shape; set model.scaling.stds=null, and tune "
                  "again with `cinch analyze --tune`");
}

void check_stds(const Settings& settings, const ModelSettings& model) {
  std::map<std::string, double> unmet = model.scaling.stds;
  Keys drawn;
  for (const Parameter& parameter : list_parameters(build_units(model, {}))) {
    const std::string& name = parameter.shape.name;
    if (parameter.init != Init::Ones || is_branch_bias(parameter.role)) drawn.push_back(name);
    if (parameter.init != Init::Ones) unmet.erase(name);
  }
  if (unmet.empty()) return;
  const std::string name = printable(unmet.begin()->first);
  settings.refuse("model.scaling.stds", fmt::format("{} is none of the model's drawn matrices and biases; the nearest "
                                                    "name is {}",
                                                    name, nearest(name, drawn)));
}

}  // namespace

std::string layer_prefix(int64_t layer) { return fmt::format("model.layers.{}.", layer); }

Keys ModelSettings::keys() {
  Keys keys = Scaling::keys();
  for (std::string& key : Rope::keys()) keys.push_back(std::move(key));
  for (const Keys& names :
       {Keys{"kind", "vocab", "width", "layers", "heads", "kv_heads", "kv_group", "head_size", "expand", "widths"},
        Keys{"widths.shape", "widths.bottleneck_layer", "widths.peak_layer", "widths.bottleneck_ratio",
             "widths.quantum"},
        Keys{"mlp_ratio", "mlp_inner", "recipe", "recipe.kind", "recipe.alpha", "recipe.attention_alpha"},
        Keys{"moe.experts", "moe.top_k", "moe.inner", "moe.aux_weight", "moe.balance"},
        Keys{"moe.shared", "moe.normalize", "moe.bias_rate"}, Keys{"qk_norm", "attention_bias", "window"},
        Keys{"residual", "residual.kind", "residual.block", "residual.sum_before_norm"},
        Keys{"activation", "bias", "norm", "norm_position", "final_norm", "skip"},
        Keys{"norm_eps", "z_loss", "tie_embeddings", "init_from", "init_checksum", "scaling.tuned_for"}}) {
    for (const std::string& name : names) keys.push_back("model." + name);
  }
  return keys;
}

ModelSettings ModelSettings::read(Settings& settings) {
  ModelSettings model;
  model.kind = read_enum<Kind>(settings, "model.kind", {"transformer", "residual_mlp", "plain_mlp"});
  model.vocab = settings.integer("model.vocab", {.max = kMaxVocab});
  model.width = settings.integer("model.width", {.max = kMaxWidth});
  const int64_t layers = settings.integer("model.layers", {.max = kMaxLayers});
  model.kind == Kind::PlainMlp ? read_plain_parts(settings, model) : read_block_parts(settings, model, layers);
  const Sizing sizing = Sizing::read(settings, model, layers);
  model.widths = read_widths(settings, model, sizing, layers);
  sizing.size_layers(settings, model);
  if (model.shared_experts * std::ranges::max(model.inners) > kMaxInner) {
    settings.refuse("model.moe.shared", fmt::format("times an expert's inner size is over the limit of {}", kMaxInner));
  }
  read_attention(settings, model);
  model.expand = read_enum<Expand>(settings, "model.expand", {"carry", "zero", "project", "project_all"});
  read_residual(settings, model);
  model.norm_eps = settings.real("model.norm_eps", kNonNegative, 1e-5);
  model.z_loss = settings.real("model.z_loss", {.max = 1e6}, 0);
  model.tie_embeddings = settings.flag("model.tie_embeddings", false);
  if (model.kind == Kind::PlainMlp) check_plain(settings, model);
  model.scaling = Scaling::read(settings, model, sizing);
  check_tuned_shape(settings, model);
  if (!model.scaling.stds.empty()) check_stds(settings, model);
  model.init_from = settings.input_path("model.init_from");
  // This does not enter the computation. Runs check it, in train/setup/initial_weights.h.
  if (settings.has("model.init_checksum")) settings.integer("model.init_checksum", {.min = 0, .max = INT64_MAX});
  return model;
}

int64_t shape_digest(const ModelSettings& model) {
  std::string shape = fmt::format("{} {} {} {} {} {}", static_cast<int>(model.kind), model.width, model.experts,
                                  model.top_k, model.activation, model.residual);
  for (const auto* sizes : {&model.widths, &model.inners, &model.heads, &model.kv_heads, &model.head_sizes}) {
    shape += as_list(*sizes);
  }
  return static_cast<int64_t>(Random(0, shape).bits(0) >> 33);
}

}  // namespace cinch::model
