#include "parallel/plan/schedule.h"

#include <algorithm>
#include <cmath>
#include <queue>
#include <tuple>

#include "core/error.h"

namespace cinch::parallel {
namespace {

constexpr int kLead = 3;

// A list scheduler: it always places the pass or the transfer that can start first.
class ListScheduler {
 public:
  ListScheduler(const std::vector<PipelineTask>& tasks, const std::vector<Edge>& edges, int micro_batches)
      : tasks_(tasks), edges_(edges), micro_batches_(micro_batches), states_(tasks.size()) {
    for (int task = 0; task < std::ssize(tasks); ++task) {
      pipeline_ranks_.resize(std::max<size_t>(pipeline_ranks_.size(), tasks[task].pipeline_rank + 1));
      pipeline_ranks_[tasks[task].pipeline_rank].tasks.push_back(task);
      for (std::vector<Inbox>& inboxes : states_[task].inboxes) inboxes.resize(micro_batches);
      if (tasks[task].paced_by >= 0) states_[tasks[task].paced_by].paced.push_back(task);
    }
    for (int edge = 0; edge < std::ssize(edges); ++edge) {
      states_[edges[edge].from].departures[kForward].push_back(edge);
      states_[edges[edge].to].departures[kBackward].push_back(edge);
    }
    earliest_.assign(2 * pipeline_ranks_.size(), {INFINITY, 0});
    events_.reserve((kParts * tasks.size() + 2 * edges.size()) * micro_batches);
  }

  std::vector<Event> run() {
    for (PipelineRank& pipeline_rank : pipeline_ranks_) choose_next(pipeline_rank);
    for (;;) {
      PipelineRank& first = pipeline_ranks_[earliest_[1].second];
      if (!running_.empty() && running_.top().first <= first.next.start) {
        const Event pass = events_[running_.top().second];
        running_.pop();
        send_results(pass);
      } else if (first.next.start < INFINITY) {
        start_next(first);
      } else {
        break;
      }
    }
    for (const State& state : states_) ensure(state.done[kBackward] == micro_batches_, "some pass can always start");
    return std::move(events_);
  }

 private:
  using Timed = std::pair<double, size_t>;

  struct Inbox {
    size_t count = 0;
    double latest = 0;
  };

  struct State {
    std::array<std::vector<int>, 2> departures;  // Per direction: edges. Those of one are the arrivals of the other.
    std::array<std::vector<Inbox>, 2> inboxes;   // Per direction and micro-batch.
    std::array<int, kParts> done{};
    std::vector<int> paced;  // Tasks.
  };

  struct PipelineRank {
    std::vector<int> tasks;
    double free_at = 0;
    double sends_free_at = 0;
    double receives_free_at = 0;
    double latest_launch = 0;
    Event next;
  };

  // When the task's next pass of that part has all that it needs, if it has.
  double ready_at(int index, Part part) const {
    const PipelineTask& task = tasks_[index];
    const State& state = states_[index];
    const std::array<int, kParts>& done = state.done;
    if (part == kWeightGradient) return task.unfinished > 0 && done[part] < done[kBackward] ? 0 : INFINITY;
    const bool allowed =
        part == kForward
            ? done[kForward] < std::min(micro_batches_, done[kBackward] + task.in_flight) &&
                  (task.unfinished == 0 || done[kForward] < done[kWeightGradient] + task.unfinished)
            : done[kBackward] < done[kForward] && (!task.forward_first || done[kForward] == micro_batches_);
    const bool too_far =
        part == kForward && task.paced_by >= 0 && done[part] >= states_[task.paced_by].done[part] + kLead;
    if (!allowed || too_far) return INFINITY;
    const Inbox& inbox = state.inboxes.at(part)[done.at(part)];
    return inbox.count == state.departures.at(1 - part).size() ? inbox.latest : INFINITY;
  }

  void choose_next(PipelineRank& pipeline_rank) {
    const auto rank = [&](const Event& pass) {
      return std::tuple(pass.start, pass.part == kWeightGradient, !tasks_[pass.index].urgent, pass.micro);
    };
    pipeline_rank.next = {.start = INFINITY};
    for (const int task : pipeline_rank.tasks) {
      for (const Part part : {kBackward, kForward, kWeightGradient}) {
        const double ready = ready_at(task, part);
        if (ready == INFINITY) continue;
        const Event pass{Event::Kind::Pass, task, part, states_[task].done.at(part),
                         std::max({now_, pipeline_rank.free_at, ready})};
        if (rank(pass) < rank(pipeline_rank.next)) pipeline_rank.next = pass;
      }
    }
    const size_t index = &pipeline_rank - pipeline_ranks_.data();
    size_t node = pipeline_ranks_.size() + index;
    for (Timed first{pipeline_rank.next.start, index}; node > 0 && earliest_[node] != first; node /= 2) {
      earliest_[node] = first;
      if (node > 1) first = std::min(first, earliest_[node ^ 1]);
    }
  }

  void start_next(PipelineRank& pipeline_rank) {
    Event pass = pipeline_rank.next;
    const PipelineTask& task = tasks_[pass.index];
    const bool with_weights = pass.part == kBackward && task.unfinished == 0;
    pass.end = pass.start + task.seconds.at(pass.part) + (with_weights ? task.seconds[kWeightGradient] : 0);
    pipeline_rank.free_at = pass.end;
    ++states_[pass.index].done.at(pass.part);
    if (pass.part != kWeightGradient) running_.emplace(pass.end, events_.size());
    events_.push_back(pass);
    now_ = pass.start;
    choose_next(pipeline_rank);
    for (const int paced : states_[pass.index].paced) choose_next(pipeline_ranks_[tasks_[paced].pipeline_rank]);
  }

  // A rank launches all in order. So a receive follows the running pass's collectives, and those of the next pass wait
  // for a message whose lane is busy.
  void time_transfer(const Edge& edge, int sender, int receiver, Event& transfer) {
    PipelineRank& own = pipeline_ranks_[tasks_[sender].pipeline_rank];
    PipelineRank& other = pipeline_ranks_[tasks_[receiver].pipeline_rank];
    own.latest_launch = std::max({own.latest_launch, own.sends_free_at, transfer.start});
    other.latest_launch =
        std::max({other.latest_launch, other.receives_free_at, tasks_[receiver].has_collectives ? other.free_at : 0});
    transfer.start = std::max(own.latest_launch, other.latest_launch);
    transfer.end = own.sends_free_at = other.receives_free_at = transfer.start + edge.seconds;
    if (!tasks_[sender].has_lanes) own.receives_free_at = other.sends_free_at = transfer.end;
    for (const int task : {sender, receiver}) {
      PipelineRank& end = task == sender ? own : other;
      if (task == edge.in_parts_at) end.latest_launch = transfer.start + edge.seconds / 2;
      if (tasks_[task].has_collectives) end.free_at = std::max(end.free_at, end.latest_launch);
    }
  }

  void send_results(const Event& pass) {
    PipelineRank& own = pipeline_ranks_[tasks_[pass.index].pipeline_rank];
    for (const int index : states_[pass.index].departures.at(pass.part)) {
      const Edge& edge = edges_[index];
      const int receiver = pass.part == kForward ? edge.to : edge.from;
      PipelineRank& other = pipeline_ranks_[tasks_[receiver].pipeline_rank];
      Event transfer{Event::Kind::Transfer, index, pass.part, pass.micro, pass.end, pass.end};
      const double free_at = other.free_at;
      if (&other != &own) time_transfer(edge, pass.index, receiver, transfer);
      events_.push_back(transfer);
      Inbox& inbox = states_[receiver].inboxes.at(pass.part)[pass.micro];
      inbox = {inbox.count + 1, std::max(inbox.latest, transfer.end)};
      if (other.free_at != free_at || inbox.count == states_[receiver].departures.at(1 - pass.part).size())
        choose_next(other);
    }
    if (tasks_[pass.index].has_collectives) choose_next(own);
  }

  const std::vector<PipelineTask>& tasks_;
  const std::vector<Edge>& edges_;
  int micro_batches_;
  std::vector<State> states_;
  std::vector<PipelineRank> pipeline_ranks_;
  std::vector<Timed> earliest_;  // A tournament tree of the pipeline ranks' next starts, with its root at 1.
  // The ends of the passes whose results have not left yet, and their events.
  std::priority_queue<Timed, std::vector<Timed>, std::greater<>> running_;
  std::vector<Event> events_;
  double now_ = 0;
};

}  // namespace

std::vector<Event> order_events(const std::vector<PipelineTask>& tasks, const std::vector<Edge>& edges,
                                int micro_batches) {
  return ListScheduler(tasks, edges, micro_batches).run();
}

}  // namespace cinch::parallel
