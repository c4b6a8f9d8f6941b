#include "tests/support/oracle.h"

#include <algorithm>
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
  ensure(x.cols == weight.cols, "the shapes of a product agree");
  return tabulate(x.rows, weight.rows, [&](int64_t r, int64_t c) { return row_dot(x, r, weight, c); });
}

Matrix rms_norm(const Matrix& x, const Matrix& gain, double eps) {
  Matrix out(x.rows, x.cols);
  for (int64_t r = 0; r < x.rows; ++r) {
    const double rms = std::sqrt(row_dot(x, r, x, r) / static_cast<double>(x.cols) + eps);
    for (int64_t c = 0; c < x.cols; ++c) out.at(r, c) = x.at(r, c) * gain.at(0, c) / rms;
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
    return log_sum_exp(&logits.values[r * logits.cols], logits.cols) - logits.at(r, targets[r]);
  });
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
