#include "tests/support/reference_model.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "tests/support/reference_designs.h"

namespace cinch::test {
namespace {

using model::Expand;

struct Reference {
  const model::ModelSettings& model;
  const Tensors& weights;
  int64_t sequence;
  Matrix stream;
  int64_t balanced_tokens;  // Each run of so many has a router loss of its own.
  double aux_loss = 0;
  std::vector<std::pair<Matrix, Matrix>> list;  // MoDA's keys and values.
  int64_t heads = 0, kv_heads = 0;              // Of the layer at hand.

  const Matrix& weight(const std::string& name) const { return weights.at(name + ".weight"); }
  Matrix normed(const std::string& norm_weight, int64_t width) const {
    const Matrix x = stream.columns({0, width});
    return (norm_weight == "model.norm" ? model.final_norm : model.norm)
               ? rms_norm(x, weight(norm_weight), model.norm_eps)
               : x;
  }
  Matrix affine(const Matrix& x, const std::string& name) const {
    Matrix y = linear(x, weight(name));
    for (int64_t i = 0; model.bias && i < std::ssize(y.values); ++i) {
      y.values[i] += weights.at(name + ".bias").values[i % y.cols];
    }
    return y;
  }
  Matrix activated(Matrix x) const {
    for (double& z : x.values) z = activation(model.activation, z);
    return x;
  }
  void add(const Matrix& branch) {
    stream.set_columns(0, stream.columns({0, branch.cols}) + model.scaling.residual_mult * branch);
  }

  void project(const std::string& name, int64_t from, int64_t to) {
    if (to <= from || (model.expand != Expand::Project && model.expand != Expand::ProjectAll)) return;
    stream.set_columns(model.expand == Expand::Project ? from : 0, linear(stream.columns({0, from}), weight(name)));
  }

  // One softmax over the sequence so far and the token's own list.
  Matrix attention_with_list(const Matrix& q, const Matrix& k, const Matrix& v, int64_t size, double scale) const {
    Matrix out(q.rows, q.cols);
    for (int64_t index = 0; index < q.rows * heads; ++index) {
      const int64_t t = index / heads;
      const int64_t own = index % heads * size;
      const int64_t shared = index % heads * kv_heads / heads * size;
      double total = 0;
      const auto meet = [&](const Matrix& keys, const Matrix& values, int64_t row) {
        double score = 0;
        for (int64_t c = 0; c < size; ++c) score += scale * q.at(t, own + c) * keys.at(row, shared + c);
        for (int64_t c = 0; c < size; ++c) out.at(t, own + c) += std::exp(score) * values.at(row, shared + c);
        total += std::exp(score);
      };
      for (int64_t row = t - t % sequence; row <= t; ++row) meet(k, v, row);
      for (const auto& [keys, values] : list) meet(keys, values, t);
      for (int64_t c = 0; c < size; ++c) out.at(t, own + c) /= total;
    }
    return out;
  }

  Matrix attend(int64_t index, const Matrix& x) {
    const std::string layer = "model.layers." + std::to_string(index) + ".";
    heads = model.heads[index];
    kv_heads = model.kv_heads[index];
    const int64_t size = weight(layer + "self_attn.q_proj").rows / heads;
    const Matrix q = rope(linear(x, weight(layer + "self_attn.q_proj")), sequence, size, model.ropes.front().theta);
    const Matrix unturned = linear(x, weight(layer + "self_attn.k_proj"));
    const Matrix k = rope(unturned, sequence, size, model.ropes.front().theta);
    const Matrix v = linear(x, weight(layer + "self_attn.v_proj"));
    const double scale = std::pow(size, model.scaling.kind == model::Scaling::Kind::Mup ? -1 : -0.5);
    const auto key_of = [&](int64_t head) { return head * kv_heads / heads; };
    const Matrix mixed =
        list.empty() ? attention(q, k, v, sequence, size, scale, key_of) : attention_with_list(q, k, v, size, scale);
    if (model.residual == "moda") list.emplace_back(unturned, v);
    return linear(mixed, weight(layer + "self_attn.o_proj"));
  }

  Matrix mlp(const std::string& layer, const Matrix& x) {
    if (weights.contains(layer + "mlp.depth_kv.weight")) {
      const Matrix both = linear(x, weight(layer + "mlp.depth_kv"));
      list.emplace_back(both.columns({0, both.cols / 2}), both.columns({both.cols / 2, both.cols}));
    }
    if (!model.is_gated()) return affine(activated(affine(x, layer + "mlp.up_proj")), layer + "mlp.down_proj");
    return model.experts > 0 ? mixture(layer + "mlp.", x) : gated(layer + "mlp.", x);
  }

  void run_pre_ln() {
    int64_t before = model.width;
    for (int64_t index = 0; index < model.layers(); ++index) {
      const std::string layer = "model.layers." + std::to_string(index) + ".";
      const int64_t width = model.widths[index];
      if (model.expand == Expand::Zero && width > before)
        stream.set_columns(before, Matrix(stream.rows, width - before));
      project(layer + "expand", before, width);
      if (model.has_attention()) add(attend(index, normed(layer + "input_layernorm", width)));
      add(mlp(layer, normed(layer + "post_attention_layernorm", width)));
      before = width;
    }
    stream.set_columns(0, normed("model.norm", before));
    project("model.expand", before, model.width);
  }

  void run_plain() {
    stream = stream.columns({0, model.width});
    for (int64_t index = 0; index < model.layers(); ++index) {
      const Matrix next = affine(activated(stream), "model.layers." + std::to_string(index) + ".linear");
      stream = model.skip > 0 ? next + model.skip * stream : next;
    }
  }

  Matrix gated(const std::string& prefix, const Matrix& x) const {
    return affine(swiglu(affine(x, prefix + "gate_proj"), affine(x, prefix + "up_proj")), prefix + "down_proj");
  }

  // Every expert computes every token, and the choices pick from that.
  Matrix mixture(const std::string& prefix, const Matrix& x) {
    const Matrix logits = linear(x, weight(prefix + "gate"));
    const Routes routes = route(logits, model.top_k);
    Matrix out(x.rows, x.cols);
    for (int64_t expert = 0; expert < model.experts; ++expert) {
      const Matrix y = gated(prefix + "experts." + std::to_string(expert) + ".", x);
      for (int64_t choice = 0; choice < std::ssize(routes.experts); ++choice) {
        const int64_t t = choice / model.top_k;
        for (int64_t c = 0; c < x.cols && routes.experts[choice] == expert; ++c)
          out.at(t, c) += routes.weights.values[choice] * y.at(t, c);
      }
    }
    for (int64_t first = 0; first < x.rows; first += balanced_tokens) {
      const Matrix own = logits.transposed().columns({first, first + balanced_tokens}).transposed();
      aux_loss += router_loss(own, route(own, model.top_k).counts) * static_cast<double>(balanced_tokens) /
                  static_cast<double>(x.rows);
    }
    return out;
  }
};

}  // namespace

double activation(const std::string& name, double z) {
  if (name == "relu") return std::max(z, 0.0);
  if (name == "gelu") return z * std::erfc(-z / std::sqrt(2.0)) / 2;
  if (name == "tanh") return std::tanh(z);
  return name == "silu" ? z / (1 + std::exp(-z)) : z;
}

Losses reference_loss(const model::ModelSettings& model, const Tensors& weights, const std::vector<int32_t>& tokens,
                      const std::vector<int32_t>& targets, int64_t sequence, int64_t micro_batch) {
  const int64_t count = std::ssize(tokens);
  const int64_t widest = std::max(model.width, *std::max_element(model.widths.begin(), model.widths.end()));
  Reference run{model, weights, sequence, Matrix(count, widest),
                (model.balance_over_micro_batch ? micro_batch : 1) * sequence};
  const Matrix& embedding = run.weight("model.embed_tokens");
  for (int64_t t = 0; t < count; ++t) {
    for (int64_t c = 0; c < model.width; ++c) {
      run.stream.at(t, c) = model.scaling.embedding_mult * embedding.at(tokens[t], c);
    }
  }
  if (model.kind == model::Kind::PlainMlp) {
    run.run_plain();
  } else if (model.residual == "pre_ln" || model.residual == "moda") {
    run.run_pre_ln();
  } else {
    run.stream = reference_design(model, weights, run.stream, [&](int64_t k, const Matrix& x) {
      const std::string layer = "model.layers." + std::to_string(k / 2) + ".";
      return k % 2 == 0 ? run.attend(k / 2, x) : run.mlp(layer, x);
    });
  }
  const Matrix& head = model.tie_embeddings ? embedding : run.weight("lm_head");
  const Matrix logits = linear(run.stream.columns({0, head.cols}), head);
  const Matrix losses = cross_entropy(1 / model.scaling.width_mult * logits, targets);
  return {std::accumulate(losses.values.begin(), losses.values.end(), 0.0) / static_cast<double>(count), run.aux_loss};
}

}  // namespace cinch::test
