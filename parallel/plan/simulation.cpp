#include "parallel/plan/simulation.h"

#include <algorithm>
#include <array>
#include <deque>
#include <map>
#include <memory>
#include <optional>

#include "core/transformed.h"
#include "distributed/lane.h"
#include "parallel/plan/muon.h"
#include "parallel/plan/network.h"
#include "parallel/plan/recorder.h"
#include "parallel/plan/update.h"

namespace cinch::parallel {
namespace {

using Operation = distributed::Collective;

// What an op costs whenever it runs.
struct Price {
  double seconds = 0;
  double core_seconds = 0;  // For which a message keeps a CPU from computing.
  double sent_bytes = 0;
};

// A message or collective, which begins once all who take part have launched it.
struct Meeting {
  size_t parties = 0;
  std::vector<int> posters;  // Pipeline ranks.
  size_t launched = 0;
  double seconds = 0;
  double latest_launch = 0;
  std::optional<double> done;
};

// One rank's part in a meeting. A CPU has one lane for all.
struct Launch {
  std::shared_ptr<Meeting> meeting;
  size_t lane = 0;
  double ready = 0;  // When its tensor is.
};

class Simulator {
 public:
  explicit Simulator(const Plan& plan) : plan_(plan), network_(plan.machine, plan.layout) {
    const Layout& layout = plan.layout;
    result_.passes = plan.timetable.events;
    const std::vector<double> flops = muon_flops(plan);
    std::vector<int> busiest(layout.pipeline());
    for (int index = 0; index < layout.pipeline(); ++index)
      busiest[index] = static_cast<int>(layout.ranks_of(index).begin);
    for (int rank = 0; rank < std::ssize(flops) && plan.muon(); ++rank) {
      int& known = busiest[layout.pipeline_rank_at(plan.rank_in_replica(rank))];
      if (flops[rank] > flops[known]) known = rank;
    }
    for (const ReplicaClass& one : plan.cluster.classes) {
      for (int index = 0; index < layout.pipeline(); ++index) {
        Walker& walker = walkers_.emplace_back();
        walker.rank = one.first * layout.ranks_per_replica() + static_cast<int>(layout.ranks_of(index).begin);
        walker.kind = one.kinds[index];
        walker.stands_for = one.replicas * layout.tensor[index];
        load(walker, busiest[index], one.micro_batches);
      }
    }
    result_.pipeline_ranks.resize(walkers_.size());
  }

  Simulation run() {
    for (int index = 0; index < std::ssize(walkers_); ++index) ready_.push_back(index);
    for (; !ready_.empty(); ready_.pop_front()) walk(ready_.front());
    double busy = 0;
    for (int index = 0; index < std::ssize(walkers_); ++index) {
      ensure(walkers_[index].next == walkers_[index].program.actions.size(), "a simulated step ends");
      Simulation::PipelineRank& own = result_.pipeline_ranks[index];
      own.updated = walkers_[index].clock;
      result_.seconds = std::max(result_.seconds, own.updated);
      busy += static_cast<double>(walkers_[index].stands_for) * (own.passes + own.update);
    }
    result_.bubble = std::max(0.0, 1 - busy / (result_.seconds * plan_.layout.ranks()));
    result_.pipeline_ranks.resize(plan_.layout.pipeline());
    std::erase_if(result_.passes, [](const Event& event) { return event.kind != Event::Kind::Pass; });
    return std::move(result_);
  }

 private:
  struct Walker {
    int rank = 0;
    int kind = 0;
    int64_t stands_for = 1;  // So many ranks.
    Program program;         // The passes, and then the update.
    std::vector<Price> prices;
    size_t next = 0;
    double clock = 0;
    int event = -1;  // The pass that has begun.
    std::deque<Launch> unlaunched;
    double latest_launch = 0;
    std::array<std::shared_ptr<Meeting>, distributed::kLanes> last_in_lane;
    std::map<std::pair<int, int>, double> reserved;
    std::map<std::pair<int, int>, std::shared_ptr<Meeting>> posted;
    const Meeting* awaited = nullptr;
  };

  // Muon's rounds take as long as on the rank that has the most to do.
  void load(Walker& walker, int busiest, int micro_batches) {
    Program& program = walker.program;
    program = train_program(plan_, walker.rank);
    std::erase_if(program.actions,
                  [&](const Action& action) { return action.micro >= micro_batches && !action.of_bucket; });
    const int first_of_update = static_cast<int>(program.ops.size());
    Program update = update_program(plan_, busiest, shares_of(plan_, busiest));
    for (Action action : update.actions) {
      action.op += first_of_update;
      program.actions.push_back(action);
    }
    std::ranges::move(update.ops, std::back_inserter(program.ops));
    walker.prices = transformed(program.ops, [&](const Op& op) {
      return price(op, &op - program.ops.data() < first_of_update ? walker.rank : busiest, walker.kind);
    });
  }

  Price price(const Op& op, int rank, int kind) const {
    const std::vector<device::Tensor> tensors = transformed(op.operands, &Operand::shape);
    Recorder recorder(plan_.machine_of(kind));
    if (const model::Compute* compute = op.compute()) {
      compute->run({recorder}, tensors);
      return {recorder.seconds(plan_.speed_of(kind))};
    }
    const auto& [operation, list_parts] = *op.communication();
    if (operation.group < 0 && operation.peer < 0) return {};
    const distributed::Group pair{std::min(rank, operation.peer), std::max(rank, operation.peer)};
    const distributed::Group& group = operation.group < 0 ? pair : plan_.groups.all()[operation.group];
    const Network::Spread spread = network_.spread_of(group);
    double bytes = list_parts ? 0 : static_cast<double>(tensors[0].bytes());
    if (list_parts) {
      const auto member = static_cast<int>(std::ranges::lower_bound(group, rank) - group.begin());
      bytes = all_to_all_bytes(list_parts, {recorder}, tensors, member);
    }
    const double seconds = network_.seconds(operation.kind, spread, bytes);
    const double share = operation.kind == Operation::Kind::Send ? 0 : network_.link_of(spread).cpu_share;
    return {seconds, share * seconds, sent_share(operation.kind, spread.members) * bytes};
  }

  // How many walkers take part, and what they know the meeting by.
  std::pair<size_t, std::pair<int, int>> parties(const Walker& walker, const Operation& operation) {
    if (operation.group < 0) {
      const bool is_walked = std::ranges::find(walkers_, operation.peer, &Walker::rank) != walkers_.end();
      const bool sends = operation.kind == Operation::Kind::Send;
      return {is_walked ? 2U : 1U, {sends ? walker.rank : operation.peer, sends ? operation.peer : walker.rank}};
    }
    const auto [entry, is_new] = walkers_in_.try_emplace(operation.group);
    for (size_t index = 0; is_new && index < walkers_.size(); ++index)
      entry->second += std::ranges::binary_search(plan_.groups.all()[operation.group], walkers_[index].rank) ? 1 : 0;
    const bool is_member = std::ranges::binary_search(plan_.groups.all()[operation.group], walker.rank);
    return {is_member ? entry->second : 1, {-1, operation.group}};
  }

  void post(int index, const Action& action, const Operation& operation) {
    Walker& walker = walkers_[index];
    const auto [count, key] = parties(walker, operation);
    std::deque<std::shared_ptr<Meeting>>& open = open_[count > 1 ? key : std::pair(-1, -1)];
    auto meeting =
        std::ranges::find_if(open, [&](const auto& one) { return std::ranges::count(one->posters, index) == 0; });
    if (meeting == open.end()) meeting = open.insert(meeting, std::make_shared<Meeting>(Meeting{count}));
    const std::shared_ptr<Meeting> own = walker.posted[{action.op, action.micro}] = *meeting;
    own->posters.push_back(index);
    own->seconds = std::max(own->seconds, walker.prices[action.op].seconds);
    if (own->posters.size() == count) open.erase(meeting);
    const auto reserved = walker.reserved.extract({action.op, action.micro});
    walker.unlaunched.push_back({own, plan_.machine.on_gpu ? distributed::lane_of(operation) : distributed::Lane{},
                                 reserved ? reserved.mapped() : walker.clock});
    for (std::deque may_launch{index}; !may_launch.empty(); may_launch.pop_front())
      launch(may_launch.front(), may_launch);
  }

  // In the order of posting, each once its lane is free. So a reserved receive still waits for the collectives within
  // the pass before it. Adds the ranks for which that ends a meeting.
  void launch(int index, std::deque<int>& may_launch) {
    Walker& walker = walkers_[index];
    for (; !walker.unlaunched.empty(); walker.unlaunched.pop_front()) {
      const auto& [meeting, lane, ready] = walker.unlaunched.front();
      std::shared_ptr<Meeting>& last = walker.last_in_lane.at(lane);
      const std::optional<double> free_at = last == nullptr ? 0.0 : last->done;
      if (!free_at) return;
      last = meeting;
      walker.latest_launch = std::max({walker.latest_launch, ready, *free_at});
      meeting->latest_launch = std::max(meeting->latest_launch, walker.latest_launch);
      if (++meeting->launched < meeting->parties) continue;
      meeting->done = meeting->latest_launch + meeting->seconds;
      for (const int poster : meeting->posters) {
        if (poster != index) may_launch.push_back(poster);
        if (walkers_[poster].awaited == meeting.get()) ready_.push_back(poster);
      }
    }
  }

  // Adds the time since `start` to what the action is for.
  void account(int index, const Action& action, double start) {
    Walker& walker = walkers_[index];
    Simulation::PipelineRank& own = result_.pipeline_ranks[index];
    const Op& op = walker.program.ops[action.op];
    const Operation* operation = op.communication() != nullptr ? &op.communication()->collective : nullptr;
    const double seconds = walker.clock - start;
    if (action.event == Action::kUpdate && operation != nullptr) {
      own.agreed = walker.clock;
    } else if (action.event == Action::kMuon) {
      own.update += seconds;
      own.muon += seconds;
    } else if (action.event < 0) {
      own.update += operation == nullptr ? seconds : 0;
    } else if (operation == nullptr || (operation->group >= 0 && !operation->in_background)) {
      own.passes += seconds;
      own.end = walker.clock;
      if (index < plan_.layout.pipeline()) {
        Event& pass = result_.passes[action.event];
        if (std::exchange(walker.event, action.event) != action.event) pass.start = start;
        pass.end = walker.clock;
      }
    } else if (operation->kind == Operation::Kind::Receive && action.kind == Action::Kind::Wait) {
      walker.event = -1;  // The pass begins only now.
    }
    if (action.kind != Action::Kind::Post || operation->group < 0) return;
    ++own.collectives;
    if (action.event == Action::kMuon) own.muon_bytes += walker.prices[action.op].sent_bytes;
    if (action.of_bucket) own.bucket_bytes += walker.prices[action.op].sent_bytes;
  }

  // Until it must wait for another rank.
  void walk(int index) {
    Walker& walker = walkers_[index];
    walker.awaited = nullptr;
    for (; walker.next < walker.program.actions.size(); ++walker.next) {
      const Action& action = walker.program.actions[walker.next];
      const double start = walker.clock;
      Simulation::PipelineRank& own = result_.pipeline_ranks[index];
      if (action.event == Action::kUpdate && own.agreed == 0) own.agreed = start;  // A single rank waits for none.
      if (action.kind == Action::Kind::Run) {
        walker.clock += walker.prices[action.op].seconds;
      } else if (action.kind == Action::Kind::Reserve) {
        walker.reserved[{action.op, action.micro}] = walker.clock;
      } else if (action.kind == Action::Kind::Post) {
        post(index, action, walker.program.ops[action.op].communication()->collective);
        walker.clock += walker.prices[action.op].core_seconds;
      } else {
        const auto posted = walker.posted.find({action.op, action.micro});
        if (!posted->second->done) {
          walker.awaited = posted->second.get();
          return;
        }
        walker.clock = std::max(walker.clock, *posted->second->done);
        walker.posted.erase(posted);
      }
      account(index, action, start);
    }
  }

  const Plan& plan_;
  Network network_;
  std::vector<Walker> walkers_;       // Per class and pipeline rank.
  std::deque<int> ready_;             // Walkers that can go on.
  std::map<int, size_t> walkers_in_;  // Per group.
  std::map<std::pair<int, int>, std::deque<std::shared_ptr<Meeting>>> open_;
  Simulation result_;
};

}  // namespace

Simulation simulate(const Plan& plan) { return Simulator(plan).run(); }

}  // namespace cinch::parallel
