// The ops of residual.h, written once. A team of threads takes an item: a block on a GPU, one thread on a CPU.
// A back end includes this file inside its own namespace, after it has defined:
//   CINCH_ROW, CINCH_UNROLL        what marks a function of the device, and a loop that must be unrolled
//   Pack, with + - * /, splat(x)   some neighbouring values, as f32
//   exp_of(pack) for pack <= 0, and if_negative(pack, then, otherwise)
//   load(from, left), store(to, left, pack), widen(x), narrow<T>(x)
//   CINCH_OWN_PACKS(c, cols)       a loop over the thread's packs
//   Team                           lane(), lanes(), meet(), sum(float), sum(Pack), log_sum(attention, token, head),
//                                  and its scratch: notes, and sums, which start at zero
//   Team::kSide, along_line()      a lane holds a square of the mixing matrix with this side, 1 or kStreams, and
//                                  along_line<by rows>(value, combine) combines the values of a row's or column's lanes
// For each op, step<T>(op, team, item) does an item, and conclude<T>(op, index, total) takes one of the sums.

// Part of a row. It reads as zero beyond its end, and ignores what is written there.
template <typename T>
struct Row {
  T* data;
  int64_t cols;

  CINCH_ROW Pack operator[](int64_t c) const { return load(data + c, cols - c); }
  CINCH_ROW void put(int64_t c, const Pack& pack) const { store(data + c, cols - c, pack); }
  CINCH_ROW void add(int64_t c, const Pack& pack) const { put(c, (*this)[c] + pack); }
  CINCH_ROW Row part(int64_t first, int64_t count) const { return {data + first, count}; }
  CINCH_ROW Row cut(int64_t most) const { return {data, cols < most ? cols : most}; }
};

template <typename T>
CINCH_ROW Row<T> row_of(const Tensor& tensor, int64_t index) {
  return {reinterpret_cast<T*>(tensor.data) + index * tensor.stride, tensor.cols};
}

template <typename T>
CINCH_ROW float dot(const Team& team, const Row<T>& a, const Row<T>& b) {
  Pack sum = splat(0);
  CINCH_OWN_PACKS(c, a.cols) sum = sum + a[c] * b[c];
  return team.sum(sum);
}

// Squares that overflow would norm a row to zero, and hide a diverged run behind a finite loss.
CINCH_ROW float inverse_rms(float squares, int64_t count, float eps) {
  return squares < INFINITY ? 1 / sqrtf(squares / static_cast<float>(count) + eps) : NAN;
}

// Turns the first `count` notes into exp(note - largest), and returns their sum.
CINCH_ROW float exponentiate_notes(const Team& team, int64_t count, float largest) {
  float sum = 0;
  team.meet();
  for (int64_t i = team.lane(); i < count; i += team.lanes()) sum += team.notes[i] = expf(team.notes[i] - largest);
  team.meet();
  return team.sum(sum);
}

template <typename T, typename Op>
CINCH_ROW void conclude(const Op& /*op*/, int64_t /*index*/, float /*total*/) {}

#include "device/rows/bookkeeping-inl.h"
#include "device/rows/list-inl.h"
#include "device/rows/pointwise-inl.h"
#include "device/rows/qk_norm-inl.h"
#include "device/rows/sources-inl.h"
#include "device/rows/streams-inl.h"
