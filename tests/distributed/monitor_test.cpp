#include "distributed/monitor/monitor.h"

#include <barrier>
#include <future>
#include <map>
#include <thread>

#include "distributed/deadline.h"
#include "distributed/monitor/listener.h"
#include "distributed/monitor/watchdog.h"
#include "tests/support/runs.h"
#include "train/log/timing_report.h"
#include "train/stop.h"

namespace cinch::test {
namespace {

using namespace std::chrono_literals;
using distributed::Monitor;
using distributed::Tcp;
using distributed::Watchdog;

TEST(Deadline, EndsOnlyAProcessThatOutstaysIt) {
  GTEST_FLAG_SET(death_test_style, "threadsafe");
  const auto stay = [](std::chrono::milliseconds limit, std::chrono::milliseconds time) {
    const distributed::Deadline deadline(limit, "too late");
    std::this_thread::sleep_for(time);
  };
  stay(1h, 1ms);
  EXPECT_EXIT(stay(1ms, 1min), testing::ExitedWithCode(kExitFailure), "cinch: error: too late");
}

TEST(Watchdog, NamesARankThatFallsSilent) {
  Watchdog watchdog({"a", "b", "c"}, 10);
  watchdog.receive_report(2, {1, false, false, "in step 7, computing"});
  std::optional<std::string> failure;
  int seconds = 0;
  while (!failure) {
    // The others stand still as well, but that is not the cause.
    for (const int rank : {0, 1}) watchdog.receive_report(rank, {1, true, false, "waiting"});
    failure = watchdog.pass(1, true);
    ++seconds;
  }
  EXPECT_EQ(seconds, 11);
  EXPECT_TRUE(failure->starts_with("rank 2 on c has not answered") && failure->find("step 7") != std::string::npos)
      << *failure;
}

TEST(Watchdog, BlamesAHangOnTheRankThatWaitsForNobody) {
  Watchdog watchdog({"a", "b", "c"}, 10);
  const auto pass = [&](int64_t beats, bool starting) {
    for (const int rank : {0, 1, 2})
      watchdog.receive_report(rank, {rank == 0 ? beats : 1, rank != 1, starting, "there"});
    return watchdog.pass(1, true);
  };
  for (int second = 0; second < 50; ++second) EXPECT_FALSE(pass(1, true));
  for (int second = 0; second < 50; ++second) EXPECT_FALSE(pass(2 + second / 5, false));
  for (int second = 0; second < 10; ++second) EXPECT_FALSE(pass(100, false));
  EXPECT_TRUE(pass(100, false).value_or("").starts_with("rank 1 on b hangs there"));
}

TEST(Listener, AdmitsOnlyThePasswordWhateverElseArrives) {
  boost::asio::io_context context;
  std::vector<int> admitted;
  distributed::Listener listener(context, true, 3,
                                 [&](int rank, const auto& /*channel*/) { admitted.push_back(rank); });
  const distributed::Endpoint endpoint = listener.endpoint();
  EXPECT_EQ(endpoint.addresses, std::vector<std::string>{"127.0.0.1"});

  std::vector<Tcp::socket> connections;
  for (uint64_t seed = 0; seed < 100; ++seed) {
    const Random random(seed, "stray bytes");
    std::string bytes(seed % 3 == 0 ? 0 : random.bits(0) % 9000, 'x');
    for (size_t i = 0; i < bytes.size() && seed % 3 == 1; ++i) bytes[i] = static_cast<char>(random.bits(1 + i));
    if (seed < 3) bytes = endpoint.password + std::array{" 0\n", " 3\n", "0 1\n"}.at(seed);
    Tcp::socket& connection = connections.emplace_back(context);
    connection.connect({boost::asio::ip::address_v4::loopback(), endpoint.port});
    connection.send(boost::asio::buffer(bytes));
    context.poll();
  }
  distributed::Endpoint forged = endpoint;
  forged.password = distributed::draw_secret();
  EXPECT_EQ(distributed::connect_to(context, forged, 1), nullptr);
  EXPECT_NE(distributed::connect_to(context, endpoint, 2), nullptr);
  EXPECT_EQ(admitted, std::vector{2});
  // Nor does a rank trust a listener that does not know the answer.
  forged = endpoint;
  forged.answer = distributed::draw_secret();
  EXPECT_EQ(distributed::connect_to(context, forged, 1), nullptr);
  listener.close();
}

// Ranks as threads.
class ThreadWorld final : public distributed::World {
 public:
  ThreadWorld(int rank, std::vector<std::string>& board, std::barrier<>& barrier)
      : rank_(rank), board_(board), barrier_(barrier) {}

  int rank() const override { return rank_; }
  int size() const override { return static_cast<int>(board_.size()); }
  std::vector<std::string> all_gather(const std::string& mine) override {
    board_[rank_] = mine;
    barrier_.arrive_and_wait();
    std::vector<std::string> all = board_;
    barrier_.arrive_and_wait();
    return all;
  }
  std::unique_ptr<distributed::Communicator> connect(const std::vector<distributed::Group>& /*groups*/) override {
    return nullptr;
  }
  [[noreturn]] void abort(int exit_status) override { std::_Exit(exit_status); }

 private:
  int rank_;
  std::vector<std::string>& board_;
  std::barrier<>& barrier_;
};

void on_thread_ranks(const std::function<void(distributed::World&)>& work) {
  std::vector<std::string> board(3);
  std::barrier barrier(3);
  std::array<std::jthread, 3> threads;
  for (int rank = 0; rank < 3; ++rank) {
    threads.at(rank) = std::jthread([&, rank] {
      ThreadWorld world(rank, board, barrier);
      work(world);
    });
  }
}

struct Nested {
  std::optional<int> number;
  std::vector<std::string> words;
  std::map<std::string, double> table;

  auto fields() { return std::tie(number, words, table); }
  bool operator==(const Nested&) const = default;
};

TEST(World, SendsValuesWhole) {
  const std::vector<Nested> values{{0, {"a b", "", std::string(2, '\0')}, {{"x y", 0.1}, {"", -1}}}, {}, {7, {"\n"}}};
  on_thread_ranks([&](distributed::World& world) {
    const Nested& own = values[world.rank()];
    EXPECT_EQ(all_gather(world, own), values);
    EXPECT_EQ(broadcast(world, own), values[0]);
    EXPECT_EQ(first_over_ranks(world, world.rank() > 0 ? std::optional(own) : std::nullopt), values[1]);
    EXPECT_EQ(first_over_ranks(world, std::optional<Nested>()), std::nullopt);
    EXPECT_EQ(broadcast(world, std::optional(own)), values[0]);
    EXPECT_EQ(world.gather(std::to_string(world.rank())).size(), world.rank() == 0 ? 3 : 0);
    EXPECT_THROW(require_same(world, own, "they differ"), distributed::SharedError);
  });
}

TEST(World, TheFirstErrorReachesAllRanksWithItsType) {
  struct Special : distributed::SharedError {
    using SharedError::SharedError;
  };
  on_thread_ranks([](distributed::World& world) {
    for (const int special_rank : {1, 2}) {
      try {
        distributed::together<Special>(world, [&] {
          if (world.rank() == special_rank) throw Special(kExitFailure, "special");
          if (world.rank() > 0) throw InputError("plain");
        });
        ADD_FAILURE();
      } catch (const distributed::SharedError& error) {
        EXPECT_EQ(dynamic_cast<const Special*>(&error) != nullptr, special_rank == 1);
        EXPECT_EQ(error.exit_status(), special_rank == 1 ? kExitFailure : kExitBadInput);
        EXPECT_STREQ(error.what(), special_rank == 1 ? "on rank 1: special" : "on rank 1: plain");
      }
    }
  });
}

// In seconds, and far more than a busy machine keeps a thread waiting.
constexpr double kTimeout = 2;

// Returns the message with which each of three ranks was failed.
std::vector<std::string> on_threads(const std::function<void(Monitor&, std::shared_future<std::string>)>& work) {
  std::vector<std::string> failures(3, "none");
  on_thread_ranks([&](distributed::World& world) {
    std::promise<std::string> failure;
    Monitor monitor(world, {kTimeout, "here", false,
                            [&](const std::string& message) { failure.set_value(failures[world.rank()] = message); }});
    EXPECT_EQ(monitor.warning(), "");
    work(monitor, failure.get_future());
  });
  return failures;
}

TEST(Monitor, SpreadsAStopAndLetsRanksLeaveInAnyOrder) {
  const auto work = [](Monitor& monitor, const auto& /*failure*/) {
    if (monitor.world().rank() == 2) monitor.request_stop("the test");
    while (!monitor.stop_request()) std::this_thread::sleep_for(1ms);
    EXPECT_EQ(monitor.stop_request()->cause, "the test");
    monitor.dismiss();
    if (monitor.world().rank() == 1) std::this_thread::sleep_for(1.2s * kTimeout);
  };
  EXPECT_EQ(on_threads(work), std::vector<std::string>(3, "none"));
}

TEST(Monitor, FailsAllRanksWhenOneHangsAndOnlyTheFirstSpeaks) {
  const auto work = [](Monitor& monitor, const std::shared_future<std::string>& failure) {
    monitor.heartbeat().enter(4, "training");
    if (monitor.world().rank() != 2) monitor.heartbeat().act("waiting for a receive from", true, 2, 1);
    failure.wait();
    monitor.world().all_gather("");
  };
  const std::vector<std::string> failures = on_threads(work);
  EXPECT_TRUE(failures[0].starts_with("rank 2 on here hangs in step 4 (training), working")) << failures[0];
  EXPECT_NE(failures[0].find("waiting for a receive from rank 2 for micro-batch 1"), std::string::npos);
  EXPECT_EQ(failures[1] + failures[2], "");
}

TEST(StopRule, AbandonsOnlyAStepThatWouldNotEndInTime) {
  const auto world = distributed::solo_world();
  Monitor monitor(*world, {.takes_signals = false});
  const auto now = std::chrono::steady_clock::now();
  train::StopRule budget(monitor, 100, now, 1000);
  budget.expect(500, 200);
  EXPECT_FALSE(budget.cause());
  budget.expect(700, 200);
  EXPECT_TRUE(budget.cause().value_or(train::StopCause{false}).is_budget);

  train::StopRule rule(monitor, 100, now, 0);
  rule.expect(1000, 1);
  EXPECT_FALSE(rule.must_abandon());
  monitor.request_stop("the test");
  while (!monitor.stop_request()) std::this_thread::sleep_for(1ms);
  for (const auto& [step, save, abandons] : {std::tuple(30, 1, false), {60, 1, true}, {30, 40, true}}) {
    rule.expect(step, save);
    EXPECT_EQ(rule.must_abandon(), abandons) << step << " " << save;
  }
}

TEST(Stragglers, NamesARankThatIsSlowForItsWorkOnceASpell) {
  const parallel::Plan plan =
      plan_of("200m", {"parallel.pipeline=2", "parallel.tensor=1", "parallel.partition=[1]"}, 4);
  const double light = plan.simulation.pipeline_ranks[0].passes;
  const double heavy = plan.simulation.pipeline_ranks[1].passes;
  std::set<int> known;
  const auto newly_slow = [&](const std::vector<double>& busy) { return train::new_stragglers(plan, busy, known); };
  using Found = std::vector<std::pair<int, double>>;
  EXPECT_EQ(newly_slow({light, heavy, 1.1 * light, heavy}), Found{});
  EXPECT_EQ(newly_slow({light, heavy, 2 * light, heavy}), (Found{{2, 2}}));
  EXPECT_EQ(newly_slow({light, heavy, 2 * light, heavy}), Found{});
  EXPECT_EQ(newly_slow({light, heavy, light, heavy}), Found{});
  EXPECT_EQ(newly_slow({light, heavy, 2 * light, heavy}), (Found{{2, 2}}));
}

}  // namespace
}  // namespace cinch::test
