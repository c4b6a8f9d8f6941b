// The ops of qk_norm.h. An item is a token, and takes its heads in turn. A lane has the same columns of both halves of
// a head, which are the pairs that RoPE rotates. See row-inl.h.

struct Pair {
  Pack low, high;
};

CINCH_ROW Pair times(const Pair& a, const Pair& b) { return {a.low * b.low, a.high * b.high}; }
CINCH_ROW Pair times(const Pair& a, float factor) { return {a.low * splat(factor), a.high * splat(factor)}; }
CINCH_ROW Pack inner(const Pair& a, const Pair& b) { return a.low * b.low + a.high * b.high; }

template <typename T>
struct Halves {
  T* data;
  int64_t half;

  CINCH_ROW Pair operator[](int64_t c) const { return {load(data + c, half - c), load(data + half + c, half - c)}; }
  CINCH_ROW void put(int64_t c, const Pair& pair) const {
    store(data + c, half - c, pair.low);
    store(data + half + c, half - c, pair.high);
  }
};

template <typename T>
struct NormedHead {
  bool is_counted;    // In the mean over a whole projection.
  int64_t weight_at;  // Its first column in the two weights, side by side.
  int64_t count;
  Halves<T> x, normed, weight;
  float* rstd;
  float* sum;  // Null where each head has its own norm.
};

template <typename T>
CINCH_ROW NormedHead<T> normed_head(const QkNorm& op, int64_t t, int64_t head) {
  const bool is_query = head < op.queries;
  const bool by_head = op.sums.data == nullptr;
  const int64_t first = by_head ? 0 : (is_query ? head : head - op.queries) * op.size;
  const int64_t half = op.size / 2;
  return {by_head || op.owns_first_key || head != op.queries,
          first + (is_query ? 0 : op.q_weight.cols),
          is_query ? op.q_count : op.k_count,
          {row_of<T>(op.x, t).data + head * op.size, half},
          {row_of<T>(op.normed, t).data + head * op.size, half},
          {reinterpret_cast<T*>(is_query ? op.q_weight.data : op.k_weight.data) + first, half},
          row_of<float>(op.rstd, t).data + head,
          by_head ? nullptr : row_of<float>(op.sums, t).data + (is_query ? 0 : 1)};
}

struct Rotation {
  Halves<float> angles;  // Without data for none.
  float sign;

  CINCH_ROW Pair operator()(int64_t c, const Pair& x) const {
    if (angles.data == nullptr) return x;
    const Pair angle = angles[c];
    const Pack sin = angle.high * splat(sign);
    return {x.low * angle.low - x.high * sin, x.low * sin + x.high * angle.low};
  }
};

CINCH_ROW Rotation rotation_of(const QkNorm& op, int64_t t, float sign) {
  if (op.angles.data == nullptr) return {{nullptr, 0}, sign};
  const int64_t position = op.positions.data != nullptr ? *row_of<int32_t>(op.positions, t).data : t % op.angles.rows;
  return {{row_of<float>(op.angles, position).data, op.size / 2}, sign};
}

// The first of two calls: op.sums = the sums of terms(head) over the queries, and over the keys.
template <typename T, typename Terms>
CINCH_ROW void sum_projections(const QkNorm& op, const Team& team, int64_t t, const Terms& terms) {
  for (int part = 0; part < 2; ++part) {
    Pack own = splat(0);
    for (int64_t head = part * op.queries; head < (part == 0 ? op.queries : op.rstd.cols); ++head) {
      own = own + terms(normed_head<T>(op, t, head));
    }
    const float sum = team.sum(own);
    if (team.lane() == 0) row_of<float>(op.sums, t).data[part] = sum;
  }
}

template <typename T>
struct Squares {
  CINCH_ROW Pack operator()(const NormedHead<T>& head) const {
    Pack sum = splat(0);
    CINCH_OWN_PACKS(c, head.is_counted ? head.x.half : 0) {
      const Pair x = head.x[c];
      sum = sum + inner(x, x);
    }
    return sum;
  }
};

template <typename T>
CINCH_ROW void step(const QkNorm& op, const Team& team, int64_t t) {
  const Squares<T> squares;
  if (op.only_sums) return sum_projections<T>(op, team, t, squares);
  const Rotation rotate = rotation_of(op, t, 1);
  for (int64_t index = 0; index < op.rstd.cols; ++index) {
    const NormedHead<T> head = normed_head<T>(op, t, index);
    const float rstd = inverse_rms(head.sum != nullptr ? *head.sum : team.sum(squares(head)), head.count, op.eps);
    if (team.lane() == 0) *head.rstd = rstd;
    CINCH_OWN_PACKS(c, head.x.half) {
      const Pair normed = times(head.x[c], rstd);
      head.normed.put(c, normed);
      head.x.put(c, rotate(c, times(normed, head.weight[c])));
    }
  }
}

// Of the gradient of `normed` with `normed`.
template <typename T>
struct Products {
  Rotation unrotate;

  CINCH_ROW Pack operator()(const NormedHead<T>& head) const {
    Pack sum = splat(0);
    CINCH_OWN_PACKS(c, head.x.half) sum = sum + inner(times(unrotate(c, head.x[c]), head.weight[c]), head.normed[c]);
    return sum;
  }
};

// dx = rstd * (g - normed * mean(g * normed)), where g is the gradient of `normed`.
template <typename T>
CINCH_ROW void step(const QkNormBackward& backward, const Team& team, int64_t t) {
  const QkNorm& op = backward.forward;
  const Products<T> products{rotation_of(op, t, -1)};
  if (op.only_sums) return sum_projections<T>(op, team, t, products);
  for (int64_t index = 0; index < op.rstd.cols; ++index) {
    const NormedHead<T> head = normed_head<T>(op, t, index);
    const float sum = head.sum != nullptr ? *head.sum : team.sum(products(head));
    const float mean = head.is_counted ? sum / static_cast<float>(head.count) : 0;
    const float rstd = *head.rstd;
    const Halves<float> dweight{team.sums + head.weight_at, head.x.half};
    CINCH_OWN_PACKS(c, head.x.half) {
      const Pair dy = products.unrotate(c, head.x[c]);
      const Pair normed = head.normed[c];
      const Pair before = dweight[c];
      dweight.put(c, {before.low + dy.low * normed.low, before.high + dy.high * normed.high});
      const Pair g = times(dy, head.weight[c]);
      const Pair along = times(normed, mean);
      head.x.put(c, times({g.low - along.low, g.high - along.high}, rstd));
    }
  }
}

template <typename T>
CINCH_ROW void conclude(const QkNormBackward& op, int64_t index, float total) {
  const int64_t of_queries = op.dq_weight.cols;
  if (index < of_queries) {
    row_of<float>(op.dq_weight, 0).data[index] += total;
  } else {
    row_of<float>(op.dk_weight, 0).data[index - of_queries] += total;
  }
}
