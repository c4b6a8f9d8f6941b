#include "core/parameter.h"

#include <algorithm>

#include "core/error.h"
#include "core/random.h"

namespace cinch {
namespace {

// `indices` count through the whole tensor; out[0] is the value of the first.
void draw(Init init, const Random& random, float scale, Range indices, float* out) {
  if (init == Init::Uniform) {
    for (int64_t i = indices.begin; i < indices.end; ++i) {
      *out++ = scale * static_cast<float>(2 * random.uniform(i) - 1);
    }
    return;
  }
  for (int64_t pair = indices.begin / 2; 2 * pair < indices.end; ++pair) {
    const auto [even, odd] = random.normal_pair(pair);
    if (indices.contains(2 * pair)) *out++ = scale * even;
    if (indices.contains(2 * pair + 1)) *out++ = scale * odd;
  }
}

}  // namespace

void initial_values(const Parameter& parameter, uint64_t seed, const Box& box, std::span<float> values) {
  ensure(std::ssize(values) == box.size(), "initial values fill their box");
  if (parameter.init == Init::Ones) {
    std::fill(values.begin(), values.end(), 1.0F);
    return;
  }
  const Random random(seed, parameter.shape.name);
  const int64_t row_length = parameter.shape.dims.back();
#pragma omp parallel for
  for (int64_t row = 0; row < box.rows.size(); ++row) {
    draw(parameter.init, random, static_cast<float>(parameter.init_scale),
         box.cols.shifted((box.rows.begin + row) * row_length), &values[row * box.cols.size()]);
  }
}

}  // namespace cinch
