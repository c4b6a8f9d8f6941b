#include "train/log/timing_report.h"

#include <algorithm>

#include "core/text.h"
#include "io/file/atomic_output.h"
#include "parallel/view/view.h"

namespace cinch::train {
namespace {

constexpr const char* kTraceName = "trace.json";
constexpr const char* kProfileName = "profile.json";
constexpr const char* kProfileStart = R"({"format": 1, "ops": [)";

}  // namespace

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
  for (const auto& [rank, factor] : stragglers_.newly_slow(job_.plan(), all_gather(world_, own))) {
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
