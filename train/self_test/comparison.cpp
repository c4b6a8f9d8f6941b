#include "train/self_test/comparison.h"

#include <algorithm>
#include <cmath>
#include <vector>

#include "core/random.h"
#include "core/transformed.h"
#include "train/self_test/arena.h"

namespace cinch::train {
namespace {

using device::DType;
using model::Phase;
using model::Ref;
using Values = std::vector<float>;

// Of a tensor, or of the difference of two. One wrong value shows in the largest, and a bias of small ones in the rms.
struct Magnitude {
  double rms = 0;
  double largest = 0;

  void cover(const Magnitude& other) { *this = {std::max(rms, other.rms), std::max(largest, other.largest)}; }
  // A NaN never is.
  bool is_within(const Magnitude& limit) const { return rms <= limit.rms && largest <= limit.largest; }
};

Magnitude magnitude_of(const Values& values, const Values& less = {}) {
  Magnitude found;
  for (size_t i = 0; i < values.size(); ++i) {
    const double size = std::abs(double{values[i]} - (less.empty() ? 0 : less[i]));
    found.rms += size * size;
    found.largest = std::max(found.largest, size);
  }
  found.rms = std::sqrt(found.rms / static_cast<double>(values.size()));
  return found;
}

// The relative error that rounding explains in an op that does not magnify it. With any operand in bf16, each back end
// may round to that within the op, and again at its end. In f32, the errors of a sum's terms add up as a random walk,
// and a fast exponential is off by some dozens of roundings.
double tolerance_of(const std::vector<device::Tensor>& operands) {
  if (std::ranges::count(operands, DType::BF16, &device::Tensor::dtype) > 0) return 4 * 0x1p-8;
  int64_t longest_sum = 1;
  for (const device::Tensor& operand : operands) longest_sum = std::max({longest_sum, operand.rows, operand.cols});
  return (128 + 8 * std::sqrt(static_cast<double>(longest_sum))) * 0x1p-24;
}

// Between -1 and 1.
float centered(const Random& random, size_t index) { return static_cast<float>(2 * random.uniform(index) - 1); }

// One unit on both back ends.
class Lockstep {
 public:
  Lockstep(const Comparison& comparison, const model::Unit& unit)
      : unit_(unit),
        batch_(comparison.batch),
        layout_(unit),
        reference_(comparison.reference, layout_),
        tested_(comparison.tested, layout_) {
    for (const auto& [key, place] : layout_.places) {
      const Values values = starting_values(place);
      reference_.write(place.whole, values);
      tested_.write(place.whole, values);
    }
  }

  // After that, nothing more can be learned from the unit.
  bool has_overflowed() const { return has_overflowed_; }

  // Says what is wrong with the tested back end's results, if anything.
  std::optional<std::string> step(const Phase& phase) {
    const std::vector<Values> before = reference_values(phase);
    run(reference_, phase);
    const std::vector<Values> wanted = reference_values(phase);
    std::vector<size_t> results;
    for (size_t i = 0; i < wanted.size(); ++i) {
      if (wanted[i] != before[i] && i != phase.compute()->opaque_operand) results.push_back(i);
    }
    std::vector<Magnitude> errors(wanted.size());
    try {
      run(tested_, phase);
      for (const size_t i : results) errors[i] = magnitude_of(tested_.read(phase.operands[i]), wanted[i]);
      for (const size_t i : results) tested_.write(phase.operands[i], wanted[i]);
    } catch (const Error& error) {
      return error.what();
    }

    const auto operands = transformed(phase.operands, [&](const Ref& ref) { return reference_.tensor(ref); });
    const double tolerance = tolerance_of(operands);
    for (const size_t i : results) {
      constexpr double kFlushed = 1e-30;  // A back end may take tiny values for zero.
      const Magnitude size = magnitude_of(wanted[i]);
      has_overflowed_ = !std::isfinite(size.rms);
      if (has_overflowed_) break;
      const double share = operands[i].dtype == DType::I32 ? 0 : tolerance;
      Magnitude limit{share * size.rms + kFlushed, share * size.largest + kFlushed};
      if (!errors[i].is_within(limit)) limit.cover(sensitivity(phase, i, before, wanted, tolerance));
      if (errors[i].is_within(limit)) continue;
      if (!std::isfinite(errors[i].rms)) return "a result is not finite";
      const bool by_rms = errors[i].largest <= limit.largest;
      return fmt::format("a result is off by {:.2g}{}, where rounding explains {:.2g}",
                         by_rms ? errors[i].rms : errors[i].largest, by_rms ? " on average" : "",
                         by_rms ? limit.rms : limit.largest);
    }
    return std::nullopt;
  }

 private:
  // Noise of unit variance, also where results will lie, and matrices that keep that variance.
  Values starting_values(const ArenaLayout::Place& place) const {
    const Ref& ref = place.whole;
    Values values(ref.box.size());
    if (ref.space == Ref::Space::Table) {
      for (int64_t i = 0; i < std::ssize(values); ++i)
        values[i] = static_cast<float>(unit_.tables[ref.index].value(i / ref.width(), i % ref.width()));
      return values;
    }
    if (place.dtype == DType::I32) {
      if (ref.space == Ref::Space::Buffer) return values;
      const std::vector<int32_t>& ids = ref.space == Ref::Space::Tokens    ? batch_.tokens
                                        : ref.space == Ref::Space::Targets ? batch_.targets
                                                                           : batch_.positions;
      return transformed(ids, [](int32_t id) { return static_cast<float>(id); });
    }
    const bool is_matrix = ref.space == Ref::Space::Weight && ref.box.rows.size() > 1;
    const float bound = std::sqrt(3 / static_cast<float>(is_matrix ? ref.width() : 1));
    const Random random = Random(0, unit_.name).fork(place.offset);
    for (size_t i = 0; i < values.size(); ++i) values[i] = bound * centered(random, i);
    return values;
  }

  // The router loss is a mean over tokens, and would vanish beside gradients that are not.
  void run(Arena& arena, const Phase& phase) const {
    arena.run(phase, batch_.positions, static_cast<float>(unit_.placement.tokens));
  }

  std::vector<Values> reference_values(const Phase& phase) const {
    return transformed(phase.operands, [&](const Ref& ref) { return reference_.read(ref); });
  }

  // How far the reference's own result moves when the inputs move by up to the tolerance. That is further than the
  // tolerance where terms cancel, or where a choice is a near tie.
  Magnitude sensitivity(const Phase& phase, size_t result, const std::vector<Values>& before,
                        const std::vector<Values>& wanted, double tolerance) {
    constexpr int kDraws = 16;
    Magnitude furthest;
    for (int draw = 0; draw < kDraws; ++draw) {
      for (size_t i = 0; i < before.size(); ++i) {
        const Random random = Random(draw, "sensitivity").fork(i);
        const bool may_count = reference_.tensor(phase.operands[i]).dtype != DType::BF16;
        Values moved = before[i];
        for (size_t at = 0; at < moved.size(); ++at) {
          if (may_count && moved[at] == std::floor(moved[at])) continue;
          moved[at] *= 1 + static_cast<float>(tolerance) * centered(random, at);
        }
        reference_.write(phase.operands[i], moved);
      }
      run(reference_, phase);
      furthest.cover(magnitude_of(reference_.read(phase.operands[result]), wanted[result]));
    }
    for (size_t i = 0; i < wanted.size(); ++i) reference_.write(phase.operands[i], wanted[i]);
    return furthest;
  }

  const model::Unit& unit_;
  const parallel::TokenBatch& batch_;
  ArenaLayout layout_;
  Arena reference_, tested_;
  bool has_overflowed_ = false;
};

bool names_experts(const model::Unit& unit, const Phase& phase) {
  return std::ranges::any_of(phase.operands, [&](const Ref& ref) {
    return (ref.space == Ref::Space::Weight || ref.space == Ref::Space::WeightGradient) &&
           unit.weights[ref.index].of_experts;
  });
}

}  // namespace

std::optional<Disagreement> Comparison::run(const model::Unit& unit) const {
  Lockstep lockstep(*this, unit);
  for (const auto& [phases, part] : {std::pair(&unit.forward, ""), std::pair(&unit.backward, "the backward pass of "),
                                     std::pair(&unit.weight_gradient, "the weight gradients of ")}) {
    for (const Phase& phase : *phases) {
      if (phase.compute() == nullptr) continue;  // A collective of one rank changes nothing.
      if (const std::optional<std::string> fault = lockstep.step(phase))
        return Disagreement{fmt::format("{} in {}{}: {}", phase.name, part, unit.name, *fault),
                            names_experts(unit, phase)};
      if (lockstep.has_overflowed()) return std::nullopt;
      after_op();
    }
  }
  return std::nullopt;
}

}  // namespace cinch::train
