#include "parallel/plan/partition.h"

#include <bit>
#include <cmath>
#include <numeric>

#include "core/text.h"
#include "parallel/view/view.h"
#include "tests/support/runs.h"

namespace cinch::test {
namespace {

using parallel::Chain;

// Calls visit(cuts) for every way to cut `items` into `stages`.
template <typename Visit>
void for_each_cutting(int items, int stages, const Visit& visit) {
  for (unsigned chosen = 0; chosen < 1U << (items - 1); ++chosen) {
    if (std::popcount(chosen) + 1 != stages) continue;
    std::vector<int> cuts;
    for (int cut = 1; cut < items; ++cut) {
      if ((chosen >> (cut - 1) & 1U) != 0) cuts.push_back(cut);
    }
    visit(cuts);
  }
}

double heaviest(const Chain& chain, std::vector<int> cuts) {
  cuts.insert(cuts.begin(), 0);
  cuts.push_back(static_cast<int>(chain.stages[0].load.size()) - 1);
  double load = 0;
  for (size_t stage = 0; stage < chain.stages.size(); ++stage) {
    const Chain::Sums& sums = chain.stages[stage];
    if (sums.bytes[cuts[stage + 1]] - sums.bytes[cuts[stage]] > chain.most_bytes) return INFINITY;
    load = std::max(load, sums.load[cuts[stage + 1]] - sums.load[cuts[stage]]);
  }
  return load;
}

TEST(Partition, EqualsBruteForceUnderALimitOnBytes) {
  for (uint64_t seed = 0; seed < 500; ++seed) {
    const Random random(seed, "partition");
    const auto items = static_cast<int>(1 + random.bits(0) % 11);
    Chain chain{std::vector<Chain::Sums>(1 + random.bits(1) % items, {{0}, {0}}),
                static_cast<double>(5 + random.bits(2) % 30)};
    for (size_t stage = 0; stage < chain.stages.size(); ++stage) {
      Chain::Sums& sums = chain.stages[stage];
      const uint64_t slowness = 1 + random.bits(30 + stage) % (1 + seed % 3);
      for (int item = 0; item < items; ++item) {
        sums.load.push_back(sums.load.back() +
                            static_cast<double>(slowness * (random.bits(10 + item) % (seed % 2 == 0 ? 4 : 1000))));
        sums.bytes.push_back(sums.bytes.back() + static_cast<double>(random.bits(50 + item) % 8));
      }
    }
    double best = INFINITY;
    for_each_cutting(items, static_cast<int>(chain.stages.size()),
                     [&](const std::vector<int>& cuts) { best = std::min(best, heaviest(chain, cuts)); });
    const auto cuts = parallel::balanced_cuts(chain);
    EXPECT_EQ(cuts ? heaviest(chain, *cuts) : INFINITY, best) << seed;
  }
}

TEST(Partition, ByFlopsEqualsBruteForceInBalanceAndThenInTraffic) {
  for (uint64_t seed = 0; seed < 24; ++seed) {
    const Random random(seed, "small models");
    std::vector<int64_t> widths(3);
    std::vector<int64_t> degrees(2 + seed % 3);
    for (size_t i = 0; i < widths.size(); ++i) widths[i] = static_cast<int64_t>(8 + 8 * (random.bits(i) % 4));
    for (size_t i = 0; i < degrees.size(); ++i) degrees[i] = static_cast<int64_t>(1 + random.bits(10 + i) % 2);
    const Overrides base{"model.layers=3",
                         "model.widths=" + as_list(widths),
                         "parallel.tensor=" + as_list(degrees),
                         "parallel.cost=flops",
                         "parallel.schedule=1f1b",
                         "train.batch=1",
                         fmt::format("parallel.bypass={}", seed % 2 == 0),
                         seed % 4 < 2 ? "model.expand=carry" : "model.expand=zero"};
    const auto outcome = [](const parallel::Plan& plan) {
      return std::pair(plan.imbalance(), parallel::stream_values(plan));
    };
    std::pair<double, int64_t> best{INFINITY, 0};
    for_each_cutting(8, static_cast<int>(degrees.size()), [&](const std::vector<int>& cuts) {
      std::vector<std::string> layers;
      layers.reserve(cuts.size());
      for (const int cut : cuts) layers.push_back(fmt::format("{}", (cut - 1) / 2.0));
      best = std::min(best, outcome(plan_of("", base + Overrides{"parallel.partition=[" + join(layers, ",") + "]"})));
    });
    EXPECT_EQ(outcome(plan_of("", base)), best) << seed;
  }
}

TEST(Partition, PouringLevelsTheVesselsThatHaveRoom) {
  EXPECT_EQ(parallel::water_fill({{10, 1, 1}, {100, 1, 1}, {0, 2, 1}}, 35), (std::vector<int64_t>{20, 0, 15}));
  for (uint64_t seed = 0; seed < 300; ++seed) {
    const Random random(seed, "pour");
    std::vector<parallel::Bin> bins(1 + random.bits(0) % 8);
    for (size_t i = 0; i < bins.size(); ++i) {
      bins[i] = {static_cast<double>(random.bits(10 + i) % 500), 0.5 + static_cast<double>(random.bits(20 + i) % 4),
                 static_cast<int64_t>(1 + random.bits(30 + i) % 8)};
    }
    const auto count = static_cast<int64_t>(8 + random.bits(1) % 1000);
    const std::vector<int64_t> amounts = parallel::water_fill(bins, count);
    EXPECT_EQ(std::accumulate(amounts.begin(), amounts.end(), int64_t{0}), count);
    for (size_t i = 0; i < bins.size(); ++i) EXPECT_TRUE(amounts[i] == 0 || amounts[i] >= bins[i].quantum) << seed;
  }
}

TEST(Partition, ASpreadVocabularyFillsTheSlack) {
  for (const char* preset : {"200m", "500m", "2b"}) {
    const Overrides spread{"parallel.pipeline=8", "parallel.cost=flops", "parallel.vocab=true", "train.batch=1"};
    EXPECT_LT(plan_of(preset, spread).imbalance(), 1.01) << preset;
  }
}

}  // namespace
}  // namespace cinch::test
