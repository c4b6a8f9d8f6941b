#pragma once

#include <cstdint>
#include <functional>
#include <vector>

#include "core/box.h"

// The ops as plain loops in f64. Backward passes are checked against finite differences of these.
namespace cinch::test {

struct Matrix {
  int64_t rows = 0;
  int64_t cols = 0;
  std::vector<double> values;

  Matrix() = default;
  Matrix(int64_t height, int64_t width) : rows(height), cols(width), values(height * width) {}
  // Standard normal times `scale`, rounded to f32.
  static Matrix random(int64_t rows, int64_t cols, uint64_t seed, double scale = 1);

  double& at(int64_t row, int64_t col) { return values[row * cols + col]; }
  double at(int64_t row, int64_t col) const { return values[row * cols + col]; }
  Matrix columns(Range range) const;
  void set_columns(int64_t first, const Matrix& from);
  Matrix transposed() const;
  double norm() const;
};

Matrix operator*(double scale, Matrix x);
Matrix operator+(Matrix a, const Matrix& b);
double dot(const Matrix& a, const Matrix& b);
// |got - wanted| / |wanted|, or NaN if `got` holds one.
double relative_error(const Matrix& got, const Matrix& wanted);

// x * weight^T
Matrix linear(const Matrix& x, const Matrix& weight);
Matrix rms_norm(const Matrix& x, const Matrix& norm_weight, double eps);
Matrix swiglu(const Matrix& gate, const Matrix& up);
Matrix rope(Matrix x, int64_t sequence, int64_t head_size, double theta);
// Query head i uses the key/value head key_of(i).
Matrix attention(const Matrix& q, const Matrix& k, const Matrix& v, int64_t sequence, int64_t head_size, double scale,
                 const std::function<int64_t(int64_t)>& key_of);
// [T, 1], with zero for a masked target.
Matrix cross_entropy(const Matrix& logits, const std::vector<int32_t>& targets);

// Of a mixture of experts. The fields are those of device::Routing, with the integers row by row.
struct Routes {
  std::vector<int32_t> experts, slots;
  Matrix weights, counts;
};
Routes route(const Matrix& logits, int64_t choices);
// Logits that are hard to route: ties, zeros of both signs, experts that get every token or none, and last, NaN and
// infinities.
std::vector<Matrix> awkward_logits(int64_t tokens, int64_t experts);
// [T, K]: the softmax over the given experts' logits alone.
Matrix chosen_softmax(const Matrix& logits, const std::vector<int32_t>& experts);
double router_loss(const Matrix& logits, const Matrix& balance);
double mean_entropy(const Matrix& logits);
Matrix dispatch(const Matrix& x, const std::vector<int32_t>& slots);
Matrix combine(const Matrix& rows, const std::vector<int32_t>& slots, const Matrix& weights);
// Each group's rows of x times the transpose of its matrix in `stack`. Rows after the last group's give zeros.
Matrix grouped_linear(const Matrix& x, const Matrix& stack, const std::vector<int64_t>& rows);

// How far `gradient` is from that of `function` at `x`, over its own norm, judged along a few random directions.
double gradient_error(const Matrix& gradient, const Matrix& x, const std::function<double(const Matrix&)>& function);

}  // namespace cinch::test
