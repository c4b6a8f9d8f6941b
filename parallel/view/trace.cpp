#include "core/text.h"
#include "parallel/view/view.h"

namespace cinch::parallel {
namespace {

constexpr int kPredicted = 0;
constexpr int kMeasured = 1;
constexpr std::array kCategories{"forward", "backward", "weight_gradient"};

// Every name here is cinch's own, so none needs escaping.
std::string span_event(int process, int rank, const std::string& name, const char* category, const Span& span) {
  return fmt::format(R"({{"ph":"X","pid":{},"tid":{},"name":"{}","cat":"{}","ts":{:.3f},"dur":{:.3f}{}}},)"
                     "\n",
                     process, rank, name, category, 1e6 * span.start,
                     // Rounding must not make a span overlap the next.
                     std::max(0.0, 1e6 * span.seconds - 0.002),
                     process == kMeasured ? fmt::format(R"(,"tdur":{:.3f})", 1e6 * span.thread_seconds) : "");
}

std::string name_event(const char* what, int process, int rank, const std::string& name) {
  return fmt::format(R"({{"ph":"M","pid":{},"tid":{},"name":"{}_name","args":{{"name":"{}"}}}},)"
                     "\n",
                     process, rank, what, name);
}

std::string predicted_events(const Plan& plan) {
  const Simulation& simulation = plan.simulation;
  std::string text = name_event("process", kPredicted, 0, "predicted");
  const auto add = [&](Range ranks, const std::string& name, const char* category, double start, double seconds) {
    for (auto rank = static_cast<int>(ranks.begin); rank < ranks.end && seconds > 0; ++rank) {
      text += span_event(kPredicted, rank, name, category, {{}, start, seconds});
    }
  };
  for (int rank = 0; rank < plan.layout.ranks_per_replica(); ++rank) {
    text += name_event("thread", kPredicted, rank, fmt::format("rank {}", rank));
  }
  for (const Event& event : simulation.passes) {
    add(plan.stages[event.index].ranks, name_of(plan, event), kCategories.at(event.part), event.start,
        event.end - event.start);
  }
  for (int pipeline_rank = 0; pipeline_rank < plan.layout.pipeline(); ++pipeline_rank) {
    const Simulation::PipelineRank& own = simulation.pipeline_ranks[pipeline_rank];
    const Range ranks = plan.layout.ranks_of(pipeline_rank);
    add(ranks, "reduce", "wait", own.end, own.agreed - own.end);
    add(ranks, "update", "update", own.agreed, own.updated - own.agreed);
  }
  return text;
}

}  // namespace

std::string trace_events(const Plan& plan, int rank, const std::vector<Span>& spans) {
  std::string text = name_event("thread", kMeasured, rank, fmt::format("rank {}", rank));
  for (const Span& span : spans) {
    const int event = span.activity.event;
    if (span.activity.waiting) {
      text += span_event(kMeasured, rank, "wait", "wait", span);
    } else if (event < 0) {
      text += span_event(kMeasured, rank, event == Action::kStart ? "clear" : "update", "update", span);
    } else {
      const Event& pass = plan.timetable.events[event];
      text += span_event(kMeasured, rank, name_of(plan, pass), kCategories.at(pass.part), span);
    }
  }
  return text;
}

std::string chrome_trace(const Plan& plan, const std::vector<std::string>& measured) {
  std::string events = predicted_events(plan);
  if (!measured.empty()) events += name_event("process", kMeasured, 0, "measured") + join(measured, "");
  events.resize(events.size() - 2);
  return fmt::format("{}{}\"traceEvents\":[\n{}\n]}}\n", kTraceMark, measured.empty() ? kPredictedTraceMark : "",
                     events);
}

}  // namespace cinch::parallel
