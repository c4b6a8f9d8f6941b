#include "parallel/plan/schedule.h"

#include <map>

#include "tests/support/runs.h"

namespace cinch::test {
namespace {

using parallel::Event;
using parallel::kBackward;
using parallel::kForward;
using parallel::Plan;
using Orders = std::vector<std::string>;

// A chain of stages, each on a group of its own, with links that take no time.
std::vector<Event> chain(std::vector<parallel::PipelineTask> tasks, int micro_batches) {
  std::vector<parallel::Edge> edges;
  for (int stage = 0; stage < std::ssize(tasks); ++stage) {
    tasks[stage].pipeline_rank = stage;
    if (stage > 0) edges.push_back({stage - 1, stage});
  }
  return parallel::order_events(tasks, edges, micro_batches);
}

Orders orders_of(const std::vector<Event>& events) {
  Orders orders;
  for (const Event& event : events) {
    if (event.kind != Event::Kind::Pass) continue;
    orders.resize(std::max<size_t>(orders.size(), event.index + 1));
    orders[event.index] += "FBW"[event.part];
  }
  return orders;
}

double end_of(const std::vector<Event>& events) {
  double end = 0;
  for (const Event& event : events) end = std::max(end, event.end);
  return end;
}

std::vector<parallel::PipelineTask> equal_tasks(int stages, int unfinished) {
  std::vector<parallel::PipelineTask> tasks;
  for (int left = stages; left > 0; --left)
    tasks.push_back({.seconds = {1, 1, 1}, .in_flight = left, .unfinished = unfinished});
  return tasks;
}

TEST(Schedule, EqualStagesGiveThePublishedOrdersAndBubbles) {
  EXPECT_EQ(orders_of(chain(equal_tasks(3, 0), 5)), (Orders{"FFFBFBFBBB", "FFBFBFBFBB", "FBFBFBFBFB"}));
  // With P stages, 1F1B idles for (P - 1)(F + B + W). Deferred weight gradients fill part of that in the same memory,
  // and with twice as much, all but the last stage's first wait.
  EXPECT_EQ(end_of(chain(equal_tasks(4, 0), 12)), 12 * 3 + 3 * 3);
  EXPECT_LT(end_of(chain(equal_tasks(4, 4), 12)), 12 * 3 + 3 * 2);
  std::vector<parallel::PipelineTask> roomy = equal_tasks(4, 8);
  for (parallel::PipelineTask& task : roomy) task.in_flight += 4;
  EXPECT_EQ(end_of(chain(roomy, 12)), 12 * 3 + 3 * 1);
  const parallel::PipelineTask gpipe{.seconds = {1, 1, 1}, .in_flight = 3, .forward_first = true};
  EXPECT_EQ(orders_of(chain({gpipe, gpipe}, 3)), (Orders{"FFFBBB", "FFFBBB"}));
}

TEST(Schedule, TheOrderFollowsTheStagesTimes) {
  const parallel::PipelineTask quick{.seconds = {1, 1, 0}, .in_flight = 4};
  const parallel::PipelineTask slow{.seconds = {5, 5, 0}, .in_flight = 4};
  EXPECT_EQ(orders_of(chain({quick, slow}, 4))[0], "FFFFBBBB");
  EXPECT_EQ(orders_of(chain({slow, quick}, 4))[0], "FFBBFFBB");
}

TEST(Schedule, TheVPutsBothEndsOnOneGroup) {
  std::vector<int> pipeline_ranks;
  for (const parallel::Stage& stage :
       plan_of("", {"parallel.pipeline=3", "parallel.schedule=v", "parallel.vocab=false"}).stages) {
    pipeline_ranks.push_back(stage.pipeline_rank);
  }
  EXPECT_EQ(pipeline_ranks, (std::vector{0, 1, 2, 2, 1, 0}));
}

TEST(Schedule, DrawnPlansKeepTheirDependenciesAndLimits) {
  for (uint64_t seed = 0; seed < 200; ++seed) {
    const Plan plan = drawn_plan(seed);
    std::vector<double> free_at(plan.layout.pipeline());
    std::vector<std::array<int, parallel::kParts>> done(plan.stages.size());
    std::map<std::tuple<int, int, int>, double> arrived;  // By route, direction and micro-batch.
    for (const Event& event : plan.timetable.events) {
      if (event.kind == Event::Kind::Transfer) {
        const parallel::Route& route = plan.routing.routes[event.index];
        ASSERT_GT(done[event.part == kForward ? route.from : route.to].at(event.part), event.micro) << seed;
        arrived[{event.index, event.part, event.micro}] = event.end;
        continue;
      }
      ASSERT_GE(event.start, std::exchange(free_at[plan.stages[event.index].pipeline_rank], event.end)) << seed;
      ASSERT_EQ(event.micro, done[event.index].at(event.part)++) << seed;
      if (plan.stages[event.index].kind == parallel::Stage::Kind::Layers) {
        ASSERT_LE(done[event.index][kForward] - done[event.index][kBackward], plan.layout.in_flight) << seed;
      }
      for (int index = 0; index < std::ssize(plan.routing.routes) && event.part <= kBackward; ++index) {
        const parallel::Route& route = plan.routing.routes[index];
        if ((event.part == kForward ? route.to : route.from) != event.index) continue;
        ASSERT_LE(arrived.at({index, event.part, event.micro}), event.start) << seed;
      }
    }
    for (size_t stage = 0; stage < done.size(); ++stage) {
      const int weights = plan.timetable.tasks[stage].unfinished > 0 ? plan.micro_batches() : 0;
      EXPECT_EQ(done[stage], (std::array{plan.micro_batches(), plan.micro_batches(), weights})) << seed;
    }
  }
}

}  // namespace
}  // namespace cinch::test
