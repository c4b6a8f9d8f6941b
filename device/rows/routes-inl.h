// A token's routes from its projections, and back. One thread does this, in the team's notes. See row-inl.h.
// NOLINTBEGIN(modernize-avoid-c-arrays)

inline constexpr int kFirstWrite = kStreams;
inline constexpr int kFirstMix = 2 * kStreams;
inline constexpr float kSinkhornDelta = 1e-6F;

struct RoutingNotes {
  float small[kSmallValues];
  float routes[kRoutes];
  float droutes[kRoutes];
  float pull[kStreams];  // What each stream's gradient loses of the stream itself, through its norm.
  float divisors[2 * kSinkhornRounds][kStreams];
};
static_assert(sizeof(RoutingNotes) == kRoutingNotes * sizeof(float));

// Where the terms of a route lie: it is small[bias] + small[scale] * f(projections[projection] / rms of its stream).
struct RouteTerms {
  int projection, stream, bias, scale;
};

CINCH_ROW RouteTerms terms_of(bool constrained, int route) {
  const int row = route / kStreams;  // Read, write, and then the streams that are written.
  const int from = route % kStreams;
  if (constrained) return {route, 0, route, kRoutes + (row < 2 ? row : 2)};
  if (row == 1) return {from * kProjectionPitch + kStreams + 1, from, kStreams * (kStreams + 1) + from, kRoutes + 1};
  const int column = row == 0 ? 0 : row - 1;
  return {from * kProjectionPitch + column, from, from * (kStreams + 1) + column, kRoutes};
}

using Square = float[kStreams * kStreams];

template <bool kByRows>
CINCH_ROW int entry(int line, int along) {
  return kByRows ? line * kStreams + along : along * kStreams + line;
}

template <bool kByRows>
CINCH_ROW void normalize(Square& m, float* divisors, float delta) {
  CINCH_UNROLL for (int line = 0; line < kStreams; ++line) {
    float sum = delta;
    CINCH_UNROLL for (int i = 0; i < kStreams; ++i) sum += m[entry<kByRows>(line, i)];
    divisors[line] = sum;
    const float inverse = 1 / sum;
    CINCH_UNROLL for (int i = 0; i < kStreams; ++i) m[entry<kByRows>(line, i)] *= inverse;
  }
}

// Also takes `m` back a step, so that only the divisors need keeping.
template <bool kByRows>
CINCH_ROW void normalize_backward(Square& m, Square& dm, const float* divisors) {
  CINCH_UNROLL for (int line = 0; line < kStreams; ++line) {
    float along = 0;
    CINCH_UNROLL for (int i = 0; i < kStreams; ++i) along += dm[entry<kByRows>(line, i)] * m[entry<kByRows>(line, i)];
    const float divisor = divisors[line];
    const float inverse = 1 / divisor;
    CINCH_UNROLL for (int i = 0; i < kStreams; ++i) {
      dm[entry<kByRows>(line, i)] = (dm[entry<kByRows>(line, i)] - along) * inverse;
      m[entry<kByRows>(line, i)] *= divisor;
    }
  }
}

// From logits: the softmax of each row, and then columns and rows in turn, ending on columns.
CINCH_ROW void sinkhorn(RoutingNotes& notes) {
  float* const mix = notes.routes + kFirstMix;
  Square m;
  CINCH_UNROLL for (int to = 0; to < kStreams; ++to) {
    float largest = -INFINITY;
    CINCH_UNROLL for (int i = 0; i < kStreams; ++i) largest = fmaxf(largest, mix[entry<true>(to, i)]);
    CINCH_UNROLL for (int i = 0; i < kStreams; ++i) m[entry<true>(to, i)] = expf(mix[entry<true>(to, i)] - largest);
  }
  normalize<true>(m, notes.divisors[0], 0);
  CINCH_UNROLL for (float& value : m) value += kSinkhornDelta;
  for (int round = 0; round < kSinkhornRounds; ++round) {
    if (round > 0) normalize<true>(m, notes.divisors[2 * round], kSinkhornDelta);
    normalize<false>(m, notes.divisors[2 * round + 1], kSinkhornDelta);
  }
  CINCH_UNROLL for (int i = 0; i < kStreams * kStreams; ++i) mix[i] = m[i];
}

// Through all the rounds, since they need not have converged.
CINCH_ROW void sinkhorn_backward(RoutingNotes& notes) {
  Square m;
  Square dm;
  CINCH_UNROLL for (int i = 0; i < kStreams * kStreams; ++i) {
    m[i] = notes.routes[kFirstMix + i];
    dm[i] = notes.droutes[kFirstMix + i];
  }
  for (int round = kSinkhornRounds - 1; round >= 0; --round) {
    normalize_backward<false>(m, dm, notes.divisors[2 * round + 1]);
    if (round > 0) normalize_backward<true>(m, dm, notes.divisors[2 * round]);
  }
  CINCH_UNROLL for (float& value : m) value -= kSinkhornDelta;
  // Now these are the exponentials, each of which is its own derivative.
  normalize_backward<true>(m, dm, notes.divisors[0]);
  CINCH_UNROLL for (int i = 0; i < kStreams * kStreams; ++i) notes.droutes[kFirstMix + i] = dm[i] * m[i];
}

template <typename T>
CINCH_ROW void note_small_tensors(const StreamRouting& routing, RoutingNotes& notes) {
  float* next = notes.small;
  CINCH_UNROLL for (const Tensor& tensor : routing.small) {
    for (int64_t i = 0; i < tensor.rows * tensor.cols; ++i) *next++ = widen(row_of<T>(tensor, 0).data[i]);
  }
}

CINCH_ROW void find_routes(bool constrained, const float* projections, const float* rstds, RoutingNotes& notes) {
  for (int route = 0; route < kRoutes; ++route) {
    const RouteTerms at = terms_of(constrained, route);
    const float normed = projections[at.projection] * rstds[at.stream];
    float value = notes.small[at.bias] + notes.small[at.scale] * (constrained ? normed : tanhf(normed));
    if (constrained && route < kFirstMix) value = (route < kFirstWrite ? 1.0F : 2.0F) / (1 + expf(-value));
    notes.routes[route] = value;
  }
  if (constrained) sinkhorn(notes);
}

// From notes.droutes: the projections' gradient, the pulls, and dsmall +=. HC does not read notes.routes.
template <typename T>
CINCH_ROW void find_routes_backward(bool constrained, const float* projections, const float* rstds, int64_t width,
                                    RoutingNotes& notes, T* dprojections, float* dsmall) {
  if (constrained) sinkhorn_backward(notes);
  for (float& pull : notes.pull) pull = 0;
  for (int route = 0; route < kRoutes; ++route) {
    const RouteTerms at = terms_of(constrained, route);
    float d = notes.droutes[route];
    if (constrained && route < kFirstMix) {
      d *= notes.routes[route] * (1 - notes.routes[route] * (route < kFirstWrite ? 1.0F : 0.5F));
    }
    const float rstd = rstds[at.stream];
    const float normed = projections[at.projection] * rstd;
    const float bent = constrained ? normed : tanhf(normed);
    dsmall[at.bias] += d;
    dsmall[at.scale] += d * bent;
    d *= notes.small[at.scale] * (constrained ? 1 : 1 - bent * bent);
    dprojections[at.projection] = narrow<T>(d * rstd);
    notes.pull[at.stream] += d * normed * rstd * rstd / static_cast<float>(constrained ? kStreams * width : width);
  }
  for (int i = 1; i < kStreams && constrained; ++i) notes.pull[i] = notes.pull[0];
}

// NOLINTEND(modernize-avoid-c-arrays)
