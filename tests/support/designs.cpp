#include "tests/support/designs.h"

#include <cmath>

#include "io/checkpoint/safetensors.h"

namespace cinch::test {

std::vector<Overrides> design_recipes() {
  std::vector<Overrides> recipes{{"model.residual=moda", "model.widths=null", "model.kv_heads=2"}};
  for (const std::string design :
       {"sandwich", "lns", "deepnorm", "keel", "hc", "mhc", "full_attnres", "{kind: block_attnres, block: 3}"}) {
    recipes.push_back({"model.residual=" + design});
  }
  return recipes;
}

std::vector<Overrides> kind_recipes() {
  const auto of = [](const std::string& keys) {
    return Overrides{"model={vocab: 37, width: 16, layers: 3, " + keys + "}"};
  };
  return {of("kind: residual_mlp, activation: relu, norm: false, final_norm: false, bias: true, widths: [21, 9, 13], "
             "mlp_inner: [12, 6, 18], expand: project, scaling: {kind: sliding, group: 6}"),
          of("kind: residual_mlp, moe: {experts: 3, top_k: 2, inner: 8}, scaling: {kind: sliding, group: 2}"),
          of("kind: plain_mlp, activation: gelu, widths: [21, 5, 26]"),
          of("kind: plain_mlp, activation: tanh, skip: 0.7, tie_embeddings: true"),
          of("kind: plain_mlp, activation: linear, bias: false, widths: [7, 30, 9]"),
          of("bias: true, widths: [21, 9, 13], heads: [6, 3, 4], kv_heads: [2, 3, 1], head_size: 6, "
             "mlp_inner: [9, 20, 5], tie_embeddings: true, scaling: {kind: sliding, attention_beta: 3}"),
          of("activation: silu, norm: false, heads: [4, 8, 4], scaling: {init_std: 0.15}"),
          of("activation: gelu, bias: true, residual: moda, widths: [24, 16, 32], head_size: 4, kv_heads: 2, "
             "scaling: {kind: sliding, beta: 4, attention_beta: 4}")};
}

std::vector<Overrides> option_recipes() {
  const auto experts = [](const std::string& keys) {
    return "model.moe={experts: 5, top_k: 2, inner: 8, " + keys + "}";
  };
  return {{"model.qk_norm=head", "model.kv_heads=2", "model.attention_bias=qkvo", "model.window=[3, 0]",
           "model.z_loss=0.1", "model.rope=[yarn, none]", "model.rope_scaling={factor: 4, original_length: 64}"},
          {"model.qk_norm=projection", "model.kv_heads=2", "model.attention_bias=qkv", "model.norm_position=after",
           "model.rope=[llama3, linear]", "model.rope_theta=[50, 500]",
           "model.rope_scaling={factor: 4, original_length: 16}",
           "model.multipliers={embedding: 8, residual: 0.25, attention: 0.7, logits: 0.6}"},
          {"model.mlp_ratio=null", experts("shared: 2, normalize: false"), "model.window=2", "model.rope=none"},
          norm_after() + Overrides{"model.residual=moda", "model.head_size=6", "model.kv_heads=2", "model.qk_norm=head",
                                   "model.window=3", "model.mlp_ratio=null", experts("shared: 1, bias_rate: 0.05")},
          norm_after() + Overrides{"model.residual=mhc", "model.qk_norm=projection", "model.kv_heads=1"},
          norm_after() + Overrides{"model.residual=full_attnres", "model.attention_bias=qkvo"}};
}

Overrides starting_from(const Scratch& scratch, const Overrides& recipe, const Tensors& weights) {
  const fs::path file = scratch / "start.safetensors";
  io::write_safetensors(file, plan_of("", recipe).tensor_shapes(),
                        [&](const TensorShape& tensor, const Box& box, std::span<float> values) {
                          std::copy_n(&weights.at(tensor.name).values[box.rows.begin * box.cols.size()], box.size(),
                                      values.begin());
                        });
  return recipe + Overrides{"model.init_from=" + file.string()};
}

Overrides scrambled(const Scratch& scratch, const Overrides& recipe) {
  const Rig rig(tiny_run(scratch, recipe));
  Tensors weights = rig.whole(parallel::kWeights);
  uint64_t seed = 0;
  for (const Parameter& parameter : rig.plan.parameters) {
    if (parameter.init != Init::Ones) continue;
    Matrix& weight = weights.at(parameter.shape.name);
    // mHC's biases start where its sigmoids are flat.
    const double kept = parameter.init_scale > 1 ? 0.2 : 1;
    // Products with a normed vector stay near 1 at any width. HC's read weights must not sum to nearly zero, or the
    // norm after them would magnify all rounding.
    const bool moves_reads =
        parameter.shape.name.ends_with("mix_static") || parameter.shape.name.ends_with("mix_scale");
    const double noise = moves_reads ? 0.05 : std::min(0.2, 1 / std::sqrt(static_cast<double>(weight.cols)));
    weight = kept * weight + Matrix::random(weight.rows, weight.cols, ++seed, noise);
  }
  return starting_from(scratch, recipe, weights);
}

double size_of_gradient(const Tensors& gradients, const std::string& name) {
  const auto module_of = [&](const std::string& tensor) {
    return tensor.substr(0, tensor.find(name.ends_with("k_proj.bias") ? "k_proj." : "hc."));
  };
  double size = 0;
  for (const auto& [other, gradient] : gradients) {
    if (module_of(other) == module_of(name)) size = std::hypot(size, gradient.norm());
  }
  return size;
}

}  // namespace cinch::test
