#include "tests/support/reference_designs.h"

#include <cmath>

namespace cinch::test {
namespace {

constexpr int64_t kStreams = 4;

Matrix unit_rms(const Matrix& x, double eps) {
  Matrix ones(1, x.cols);
  ones.values.assign(x.cols, 1);
  return rms_norm(x, ones, eps);
}

// Each row of x times its entry in a column of `factors`.
Matrix weighted(const Matrix& factors, int64_t column, Matrix x) {
  for (int64_t i = 0; i < std::ssize(x.values); ++i) x.values[i] *= factors.at(i / x.cols, column);
  return x;
}

Matrix normalized_rows(Matrix x, double delta) {
  for (int64_t r = 0; r < x.rows; ++r) {
    double sum = delta;
    for (int64_t c = 0; c < x.cols; ++c) sum += x.at(r, c);
    for (int64_t c = 0; c < x.cols; ++c) x.at(r, c) /= sum;
  }
  return x;
}

Matrix softmax(Matrix x) {
  for (double& value : x.values) value = std::exp(value);
  return normalized_rows(x, 0);
}

Matrix centered(Matrix x) {
  for (int64_t r = 0; r < x.rows; ++r) {
    double sum = 0;
    for (int64_t c = 0; c < x.cols; ++c) sum += x.at(r, c);
    for (int64_t c = 0; c < x.cols; ++c) x.at(r, c) -= sum / static_cast<double>(x.cols);
  }
  return x;
}

struct Designs {
  const model::ModelSettings& model;
  const Tensors& weights;
  const ReferenceBranch& branch;
  double eps = model.norm_eps;
  int64_t sublayers = 2 * model.layers();

  static std::string layer(int64_t k) { return "model.layers." + std::to_string(k / 2) + "."; }
  const Matrix& own(int64_t k, const std::string& name) const {
    return weights.at((k == sublayers ? "model." : layer(k) + (k % 2 == 0 ? "self_attn." : "mlp.")) + name);
  }
  const Matrix& norm_weight(int64_t k) const {
    return weights.at(layer(k) + (k % 2 == 0 ? "input_layernorm.weight" : "post_attention_layernorm.weight"));
  }
  Range cols(int64_t k) const { return {0, model.widths[std::min(k, sublayers - 1) / 2]}; }
  Matrix f(int64_t k, const Matrix& input) const { return model.scaling.residual_mult * branch(k, input); }
  Matrix normed_f(int64_t k, const Matrix& x) const { return f(k, rms_norm(x, norm_weight(k), eps)); }
  Matrix post(int64_t k, const Matrix& x) const { return rms_norm(x, own(k, "post_norm.weight"), eps); }
  Matrix finished(Matrix x, double final_eps) const {
    x.set_columns(0, rms_norm(x.columns(cols(sublayers)), weights.at("model.norm.weight"), final_eps));
    return x;
  }

  Matrix updated(int64_t k, const Matrix& x) const {
    const auto twice = static_cast<double>(sublayers);
    if (model.residual == "sandwich") return x + post(k, normed_f(k, x));
    if (model.residual == "lns") return x + f(k, 1 / std::sqrt(k / 2 + 1) * rms_norm(x, norm_weight(k), eps));
    if (model.residual == "deepnorm")
      return rms_norm(centered(std::pow(twice, 0.25) * x + f(k, x)), norm_weight(k), eps);
    return k == 0 ? x + normed_f(k, x) : post(k, (k == 1 ? 1 : twice) * x + normed_f(k, x));
  }

  Matrix one_stream(Matrix stream) const {
    for (int64_t k = 0; k < sublayers; ++k) stream.set_columns(0, updated(k, stream.columns(cols(k))));
    return finished(stream, eps);
  }

  // Columns: N to read with, N to write with, and the mix [to, from].
  Matrix hc_routes(int64_t k, const std::vector<Matrix>& x) const {
    Matrix routes(x[0].rows, kStreams * (kStreams + 2));
    for (int64_t i = 0; i < kStreams; ++i) {
      const Matrix a = linear(unit_rms(x[i], 1e-8), own(k, "hc.mix_proj.weight"));
      const Matrix b = linear(unit_rms(x[i], 1e-8), own(k, "hc.write_proj.weight"));
      for (int64_t t = 0; t < a.rows; ++t) {
        for (int64_t j = 0; j <= kStreams; ++j) {
          routes.at(t, j == 0 ? i : (j + 1) * kStreams + i) =
              own(k, "hc.mix_static").at(i, j) + own(k, "hc.mix_scale").at(0, 0) * std::tanh(a.at(t, j));
        }
        routes.at(t, kStreams + i) =
            own(k, "hc.write_static").at(0, i) + own(k, "hc.write_scale").at(0, 0) * std::tanh(b.at(t, 0));
      }
    }
    return routes;
  }

  Matrix mhc_routes(int64_t k, const std::vector<Matrix>& x) const {
    Matrix all(x[0].rows, kStreams * x[0].cols);
    for (int64_t i = 0; i < kStreams; ++i) all.set_columns(i * x[0].cols, x[i]);
    Matrix routes = linear(unit_rms(all, 1e-6), own(k, "mhc.proj.weight"));
    for (int64_t t = 0; t < routes.rows; ++t) {
      Matrix logits(kStreams, kStreams);
      for (int64_t r = 0; r < routes.cols; ++r) {
        const int64_t group = std::min<int64_t>(r / kStreams, 2);
        const double value = own(k, "mhc.scale").at(0, group) * routes.at(t, r) + own(k, "mhc.bias").at(0, r);
        if (group == 2) logits.values[r - 2 * kStreams] = value;
        routes.at(t, r) = (group == 0 ? 1 : 2) / (1 + std::exp(-value));
      }
      const Matrix mix = sinkhorn(logits);
      std::copy(mix.values.begin(), mix.values.end(), &routes.at(t, 2 * kStreams));
    }
    return routes;
  }

  Matrix many_streams(const Matrix& embedding) const {
    std::vector<Matrix> streams(kStreams, embedding);
    for (int64_t k = 0; k < sublayers; ++k) {
      std::vector<Matrix> x = streams;
      for (Matrix& one : x) one = one.columns(cols(k));
      const Matrix routes = model.residual == "hc" ? hc_routes(k, x) : mhc_routes(k, x);
      const auto mixed = [&](int64_t first) {
        Matrix sum(x[0].rows, x[0].cols);
        for (int64_t i = 0; i < kStreams; ++i) sum = sum + weighted(routes, first + i, x[i]);
        return sum;
      };
      const Matrix y = normed_f(k, mixed(0));
      for (int64_t j = 0; j < kStreams; ++j) {
        streams[j].set_columns(0, mixed((2 + j) * kStreams) + weighted(routes, kStreams + j, y));
      }
    }
    const bool each = model.residual == "hc" && !model.sums_before_norm;
    Matrix sum(embedding.rows, embedding.cols);
    for (const Matrix& one : streams) sum = sum + (each ? finished(one, eps) : one);
    return each ? sum : finished((model.residual == "hc" ? 1.0 : 1.0 / kStreams) * sum, eps);
  }

  Matrix mix(int64_t k, const std::vector<Matrix>& sources) const {
    Matrix logits(sources[0].rows, std::ssize(sources));
    for (int64_t i = 0; i < logits.cols; ++i) {
      logits.set_columns(
          i, linear(rms_norm(sources[i].columns(cols(k)), own(k, "depth.key_gain"), 1e-5), own(k, "depth.query")));
    }
    Matrix sum(sources[0].rows, sources[0].cols);
    for (int64_t i = 0; i < logits.cols; ++i) sum = sum + weighted(softmax(logits), i, sources[i]);
    return sum;
  }

  Matrix from_sources(const Matrix& embedding) const {
    std::vector<Matrix> sources{embedding};
    for (int64_t k = 0; k < sublayers; ++k) {
      const Matrix y = k == 0 ? normed_f(k, embedding.columns(cols(k)))
                              : f(k, rms_norm(mix(k, sources).columns(cols(k)), norm_weight(k), 1e-5));
      if (k % model.block == 0) sources.emplace_back(embedding.rows, embedding.cols);
      sources.back().set_columns(0, sources.back().columns(cols(k)) + y);
    }
    return finished(mix(sublayers, sources), 1e-5);
  }
};

}  // namespace

Matrix sinkhorn(Matrix logits) {
  constexpr double kDelta = 1e-6;
  Matrix m = softmax(std::move(logits));
  for (double& value : m.values) value += kDelta;
  for (int round = 0; round < 20; ++round) {
    m = normalized_rows((round == 0 ? m : normalized_rows(m, kDelta)).transposed(), kDelta).transposed();
  }
  return m;
}

Matrix reference_design(const model::ModelSettings& model, const Tensors& weights, const Matrix& embedding,
                        const ReferenceBranch& branch) {
  const Designs designs{model, weights, branch};
  if (model.residual.ends_with("hc")) return designs.many_streams(embedding);
  return model.residual.ends_with("attnres") ? designs.from_sources(embedding) : designs.one_stream(embedding);
}

}  // namespace cinch::test
