#include "tests/support/oracle.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <numeric>

#include "core/error.h"
#include "core/random.h"

namespace cinch::test {
namespace {

template <typename Element>
Matrix tabulate(int64_t rows, int64_t cols, const Element& element) {
  Matrix out(rows, cols);
  for (int64_t r = 0; r < rows; ++r) {
    for (int64_t c = 0; c < cols; ++c) out.at(r, c) = element(r, c);
  }
  return out;
}

double log_sum_exp(const double* values, int64_t count) {
  const double largest = *std::max_element(values, values + count);
  double sum = 0;
  for (int64_t i = 0; i < count; ++i) sum += std::exp(values[i] - largest);
  return largest + std::log(sum);
}

double row_dot(const Matrix& a, int64_t a_row, const Matrix& b, int64_t b_row) {
  const double* first = &a.values[a_row * a.cols];
  return std::inner_product(first, first + a.cols, &b.values[b_row * b.cols], 0.0);
}

Matrix one_head(const Matrix& q, const Matrix& k, const Matrix& v, int64_t sequence, double scale) {
  Matrix out(q.rows, q.cols);
  for (int64_t query = 0; query < q.rows; ++query) {
    const int64_t first = query - query % sequence;
    std::vector<double> scores;
    for (int64_t key = first; key <= query; ++key) scores.push_back(scale * row_dot(q, query, k, key));
    const double total = log_sum_exp(scores.data(), std::ssize(scores));
    for (int64_t key = first; key <= query; ++key) {
      const double weight = std::exp(scores[key - first] - total);
      for (int64_t c = 0; c < q.cols; ++c) out.at(query, c) += weight * v.at(key, c);
    }
  }
  return out;
}

}  // namespace

Matrix Matrix::random(int64_t rows, int64_t cols, uint64_t seed, double scale) {
  const Random random(seed, "test matrix");
  return tabulate(rows, cols, [&](int64_t r, int64_t c) {
    return static_cast<float>(scale * random.normal_pair(r * cols + c).first);
  });
}

Matrix Matrix::columns(Range range) const {
  return tabulate(rows, range.size(), [&](int64_t r, int64_t c) { return at(r, range.begin + c); });
}

void Matrix::set_columns(int64_t first, const Matrix& from) {
  for (int64_t r = 0; r < rows; ++r) std::copy_n(&from.values[r * from.cols], from.cols, &at(r, first));
}

Matrix Matrix::transposed() const {
  return tabulate(cols, rows, [&](int64_t r, int64_t c) { return at(c, r); });
}

double Matrix::norm() const { return std::sqrt(dot(*this, *this)); }

Matrix operator*(double scale, Matrix x) {
  for (double& value : x.values) value *= scale;
  return x;
}

Matrix operator+(Matrix a, const Matrix& b) {
  ensure(a.rows == b.rows && a.cols == b.cols, "the shapes of a sum agree");
  std::transform(a.values.begin(), a.values.end(), b.values.begin(), a.values.begin(), std::plus());
  return a;
}

double dot(const Matrix& a, const Matrix& b) {
  return std::inner_product(a.values.begin(), a.values.end(), b.values.begin(), 0.0);
}

double relative_error(const Matrix& got, const Matrix& wanted) {
  return (got + -1 * wanted).norm() / (wanted.norm() + 1e-30);
}

Matrix linear(const Matrix& x, const Matrix& weight) {
  ensure(x.cols == weight.cols, "the shapes of a matmul agree");
  return tabulate(x.rows, weight.rows, [&](int64_t r, int64_t c) { return row_dot(x, r, weight, c); });
}

Matrix rms_norm(const Matrix& x, const Matrix& norm_weight, double eps) {
  Matrix out(x.rows, x.cols);
  for (int64_t r = 0; r < x.rows; ++r) {
    const double rms = std::sqrt(row_dot(x, r, x, r) / static_cast<double>(x.cols) + eps);
    for (int64_t c = 0; c < x.cols; ++c) out.at(r, c) = x.at(r, c) * norm_weight.at(0, c) / rms;
  }
  return out;
}

Matrix swiglu(const Matrix& gate, const Matrix& up) {
  return tabulate(gate.rows, gate.cols,
                  [&](int64_t r, int64_t c) { return gate.at(r, c) / (1 + std::exp(-gate.at(r, c))) * up.at(r, c); });
}

Matrix rope(Matrix x, int64_t sequence, int64_t head_size, double theta) {
  const int64_t half = head_size / 2;
  return tabulate(x.rows, x.cols, [&](int64_t r, int64_t c) {
    const double angle = static_cast<double>(r % sequence) *
                         std::pow(theta, -2 * static_cast<double>(c % half) / static_cast<double>(head_size));
    const double partner = c % head_size < half ? -x.at(r, c + half) : x.at(r, c - half);
    return x.at(r, c) * std::cos(angle) + partner * std::sin(angle);
  });
}

Matrix attention(const Matrix& q, const Matrix& k, const Matrix& v, int64_t sequence, int64_t head_size, double scale,
                 const std::function<int64_t(int64_t)>& key_of) {
  const auto head = [&](const Matrix& x, int64_t index) {
    return x.columns(Range{index, index + 1}.scaled(head_size));
  };
  Matrix out(q.rows, q.cols);
  for (int64_t i = 0; i < q.cols / head_size; ++i) {
    out.set_columns(i * head_size, one_head(head(q, i), head(k, key_of(i)), head(v, key_of(i)), sequence, scale));
  }
  return out;
}

Matrix cross_entropy(const Matrix& logits, const std::vector<int32_t>& targets) {
  return tabulate(logits.rows, 1, [&](int64_t r, int64_t /*c*/) {
    return targets[r] < 0 ? 0 : log_sum_exp(&logits.values[r * logits.cols], logits.cols) - logits.at(r, targets[r]);
  });
}

Routes route(const Matrix& logits, int64_t choices) {
  Routes routes{.slots = std::vector<int32_t>(logits.rows * choices), .counts = Matrix(1, logits.cols)};
  for (int64_t t = 0; t < logits.rows; ++t) {
    const auto rank = [&](int32_t e) { return std::isnan(logits.at(t, e)) ? INFINITY : logits.at(t, e); };
    std::vector<int32_t> order(logits.cols);
    std::iota(order.begin(), order.end(), 0);
    std::stable_sort(order.begin(), order.end(), [&](int32_t a, int32_t b) { return rank(a) > rank(b); });
    routes.experts.insert(routes.experts.end(), order.begin(), order.begin() + choices);
  }
  int32_t next = 0;
  for (int32_t e = 0; e < logits.cols; ++e) {
    for (size_t i = 0; i < routes.experts.size(); ++i) {
      if (routes.experts[i] != e) continue;
      routes.slots[i] = next++;
      routes.counts.at(0, e) += 1;
    }
  }
  routes.weights = chosen_softmax(logits, routes.experts);
  return routes;
}

std::vector<Matrix> awkward_logits(int64_t tokens, int64_t experts) {
  const Matrix noise = Matrix::random(tokens, experts, 1);
  const std::array<double, 5> odd{NAN, INFINITY, -INFINITY, 0, -1};
  return {tabulate(tokens, experts, [&](int64_t t, int64_t e) { return std::round(noise.at(t, e)); }),
          tabulate(tokens, experts, [&](int64_t t, int64_t e) { return 0 * noise.at(t, e); }),
          tabulate(tokens, experts,
                   [&](int64_t t, int64_t e) {
                     return e == experts - 1 ? 8 : e % 3 == 1 ? -INFINITY : noise.at(t, e);
                   }),
          // The first tokens have one such value throughout.
          tabulate(tokens, experts, [&](int64_t t, int64_t e) {
            return odd.at(t < 3 ? t : static_cast<size_t>(std::abs(noise.at(t, e)) * 100) % odd.size());
          })};
}

Matrix chosen_softmax(const Matrix& logits, const std::vector<int32_t>& experts) {
  const int64_t choices = std::ssize(experts) / logits.rows;
  Matrix out =
      tabulate(logits.rows, choices, [&](int64_t t, int64_t k) { return logits.at(t, experts[t * choices + k]); });
  for (int64_t t = 0; t < out.rows; ++t) {
    const double total = log_sum_exp(&out.at(t, 0), choices);
    for (int64_t k = 0; k < choices; ++k) out.at(t, k) = std::exp(out.at(t, k) - total);
  }
  return out;
}

double router_loss(const Matrix& logits, const Matrix& balance) {
  const auto tokens = static_cast<double>(logits.rows);
  Matrix p(1, logits.cols);
  double squares = 0;
  for (int64_t t = 0; t < logits.rows; ++t) {
    const double total = log_sum_exp(&logits.values[t * logits.cols], logits.cols);
    for (int64_t e = 0; e < logits.cols; ++e) p.at(0, e) += std::exp(logits.at(t, e) - total) / tokens;
    squares += total * total;
  }
  const Matrix f = 1 / std::accumulate(balance.values.begin(), balance.values.end(), 0.0) * balance;
  return static_cast<double>(logits.cols) * dot(p, f) + 0.1 * squares / tokens;
}

double mean_entropy(const Matrix& logits) {
  double sum = 0;
  for (int64_t t = 0; t < logits.rows; ++t) {
    const double total = log_sum_exp(&logits.values[t * logits.cols], logits.cols);
    for (int64_t e = 0; e < logits.cols; ++e) {
      const double p = std::exp(logits.at(t, e) - total);
      if (p > 0) sum -= p * std::log(p);
    }
  }
  return sum / static_cast<double>(logits.rows);
}

Matrix dispatch(const Matrix& x, const std::vector<int32_t>& slots) {
  Matrix rows(std::ssize(slots), x.cols);
  for (int64_t i = 0; i < rows.rows; ++i) {
    for (int64_t c = 0; c < x.cols; ++c) rows.at(slots[i], c) = x.at(i / (rows.rows / x.rows), c);
  }
  return rows;
}

Matrix combine(const Matrix& rows, const std::vector<int32_t>& slots, const Matrix& weights) {
  return tabulate(weights.rows, rows.cols, [&](int64_t t, int64_t c) {
    double sum = 0;
    for (int64_t k = 0; k < weights.cols; ++k) sum += weights.at(t, k) * rows.at(slots[t * weights.cols + k], c);
    return sum;
  });
}

Matrix grouped_linear(const Matrix& x, const Matrix& stack, const std::vector<int64_t>& rows) {
  Matrix out(x.rows, stack.rows / std::ssize(rows));
  int64_t r = 0;
  for (int64_t group = 0; group < std::ssize(rows); ++group) {
    for (int64_t i = 0; i < rows[group]; ++i, ++r) {
      for (int64_t c = 0; c < out.cols; ++c) out.at(r, c) = row_dot(x, r, stack, group * out.cols + c);
    }
  }
  return out;
}

// Along a direction of standard normal values, an error e shows as a difference of about |e|.
double gradient_error(const Matrix& gradient, const Matrix& x, const std::function<double(const Matrix&)>& function) {
  constexpr double kStep = 1e-6;
  constexpr int kDirections = 2;
  double squares = 0;
  for (int i = 0; i < kDirections; ++i) {
    const Matrix direction = Matrix::random(x.rows, x.cols, 1000 + i);
    const double slope = (function(x + kStep * direction) - function(x + -kStep * direction)) / (2 * kStep);
    squares += std::pow(slope - dot(gradient, direction), 2);
  }
  return std::sqrt(squares / kDirections) / gradient.norm();
}

}  // namespace cinch::test
