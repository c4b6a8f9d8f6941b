// A token's routes from its projections, and back. The team's lanes share out the routes, and meet in its
// notes. See row-inl.h.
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

// NOLINTNEXTLINE(bugprone-macro-parentheses)
#define CINCH_OWN_INDICES(i, count) for (int i = team.lane(); i < (count); i += team.lanes())
// NOLINTNEXTLINE(bugprone-macro-parentheses)
#define CINCH_ALONG_SIDE(i) CINCH_UNROLL for (int i = 0; i < Team::kSide; ++i)

// A lane's part of the mixing matrix, which starts at the entry of the lane's number.
inline constexpr int kOwnEntries = Team::kSide * Team::kSide;
using Square = float[kOwnEntries];

template <bool kByRows, int kSide = kStreams>
CINCH_ROW int entry(int line, int along) {
  return kByRows ? line * kSide + along : along * kSide + line;
}

template <bool kByRows>
CINCH_ROW float& own(Square& m, int line, int along) {
  return m[entry<kByRows, Team::kSide>(line, along)];
}

template <bool kByRows>
CINCH_ROW int first_line() {
  return kByRows ? Team::lane() / kStreams : Team::lane() % kStreams;
}

CINCH_ROW bool holds_entries() { return Team::lane() * kOwnEntries < kStreams * kStreams; }

template <bool kByRows>
CINCH_ROW float line_sum(float value) {
  return Team::along_line<kByRows>(value, [](float a, float b) { return a + b; });
}

template <bool kByRows>
CINCH_ROW void normalize(Square& m, float* divisors, float delta) {
  CINCH_ALONG_SIDE(line) {
    float sum = own<kByRows>(m, line, 0);
    CINCH_UNROLL for (int i = 1; i < Team::kSide; ++i) sum += own<kByRows>(m, line, i);
    sum = line_sum<kByRows>(sum) + delta;
    if (first_line<!kByRows>() == 0) divisors[first_line<kByRows>() + line] = sum;
    const float inverse = 1 / sum;
    CINCH_ALONG_SIDE(i) own<kByRows>(m, line, i) *= inverse;
  }
}

// Also takes `m` back a step, so that only the divisors need keeping.
template <bool kByRows>
CINCH_ROW void normalize_backward(Square& m, Square& dm, const float* divisors) {
  CINCH_ALONG_SIDE(line) {
    const float divisor = divisors[first_line<kByRows>() + line];
    const float inverse = 1 / divisor;
    float along = 0;
    CINCH_ALONG_SIDE(i) along += own<kByRows>(dm, line, i) * own<kByRows>(m, line, i);
    along = line_sum<kByRows>(along);
    CINCH_ALONG_SIDE(i) {
      own<kByRows>(dm, line, i) = (own<kByRows>(dm, line, i) - along) * inverse;
      own<kByRows>(m, line, i) *= divisor;
    }
  }
}

// From logits: the softmax of each row, and then columns and rows in turn, ending on columns.
CINCH_ROW void sinkhorn(RoutingNotes& notes) {
  float* const mix = notes.routes + kFirstMix + Team::lane();
  Square m;
  CINCH_UNROLL for (int i = 0; i < kOwnEntries; ++i) m[i] = mix[i];
  CINCH_ALONG_SIDE(to) {
    float largest = -INFINITY;
    CINCH_ALONG_SIDE(i) largest = fmaxf(largest, own<true>(m, to, i));
    largest = Team::along_line<true>(largest, [](float a, float b) { return fmaxf(a, b); });
    CINCH_ALONG_SIDE(i) own<true>(m, to, i) = expf(own<true>(m, to, i) - largest);
  }
  normalize<true>(m, notes.divisors[0], 0);
  CINCH_UNROLL for (float& value : m) value += kSinkhornDelta;
  for (int round = 0; round < kSinkhornRounds; ++round) {
    if (round > 0) normalize<true>(m, notes.divisors[2 * round], kSinkhornDelta);
    normalize<false>(m, notes.divisors[2 * round + 1], kSinkhornDelta);
  }
  CINCH_UNROLL for (int i = 0; i < kOwnEntries; ++i) mix[i] = m[i];
}

// Through all the rounds, since they need not have converged.
CINCH_ROW void sinkhorn_backward(RoutingNotes& notes) {
  const int first = kFirstMix + Team::lane();
  Square m;
  Square dm;
  CINCH_UNROLL for (int i = 0; i < kOwnEntries; ++i) {
    m[i] = notes.routes[first + i];
    dm[i] = notes.droutes[first + i];
  }
  for (int round = kSinkhornRounds - 1; round >= 0; --round) {
    normalize_backward<false>(m, dm, notes.divisors[2 * round + 1]);
    if (round > 0) normalize_backward<true>(m, dm, notes.divisors[2 * round]);
  }
  CINCH_UNROLL for (float& value : m) value -= kSinkhornDelta;
  // Now these are the exponentials, each of which is its own derivative.
  normalize_backward<true>(m, dm, notes.divisors[0]);
  CINCH_UNROLL for (int i = 0; i < kOwnEntries; ++i) notes.droutes[first + i] = dm[i] * m[i];
}

// This and the next two end with a meeting.
template <typename T>
CINCH_ROW void note_small_tensors(const Team& team, const StreamRouting& routing, RoutingNotes& notes) {
  float* next = notes.small;
  CINCH_UNROLL for (const Tensor& tensor : routing.small) {
    const auto size = static_cast<int>(tensor.rows * tensor.cols);
    CINCH_OWN_INDICES(i, size) next[i] = widen(row_of<T>(tensor, 0).data[i]);
    next += size;
  }
  team.meet();
}

CINCH_ROW void find_routes(const Team& team, bool constrained, const float* projections, const float* rstds,
                           RoutingNotes& notes) {
  CINCH_OWN_INDICES(route, kRoutes) {
    const RouteTerms at = terms_of(constrained, route);
    const float normed = projections[at.projection] * rstds[at.stream];
    float value = notes.small[at.bias] + notes.small[at.scale] * (constrained ? normed : tanhf(normed));
    if (constrained && route < kFirstMix) value = (route < kFirstWrite ? 1.0F : 2.0F) / (1 + expf(-value));
    notes.routes[route] = value;
  }
  team.meet();
  if (constrained && holds_entries()) sinkhorn(notes);
  team.meet();
}

// From notes.droutes: the projections' gradient, the pulls, and team.sums +=, which are the small tensors' gradients.
// HC does not read notes.routes.
template <typename T>
CINCH_ROW void find_routes_backward(const Team& team, bool constrained, const float* projections, const float* rstds,
                                    int64_t width, RoutingNotes& notes, T* dprojections) {
  if (constrained && holds_entries()) sinkhorn_backward(notes);
  team.meet();
  // Each route leaves two terms in place of its value and gradient: of a pull, and of its scale's gradient.
  float* const pulls = notes.routes;
  float* const dscales = notes.droutes;
  CINCH_OWN_INDICES(route, kRoutes) {
    const RouteTerms at = terms_of(constrained, route);
    float d = notes.droutes[route];
    if (constrained && route < kFirstMix) {
      d *= notes.routes[route] * (1 - notes.routes[route] * (route < kFirstWrite ? 1.0F : 0.5F));
    }
    const float rstd = rstds[at.stream];
    const float normed = projections[at.projection] * rstd;
    const float bent = constrained ? normed : tanhf(normed);
    team.sums[at.bias] += d;
    dscales[route] = d * bent;
    d *= notes.small[at.scale] * (constrained ? 1 : 1 - bent * bent);
    dprojections[at.projection] = narrow<T>(d * rstd);
    pulls[route] = d * normed * rstd * rstd / static_cast<float>(constrained ? kStreams * width : width);
  }
  team.meet();
  static_assert(kSmallValues - kRoutes <= kStreams);
  CINCH_OWN_INDICES(i, kStreams) {
    float pull = 0;
    float dscale = 0;
    CINCH_UNROLL for (int route = 0; route < kRoutes; ++route) {
      const RouteTerms at = terms_of(constrained, route);
      if (constrained || at.stream == i) pull += pulls[route];
      if (at.scale == kRoutes + i) dscale += dscales[route];
    }
    notes.pull[i] = pull;
    if (kRoutes + i < kSmallValues) team.sums[kRoutes + i] += dscale;
  }
  team.meet();
}

// NOLINTEND(modernize-avoid-c-arrays)
