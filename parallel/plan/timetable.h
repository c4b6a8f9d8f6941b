#pragma once

#include <vector>

#include "parallel/plan/stage.h"

namespace cinch::parallel {

// The order of an arrangement's passes and transfers, from its stages' summed costs. Its figures are quick estimates,
// by which the search narrows its choice; a plan's programs give the exact ones.
struct Timetable {
  std::vector<PipelineTask> tasks;  // Per stage.
  std::vector<int> most_in_flight;  // Likewise.
  std::vector<Event> events;
  std::vector<double> bytes;  // Per pipeline rank, for each of its ranks.
  double seconds = 0;
  bool is_whole = true;  // It orders all micro-batches.

  double peak_bytes() const;
};

// Of a rank that holds units of that cost: its bytes without activations, and roughly what its step takes beside
// passes.
double parameter_bytes(const Cost& cost, const Layout& layout, const Workload& work);
double seconds_around_passes(const Cost& cost, const Layout& layout, const Workload& work, const Network& network);

// With more than `most_micro_batches`, it orders only so many and extends their steady pace.
Timetable make_timetable(const Arrangement& arrangement, const Workload& work, int most_micro_batches = INT32_MAX);

}  // namespace cinch::parallel
