#pragma once

#include <array>
#include <functional>
#include <map>
#include <span>
#include <vector>

#include "tools/analyze/criticality/stack.h"
#include "tools/analyze/depth/held.h"

namespace cinch::tools::criticality {

// Sequences, end to end.
struct Batch {
  std::vector<int32_t> tokens;
  std::vector<int32_t> positions;  // Empty without documents.
};

// Fills packed values with a box of a tensor.
using Weights = std::function<void(const Parameter&, const Box&, std::span<float>)>;
// As `cinch train` starts from this seed.
Weights drawn_weights(uint64_t seed);

// [T, columns] on the host, packed.
using Values = std::vector<float>;
double mean_square(std::span<const float> values);

// Runs either part of any of a stack's units, as often as it is asked to, in f32 on one rank. A unit's weights are
// fetched when it runs, and are kept only if the model is small, so a model need not fit the memory.
class Bench {
 public:
  using Term = model::Terms::Term;
  using Saved = std::vector<std::pair<Term, Values>>;
  // Hears of the output of a random matrix, with its name as group_of() gives it.
  using Visit = std::function<void(const std::string& group, const Values& output)>;
  // Two backward passes can be under way at once.
  enum Lane { kWholeStack, kOneBranch };

  // Both must outlive it.
  Bench(const Stack& stack, device::Backend& backend);

  void set_batch(const Batch& batch);
  void set_weights(Weights weights);
  void clear_stream();

  void forward(const model::Unit& unit, const Visit& visit = {});
  // Directly after the unit's forward(), whose values it uses up.
  void backward(const model::Unit& unit, Lane lane);

  // A value of the unit that ran last.
  Values read(const model::Ref& ref);
  Values read_stream(const model::Terms& terms, int64_t width);
  // Makes `gradient` that of the stream, and all else in the lane zero.
  void set_gradient(const model::Terms& terms, const Values& gradient, Lane lane);
  // For a change of the stream that its terms share equally.
  Values read_gradient(const model::Terms& terms, int64_t width, Lane lane);

  Saved save(std::span<const Term> terms);
  Saved save_all();
  void restore(const Saved& saved, float scale = 1);

 private:
  using Held = depth::Held;
  using Slices = std::map<int, Held>;
  // Where a unit's tensors lie, counted from the start of their arena.
  struct Layout {
    std::vector<int64_t> weights, buffers;
    bool is_loaded = false;
  };

  void lay_out(const std::vector<const model::Unit*>& units);
  void hold_slices(const std::vector<const model::Unit*>& units);
  void load(const model::Unit& unit);
  device::Tensor tensor(const model::Ref& ref, Lane lane);
  void run(const model::Phase& phase, Lane lane);
  Values download(const device::Tensor& from);
  // Adds up the terms' first `width` columns, and divides each by the number of terms that have it if `averaged`.
  Values gather(const Slices& slices, const model::Terms& terms, int64_t width, bool averaged);

  const Stack& stack_;
  device::Backend& backend_;
  device::Stream& stream_;
  int64_t rows_;
  Held tokens_, positions_;
  int64_t documents_ = 0;
  std::vector<int32_t> used_tokens_;
  Weights source_;
  bool keeps_weights_ = true;
  std::map<const model::Unit*, Layout> layouts_;
  device::Memory weights_, buffers_, unused_gradients_;
  Slices slices_;
  std::array<Slices, 2> gradients_;
  depth::Tables tables_;
  model::ReadBacks read_backs_;
  const model::Unit* unit_ = nullptr;  // The last to run.
};

}  // namespace cinch::tools::criticality
