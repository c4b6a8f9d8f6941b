// AttnRes: one pass over a token's sources for their scores, and one from the cache to mix them. See row-inl.h.

// A token's sources, or their gradients, one after another.
template <typename T>
struct Sources {
  Row<T> earlier, last;
  Row<float> widths;
  int64_t index = 0;

  CINCH_ROW Row<T> next() {
    if (index == widths.cols) return last;
    const Row<T> source = earlier.part(0, static_cast<int64_t>(widths.data[index++]));
    earlier.data += source.cols;
    return source;
  }
};

template <typename T>
CINCH_ROW Sources<T> sources_of(const Tensor& earlier, const Tensor& last, const Tensor& widths, int64_t t) {
  return {row_of<T>(earlier, t), row_of<T>(last, t), row_of<float>(widths, 0)};
}

template <typename T>
CINCH_ROW void step(const MixSources& op, const Team& team, int64_t t) {
  const int64_t count = op.widths.cols + 1;
  const Row<T> out = row_of<T>(op.out, t);
  const Row<T> query = row_of<T>(op.query, 0);
  const Row<T> norm_weight = row_of<T>(op.key_gain, 0);
  float* const scores = row_of<float>(op.scores, t).data;
  const Sources<T> all = sources_of<T>(op.earlier, op.last, op.widths, t);

  float largest = -INFINITY;
  Sources<T> sources = all;
  for (int64_t i = 0; i < count; ++i) {
    const Row<T> source = sources.next().cut(query.cols);
    Pack squares = splat(0);
    Pack along = splat(0);
    CINCH_OWN_PACKS(c, source.cols) {
      const Pack y = source[c];
      squares = squares + y * y;
      along = along + y * (query[c] * norm_weight[c]);
    }
    const float rstd = inverse_rms(team.sum(squares), query.cols, op.eps);
    const float logit = team.sum(along) * rstd;
    largest = fmaxf(largest, logit);
    if (team.lane() != 0) continue;
    scores[count + i] = team.notes[i] = logit;
    scores[2 * count + i] = rstd;
  }
  const float inverse = 1 / exponentiate_notes(team, count, largest);
  for (int64_t i = team.lane(); i < count; i += team.lanes()) scores[i] = team.notes[i] * inverse;
  CINCH_OWN_PACKS(c, out.cols) {
    Pack sum = splat(0);
    sources = all;
    for (int64_t i = 0; i < count; ++i) sum = sum + splat(team.notes[i]) * sources.next().cut(out.cols)[c];
    out.put(c, sum * splat(inverse));
  }
}

// The sums are those of dlogit * rms(Y) over all sources.
template <typename T>
CINCH_ROW void step(const MixSourcesBackward& backward, const Team& team, int64_t t) {
  const MixSources& op = backward.forward;
  const int64_t count = op.widths.cols + 1;
  const Row<T> dout = row_of<T>(op.out, t);
  const Row<T> query = row_of<T>(op.query, 0);
  const Row<T> norm_weight = row_of<T>(op.key_gain, 0);
  const Row<float> sums{team.sums, query.cols};
  const float* const scores = row_of<float>(op.scores, t).data;

  float mean = 0;
  Sources<T> sources = sources_of<T>(op.earlier, op.last, op.widths, t);
  for (int64_t i = 0; i < count; ++i) {
    const float along = dot(team, sources.next().cut(dout.cols), dout);
    mean += scores[i] * along;
    if (team.lane() == 0) team.notes[i] = along;
  }
  team.meet();
  sources = sources_of<T>(op.earlier, op.last, op.widths, t);
  Sources<T> gradients = sources_of<T>(backward.dearlier, backward.dlast, op.widths, t);
  for (int64_t i = 0; i < count; ++i) {
    const Row<T> scored = sources.next().cut(query.cols);
    const Row<T> gradient = gradients.next().cut(dout.cols);
    const float rstd = scores[2 * count + i];
    const Pack weight = splat(scores[i]);
    const Pack push = splat(scores[i] * (team.notes[i] - mean) * rstd);
    const Pack pull = splat(-scores[count + i] * rstd / static_cast<float>(query.cols));
    CINCH_OWN_PACKS(c, gradient.cols) {
      const Pack y = scored[c];
      gradient.add(c, weight * dout[c] + push * (query[c] * norm_weight[c] + pull * y));
      sums.add(c, push * y);
    }
  }
}

template <typename T>
CINCH_ROW void conclude(const MixSourcesBackward& op, int64_t index, float total) {
  row_of<float>(op.dquery, 0).data[index] += total * widen(row_of<T>(op.forward.key_gain, 0).data[index]);
  row_of<float>(op.dkey_gain, 0).data[index] += total * widen(row_of<T>(op.forward.query, 0).data[index]);
}
