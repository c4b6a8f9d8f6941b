#include "tools/grow/remapping.h"

#include <algorithm>
#include <cmath>

#include "io/checkpoint/checkpoint.h"
#include "parallel/plan/ownership.h"

namespace cinch::tools::grow {
namespace {

constexpr const char* kVarianceState = "adam_variance";
// The moments of a column that is folded with a smaller gain become zero.
constexpr double kLeastGain = 1e-6;

double scale_of(const Scales& scales, const std::string& state) {
  if (state == io::kWeightsState) return scales.weights;
  return state == kVarianceState ? scales.variance : scales.mean;
}

double gain_factor(double gain, bool inverted, const std::string& state) {
  const double reciprocal = std::abs(gain) < kLeastGain ? 0 : 1 / gain;
  const double gradient = inverted ? gain : reciprocal;
  return scale_of({inverted ? reciprocal : gain, gradient, gradient * gradient}, state);
}

// One axis of a patch.
struct Axis {
  Range to, from;

  int64_t repeats() const { return to.size() / from.size(); }
  int64_t origin(int64_t index) const { return from.begin + (index - to.begin) / repeats(); }
  Range origins(Range part) const { return {origin(part.begin), origin(part.end - 1) + 1}; }
};

// `term` is the box `from` of the patch's source, and `values` the box `box` of its tensor. Second copies of a column
// get the term times `second`.
void add_term(const Patch& patch, const Box& from, std::span<const float> term, float second, const Box& box,
              std::span<float> values) {
  const Box part = intersect(patch.to, box);
  const Box source = patch.from.empty() ? patch.to : patch.from;
  const Axis rows{patch.to.rows, source.rows};
  const Axis cols{patch.to.cols, source.cols};
  std::vector<std::pair<int64_t, float>> columns(part.cols.size());
  for (int64_t col = part.cols.begin; col < part.cols.end; ++col) {
    const bool is_first = (col - patch.to.cols.begin) % cols.repeats() == 0;
    columns[col - part.cols.begin] = {cols.origin(col) - from.cols.begin, is_first ? 1 : second};
  }
  for (int64_t row = part.rows.begin; row < part.rows.end; ++row) {
    const float* in = &term[(rows.origin(row) - from.rows.begin) * from.cols.size()];
    float* out = &values[(row - box.rows.begin) * box.cols.size() + part.cols.begin - box.cols.begin];
    for (const auto& [origin, sign] : columns) *out++ += sign * in[origin];
  }
}

}  // namespace

double Source::mean(const std::string& state, const std::string& tensor, bool of_squares) const {
  const Box whole = blueprint.whole(tensor);
  double sum = 0;
  std::vector<float> values;
  for (const Box& box : row_blocks(whole)) {
    values.resize(box.size());
    read(state, tensor, box, values);
    for (const double value : values) sum += of_squares ? value * value : value;
  }
  return sum / static_cast<double>(whole.size());
}

bool Source::have_same_weights(const std::string& first, const std::string& second) const {
  for (const Box& box : row_blocks(blueprint.whole(first))) {
    std::vector<float> left(box.size());
    std::vector<float> right(box.size());
    read(io::kWeightsState, first, box, left);
    read(io::kWeightsState, second, box, right);
    if (left != right) return false;
  }
  return true;
}

std::vector<Box> row_blocks(const Box& whole) {
  const int64_t rows = std::max<int64_t>(1, device::kCpuTraits.block_values / whole.cols.size());
  std::vector<Box> blocks(ceil_div(whole.rows.size(), rows), whole);
  for (int64_t i = 0; i < std::ssize(blocks); ++i) blocks[i].rows = intersect(whole.rows, Range{i, i + 1}.scaled(rows));
  return blocks;
}

Remapping::Remapping(Source before, Growth growth, uint64_t seed)
    : before_(std::move(before)), growth_(std::move(growth)), seed_(seed) {}

Source Remapping::source() {
  return {growth_.blueprint, [this](const auto&... arguments) { read(arguments...); }};
}

double Remapping::mean(const std::string& state, const std::string& tensor) {
  const auto [entry, is_new] = means_.try_emplace({state, tensor});
  if (is_new) entry->second = before_.mean(state, tensor, state == io::kWeightsState);
  return entry->second;
}

void Remapping::make_new(const std::string& state, const std::string& tensor, const Patch& patch, const Box& box) {
  const double scale = scale_of(patch.scales, state);
  const bool has_mean = state == kVarianceState && scale != 0;
  term_.assign(box.size(), has_mean ? static_cast<float>(scale * mean(state, patch.source)) : 0);
  if (state != io::kWeightsState || scale == 0) return;
  Parameter parameter = growth_.blueprint.parameters().at(tensor);
  parameter.init_scale *= scale;
  initial_values(parameter, seed_, box, term_);
}

void Remapping::fetch(const std::string& state, const Patch& patch, const Box& box) {
  std::vector<float> gains(box.cols.size(), 1);
  if (!patch.gain.empty()) before_.read(io::kWeightsState, patch.gain, {{0, 1}, box.cols}, gains);
  std::vector<double> factors(gains.size());
  std::transform(gains.begin(), gains.end(), factors.begin(),
                 [&](float gain) { return scale_of(patch.scales, state) * gain_factor(gain, patch.inverted, state); });
  term_.resize(box.size());
  before_.read(state, patch.source, box, term_);
  for (auto value = term_.begin(); value != term_.end();) {
    for (const double factor : factors) {
      *value = static_cast<float>(*value * factor);
      ++value;
    }
  }
}

void Remapping::draw_noise(const Patch& patch, const Box& box) {
  const double rms = patch.scales.weights * std::sqrt(mean(io::kWeightsState, patch.source));
  const TensorShape& shape = before_.blueprint.parameters().at(patch.source).shape;
  initial_values({.shape = shape, .init = Init::Normal, .init_scale = patch.noise * rms}, seed_, box, term_);
}

void Remapping::read(const std::string& state, const std::string& tensor, const Box& box, std::span<float> values) {
  // Adding to a negative zero keeps every bit, which adding to a positive one does not.
  std::fill(values.begin(), values.end(), -0.0F);
  for (const Patch& patch : growth_.patches.at(tensor)) {
    const Box part = intersect(patch.to, box);
    if (part.empty()) continue;
    if (patch.from.empty()) {
      make_new(state, tensor, patch, part);
      add_term(patch, part, term_, 1, box, values);
      continue;
    }
    if (scale_of(patch.scales, state) == 0) continue;
    const Box from{Axis{patch.to.rows, patch.from.rows}.origins(part.rows),
                   Axis{patch.to.cols, patch.from.cols}.origins(part.cols)};
    fetch(state, patch, from);
    add_term(patch, from, term_, 1, box, values);
    if (patch.noise == 0 || state != io::kWeightsState) continue;
    draw_noise(patch, from);
    add_term(patch, from, term_, -1, box, values);
  }
}

}  // namespace cinch::tools::grow
