#include "train/log/timing_report.h"

#include <algorithm>

#include "core/text.h"
#include "core/transformed.h"
#include "io/file/atomic_output.h"
#include "parallel/view/view.h"

namespace cinch::train {
namespace {

constexpr const char* kTraceName = "trace.json";
constexpr const char* kProfileName = "profile.json";
constexpr const char* kProfileStart = R"({"format": 1, "ops": [)";

double lower_median(std::vector<double> values) {
  std::ranges::sort(values);
  return values[(values.size() - 1) / 2];
}

}  // namespace

// The ranks of one pipeline rank do the same work. Between pipeline ranks, the simulation's error comes on top, so the
// bar is higher.
std::vector<std::pair<int, double>> new_stragglers(const parallel::Plan& plan, std::span<const double> busy,
                                                   std::set<int>& known) {
  constexpr double kLeastExcessSeconds = 0.1;
  std::vector<int> pipeline_rank_of;
  for (int pipeline_rank = 0; pipeline_rank < plan.layout.pipeline(); ++pipeline_rank) {
    pipeline_rank_of.insert(pipeline_rank_of.end(), plan.layout.tensor[pipeline_rank], pipeline_rank);
  }
  std::vector<double> paces;
  std::vector<std::vector<double>> by_pipeline_rank(plan.layout.pipeline());
  for (int rank = 0; rank < std::ssize(busy); ++rank) {
    const int pipeline_rank = pipeline_rank_of[plan.rank_in_replica(rank)];
    paces.push_back(busy[rank] / plan.simulation.pipeline_ranks[pipeline_rank].passes);
    by_pipeline_rank[pipeline_rank].push_back(paces.back());
  }
  const std::vector<double> usual =
      transformed(by_pipeline_rank, [&](const auto& own) { return lower_median(own.size() > 1 ? own : paces); });

  std::vector<std::pair<int, double>> found;
  for (int rank = 0; rank < std::ssize(busy); ++rank) {
    const int pipeline_rank = pipeline_rank_of[plan.rank_in_replica(rank)];
    const double factor = paces[rank] / usual[pipeline_rank];
    const bool slow = factor > (by_pipeline_rank[pipeline_rank].size() > 1 ? 1.3 : 2) &&
                      busy[rank] * (1 - 1 / factor) > kLeastExcessSeconds;
    if (!slow) known.erase(rank);
    if (slow && known.insert(rank).second) found.emplace_back(rank, factor);
  }
  return found;
}

void TimingReport::check_files() const {
  const LoopSettings& loop = job_.run().loop;
  on_first_rank(world_, [&] {
    if (!io::is_folder(loop.output)) return;
    if (loop.trace_step > 0) io::check_replaceable("log.trace:", loop.output / kTraceName, parallel::kTraceMark);
    if (loop.profile) io::check_replaceable("log.profile:", loop.output / kProfileName, kProfileStart);
  });
}

void TimingReport::report_slow_ranks(int64_t step, const std::vector<parallel::Span>& spans) {
  double own = 0;
  for (const parallel::Span& span : spans) own += span.activity.event >= 0 && !span.activity.waiting ? span.seconds : 0;
  for (const auto& [rank, factor] : new_stragglers(job_.plan(), all_gather(world_, own), stragglers_)) {
    log_.say(
        fmt::format("warning: rank {} on {} is slow: in step {} it took {:.1f} times as long as others for such work",
                    rank, job_.device().affinities[rank].host, step, factor));
  }
}

void TimingReport::write_trace(int64_t step, const std::vector<parallel::Span>& spans) {
  constexpr int kFewRanks = 16;
  const bool shown = world_.rank() < std::max(kFewRanks, job_.plan().layout.ranks_per_replica());
  const std::vector<std::string> events =
      world_.all_gather(shown ? parallel::trace_events(job_.plan(), world_.rank(), spans) : "");
  const io::fs::path file = job_.run().loop.output / kTraceName;
  on_first_rank(world_, [&] { io::write_atomically(file, parallel::chrome_trace(job_.plan(), events)); });
  log_.say(fmt::format("traced step {} in {}", step, file.string()));
}

void TimingReport::write_profile() {
  distributed::together(world_, [&] {
    std::vector<std::string> lines;
    for (const device::OpProfile& op : job_.device().backend->finish_profile()) {
      lines.push_back(fmt::format(R"({{"op": "{}", "calls": {}, "seconds": {}, "flops": {}, "bytes": {}}})", op.name,
                                  op.calls, op.seconds, op.flops, op.bytes));
    }
    if (world_.rank() != 0) return;
    io::write_atomically(job_.run().loop.output / kProfileName,
                         fmt::format("{}\n{}\n]}}\n", kProfileStart, join(lines, ",\n")));
  });
}

}  // namespace cinch::train
