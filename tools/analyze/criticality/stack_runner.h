#pragma once

#include <array>

#include "parallel/runtime/weight_loader.h"
#include "tools/analyze/criticality/stack.h"

namespace cinch::tools::criticality {

// As `cinch train` starts from this seed.
parallel::ReadWeights drawn_weights(uint64_t seed);

// [T, columns] on the host, packed.
using Values = std::vector<float>;

// Runs a stack's units eagerly, in f32, and reads and writes its stream as one vector.
class StackRunner {
 public:
  using Term = model::Terms::Term;
  using Saved = std::vector<std::pair<Term, Values>>;
  // Hears of the output of each random matrix.
  using Visit = std::function<void(const Parameter& matrix, const Values& output)>;
  // Two backward passes can be under way at once.
  enum Backward { kWholeStack, kOneBranch };

  // Both must outlive it.
  StackRunner(const Stack& stack, device::Backend& backend);

  void set_batch(const parallel::TokenBatch& batch);
  void set_weights(parallel::ReadWeights weights) { loader_.set_source(std::move(weights)); }
  void clear_stream() { runner_.clear(slices_); }

  void forward(const model::Unit& unit, const Visit& visit = {});
  // These are of the unit that ran last.
  void backward(Backward pass) { runner_.backward(gradients_.at(pass)); }
  Values read(const model::Ref& ref) { return runner_.read(ref).values; }

  Values read_stream(const model::Terms& terms, int64_t width) { return sum(slices_, terms, width, terms.averaged); }
  // Makes `gradient` that of the stream, and all else in the pass zero.
  void set_gradient(const model::Terms& terms, const Values& gradient, Backward pass);
  // For a change of the stream that its terms share equally.
  Values read_gradient(const model::Terms& terms, int64_t width, Backward pass);

  Saved save(std::span<const Term> terms);
  Saved save_all();
  void restore(const Saved& saved, float scale = 1);

 private:
  using Slices = parallel::EagerRunner::Slices;

  // Of the terms' first `width` columns. If `averaged`, each is divided by the number of terms that have it.
  Values sum(Slices& slices, const model::Terms& terms, int64_t width, bool averaged);

  const Stack& stack_;
  device::Stream& stream_;
  parallel::EagerRunner runner_;
  parallel::WeightLoader loader_;
  std::vector<int32_t> used_tokens_;
  Slices slices_;
  std::array<Slices, 2> gradients_;
};

}  // namespace cinch::tools::criticality
