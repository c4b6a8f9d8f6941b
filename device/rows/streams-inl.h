// Hyper-connections. Each op passes over a token's streams at most twice, the second time from the cache. See
// row-inl.h.
#include "device/rows/routes-inl.h"
// NOLINTBEGIN(modernize-avoid-c-arrays)

#define CINCH_EACH_STREAM(i) CINCH_UNROLL for (int i = 0; i < kStreams; ++i)  // NOLINT(bugprone-macro-parentheses)

template <typename T>
struct StreamRows {
  Row<T> of[kStreams];
};

template <typename T>
CINCH_ROW StreamRows<T> rows_of(const Tensor (&streams)[kStreams], int64_t t) {
  StreamRows<T> rows;
  CINCH_EACH_STREAM(i) rows.of[i] = row_of<T>(streams[i], t);
  return rows;
}

template <typename T>
CINCH_ROW Row<T> kept_row(const Tensor& kept, int64_t t, int index) {
  const int64_t width = kept.cols / (kStreams + 1);
  return row_of<T>(kept, t).part(index * width, width);
}

template <typename T>
CINCH_ROW StreamRows<T> kept_rows(const Tensor& kept, int64_t t) {
  StreamRows<T> rows;
  CINCH_EACH_STREAM(i) rows.of[i] = kept_row<T>(kept, t, i);
  return rows;
}

template <typename T>
CINCH_ROW void step(const ReadStreams& op, const Team& team, int64_t t) {
  const StreamRouting& routing = op.routing;
  const StreamRows<T> streams = rows_of<T>(op.streams, t);
  const StreamRows<T> kept = kept_rows<T>(routing.kept, t);
  const Row<T> input = row_of<T>(op.input, t);
  RoutingNotes& notes = *reinterpret_cast<RoutingNotes*>(team.notes);
  float squares[kStreams];
  float all_squares = 0;
  CINCH_EACH_STREAM(i) all_squares += squares[i] = dot(team, streams.of[i], streams.of[i]);
  float* const routes = row_of<float>(routing.routes, t).data;
  if (team.lane() == 0) {
    CINCH_EACH_STREAM(i) {
      routes[kRoutes + i] = routing.constrained ? inverse_rms(all_squares, kStreams * input.cols, 1e-6F)
                                                : inverse_rms(squares[i], input.cols, 1e-8F);
    }
  }
  note_small_tensors<T>(team, routing, notes);
  find_routes(team, routing.constrained, row_of<float>(routing.projections, t).data, routes + kRoutes, notes);
  CINCH_OWN_INDICES(route, kRoutes) routes[route] = notes.routes[route];
  CINCH_OWN_PACKS(c, input.cols) {
    Pack sum = splat(0);
    CINCH_EACH_STREAM(i) {
      const Pack x = streams.of[i][c];
      kept.of[i].put(c, x);
      sum = sum + splat(notes.routes[i]) * x;
    }
    input.put(c, sum);
  }
}

template <typename T>
CINCH_ROW void step(const WriteStreams& op, const Team& /*team*/, int64_t t) {
  const StreamRows<T> streams = rows_of<T>(op.streams, t);
  const StreamRows<T> kept = kept_rows<T>(op.kept, t);
  const Row<T> output = row_of<T>(op.output, t);
  const Row<T> kept_output = kept_row<T>(op.kept, t, kStreams);
  const float* const routes = row_of<float>(op.routes, t).data;
  CINCH_OWN_PACKS(c, output.cols) {
    kept_output.put(c, output[c]);
    const Pack y = output[c] * splat(op.scale);
    Pack x[kStreams];
    CINCH_EACH_STREAM(i) x[i] = kept.of[i][c];
    CINCH_EACH_STREAM(to) {
      Pack sum = splat(routes[kFirstWrite + to]) * y;
      CINCH_EACH_STREAM(i) sum = sum + splat(routes[kFirstMix + entry<true>(to, i)]) * x[i];
      streams.of[to].put(c, sum);
    }
  }
}

template <typename T>
CINCH_ROW void step(const WriteStreamsBackward& op, const Team& /*team*/, int64_t t) {
  const StreamRows<T> dstreams = rows_of<T>(op.dstreams, t);
  const Row<T> doutput = row_of<T>(op.doutput, t);
  const float* const writes = row_of<float>(op.routes, t).data + kFirstWrite;
  CINCH_OWN_PACKS(c, doutput.cols) {
    Pack sum = splat(0);
    CINCH_EACH_STREAM(i) sum = sum + splat(writes[i]) * dstreams.of[i][c];
    doutput.put(c, sum * splat(op.scale));
  }
}

// results[i] = scale * vector . rows[i]
template <typename T>
CINCH_ROW void note_dots(const Team& team, const Row<T>& vector, const StreamRows<T>& rows, float scale,
                         float* results) {
  Pack sums[kStreams];
  CINCH_UNROLL for (Pack& sum : sums) sum = splat(0);
  CINCH_OWN_PACKS(c, vector.cols) {
    const Pack x = vector[c];
    CINCH_EACH_STREAM(i) sums[i] = sums[i] + x * rows.of[i][c];
  }
  CINCH_EACH_STREAM(i) {
    const float sum = team.sum(sums[i]);
    if (team.lane() == 0) results[i] = scale * sum;
  }
}

template <typename T>
CINCH_ROW void step(const ReadStreamsBackward& op, const Team& team, int64_t t) {
  const StreamRouting& routing = op.routing;
  const StreamRows<T> dstreams = rows_of<T>(op.dstreams, t);
  const StreamRows<T> kept = kept_rows<T>(routing.kept, t);
  const Row<T> dinput = row_of<T>(op.dinput, t);
  const float* const routes = row_of<float>(routing.routes, t).data;
  RoutingNotes& notes = *reinterpret_cast<RoutingNotes*>(team.notes);
  note_dots(team, dinput, kept, 1, notes.droutes);
  note_dots(team, kept_row<T>(routing.kept, t, kStreams), dstreams, op.scale, notes.droutes + kFirstWrite);
  CINCH_EACH_STREAM(to) note_dots(team, dstreams.of[to], kept, 1, notes.droutes + kFirstMix + to * kStreams);
  const float* const projections = row_of<float>(routing.projections, t).data;
  note_small_tensors<T>(team, routing, notes);
  if (routing.constrained) find_routes(team, true, projections, routes + kRoutes, notes);
  find_routes_backward(team, routing.constrained, projections, routes + kRoutes, dinput.cols, notes,
                       row_of<T>(op.dprojections, t).data);
  CINCH_OWN_PACKS(c, dinput.cols) {
    const Pack din = dinput[c];
    Pack d[kStreams];
    CINCH_EACH_STREAM(to) d[to] = dstreams.of[to][c];
    CINCH_EACH_STREAM(i) {
      Pack sum = splat(routes[i]) * din + splat(-notes.pull[i]) * kept.of[i][c];
      CINCH_EACH_STREAM(to) sum = sum + splat(routes[kFirstMix + entry<true>(to, i)]) * d[to];
      dstreams.of[i].put(c, sum);
    }
  }
}

template <typename T>
CINCH_ROW void conclude(const ReadStreamsBackward& op, int64_t index, float total) {
  CINCH_UNROLL for (const Tensor& gradient : op.dsmall) {
    const int64_t size = gradient.rows * gradient.cols;
    if (0 <= index && index < size) row_of<float>(gradient, 0).data[index] += total;
    index -= size;
  }
}

// NOLINTEND(modernize-avoid-c-arrays)
