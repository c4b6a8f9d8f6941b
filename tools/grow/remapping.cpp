#include "tools/grow/remapping.h"

#include <algorithm>
#include <cmath>

#include "core/transformed.h"
#include "io/checkpoint/checkpoint.h"
#include "parallel/runtime/weight_loader.h"

namespace cinch::tools::grow {
namespace {

constexpr const char* kVarianceState = "adam_variance";
// The moments of a column that is folded with a smaller norm weight become zero.
constexpr double kLeastNormWeight = 1e-6;

double scale_of(const Scales& scales, const std::string& state) {
  if (state == io::kWeightsState) return scales.weights;
  return state == kVarianceState ? scales.variance : scales.mean;
}

double fold_factor(double weight, bool inverted, const std::string& state) {
  const double reciprocal = std::abs(weight) < kLeastNormWeight ? 0 : 1 / weight;
  const double gradient = inverted ? weight : reciprocal;
  return scale_of({inverted ? reciprocal : weight, gradient, gradient * gradient}, state);
}

// One axis of a mapping.
struct Axis {
  Range to, from;

  int64_t repeats() const { return to.size() / from.size(); }
  int64_t origin(int64_t index) const { return from.begin + (index - to.begin) / repeats(); }
  Range origins(Range part) const { return {origin(part.begin), origin(part.end - 1) + 1}; }
};

// `term` is the box `from` of the mapping's source, and `values` the box `box` of its tensor. Second copies of a column
// get the term times `second`.
void add_term(const Mapping& mapping, const Box& from, std::span<const float> term, float second, const Box& box,
              std::span<float> values) {
  const Box part = intersect(mapping.to, box);
  const Box source = mapping.from.empty() ? mapping.to : mapping.from;
  const Axis rows{mapping.to.rows, source.rows};
  const Axis cols{mapping.to.cols, source.cols};
  std::vector<std::pair<int64_t, float>> columns(part.cols.size());
  for (int64_t col = part.cols.begin; col < part.cols.end; ++col) {
    const bool is_first = (col - mapping.to.cols.begin) % cols.repeats() == 0;
    columns[col - part.cols.begin] = {cols.origin(col) - from.cols.begin, is_first ? 1 : second};
  }
  for (int64_t row = part.rows.begin; row < part.rows.end; ++row) {
    const float* in = &term[(rows.origin(row) - from.rows.begin) * from.cols.size()];
    float* out = &values[(row - box.rows.begin) * box.cols.size() + part.cols.begin - box.cols.begin];
    for (const auto& [origin, sign] : columns) *out++ += sign * in[origin];
  }
}

class Remapping {
 public:
  Remapping(SourceModel before, Growth growth, uint64_t seed, double noise)
      : before_(std::move(before)), growth_(std::move(growth)), seed_(seed), noise_(noise) {}

  const Architecture& architecture() const { return growth_.architecture; }

  void read(const std::string& state, const std::string& tensor, const Box& box, std::span<float> values) {
    // Adding to a negative zero keeps every bit, which adding to a positive one does not.
    std::ranges::fill(values, -0.0F);
    for (const Mapping& mapping : growth_.mappings.at(tensor)) {
      const Box part = intersect(mapping.to, box);
      if (part.empty()) continue;
      if (mapping.from.empty()) {
        make_new(state, tensor, mapping, part);
        add_term(mapping, part, term_, 1, box, values);
        continue;
      }
      if (scale_of(mapping.scales, state) == 0) continue;
      const Box from{Axis{mapping.to.rows, mapping.from.rows}.origins(part.rows),
                     Axis{mapping.to.cols, mapping.from.cols}.origins(part.cols)};
      fetch(state, mapping, from);
      add_term(mapping, from, term_, 1, box, values);
      if (mapping.noise_sign * noise_ == 0 || state != io::kWeightsState) continue;
      draw_noise(mapping, from);
      add_term(mapping, from, term_, -1, box, values);
    }
  }

 private:
  // Of the squares of the weights, or of the second moment.
  double mean(const std::string& state, const std::string& tensor) {
    const auto [entry, is_new] = means_.try_emplace({state, tensor});
    if (!is_new) return entry->second;
    const Box whole = before_.architecture.whole(tensor);
    const bool of_squares = state == io::kWeightsState;
    double sum = 0;
    for (const Box& box : parallel::row_blocks(whole)) {
      std::vector<float> values(box.size());
      before_.read(state, tensor, box, values);
      for (const double value : values) sum += of_squares ? value * value : value;
    }
    return entry->second = sum / static_cast<double>(whole.size());
  }

  // These leave a mapping's term in term_. `box` is part of `to` for the first, and of `from` for the others.
  void make_new(const std::string& state, const std::string& tensor, const Mapping& mapping, const Box& box) {
    const double scale = scale_of(mapping.scales, state);
    const bool has_mean = state == kVarianceState && scale != 0;
    term_.assign(box.size(), has_mean ? static_cast<float>(scale * mean(state, mapping.source)) : 0);
    if (state != io::kWeightsState || scale == 0) return;
    Parameter parameter = growth_.architecture.parameters().at(tensor);
    parameter.init_scale *= scale;
    initial_values(parameter, seed_, box, term_);
  }

  void fetch(const std::string& state, const Mapping& mapping, const Box& box) {
    std::vector<float> norm(box.cols.size(), 1);
    if (!mapping.norm_weight.empty()) before_.read(io::kWeightsState, mapping.norm_weight, {{0, 1}, box.cols}, norm);
    const std::vector<double> factors = transformed(norm, [&](float weight) {
      return scale_of(mapping.scales, state) * fold_factor(weight, mapping.inverted, state);
    });
    term_.resize(box.size());
    before_.read(state, mapping.source, box, term_);
    for (int64_t row = 0; row < box.rows.size(); ++row) {
      float* value = &term_[row * box.cols.size()];
      for (const double factor : factors) *value++ *= factor;
    }
  }

  void draw_noise(const Mapping& mapping, const Box& box) {
    const double rms = mapping.scales.weights * std::sqrt(mean(io::kWeightsState, mapping.source));
    const TensorShape& shape = before_.architecture.parameters().at(mapping.source).shape;
    initial_values({shape, Init::Normal, mapping.noise_sign * noise_ * rms}, seed_, box, term_);
  }

  SourceModel before_;
  Growth growth_;
  uint64_t seed_;
  double noise_;
  std::vector<float> term_;
  std::map<std::pair<std::string, std::string>, double> means_;  // By state and tensor.
};

}  // namespace

SourceModel remapped(SourceModel before, Growth growth, uint64_t seed, double noise) {
  const auto remapping = std::make_shared<Remapping>(std::move(before), std::move(growth), seed, noise);
  return {remapping->architecture(), std::bind_front(&Remapping::read, remapping)};
}

}  // namespace cinch::tools::grow
