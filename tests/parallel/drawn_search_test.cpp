// The free search against plans with keys fixed, on drawn jobs. CINCH_SEARCH_SEEDS lists other seeds.
#include <cmath>
#include <cstdlib>
#include <sstream>

#include "core/text.h"
#include "parallel/view/view.h"
#include "tests/support/runs.h"

namespace cinch::test {
namespace {

class JobDraws {
 public:
  explicit JobDraws(uint64_t seed) : random_(seed, "search") {}

  // From 200M to 70B parameters, on at least as many ranks as the optimizer's state needs.
  Overrides job() {
    const auto [width, layers] = one_of<std::pair<int, int>>(
        {{768, 16}, {1024, 24}, {1536, 24}, {2048, 32}, {3072, 28}, {4096, 32}, {5120, 40}, {6144, 60}, {8192, 80}});
    const bool has_experts = width <= 2048 && one_of({true, false, false, false});
    const std::string bowtie =
        fmt::format("{{shape: bowtie, bottleneck_layer: {}, quantum: {}}}", 3 * layers / 4, width / 64);
    const int memory = one_of({12, 21, 37, 45, 76, 76});
    const double gibibytes = 18 * 12.0 * width * width * layers * (has_experts ? 3 : 1) / (1 << 30);
    do {
      ranks = one_of({2, 4, 6, 8, 8, 12, 16, 24, 32, 64, 64, 128, 256, 512, 1024});
    } while (ranks * memory < gibibytes);
    return {"device=cuda",
            fmt::format("model={{vocab: {}, width: {}, layers: {}, heads: {}, kv_heads: {}}}", one_of({32000, 128256}),
                        width, layers, width / 128, width % 1024 == 0 ? 8 : width / 128),
            "model.widths=" + one_of<std::string>({"null", bowtie, bowtie}),
            has_experts ? "model.moe={experts: 16, top_k: 2, inner: 1024}" : "model.mlp_ratio=3.5",
            fmt::format("data.sequence={}", one_of({2048, 4096, 4096, 8192, 32768})),
            fmt::format("train.batch={}", std::max(ranks / 4, one_of({16, 64, 96, 256, 1024}))),
            fmt::format("parallel.machine={}", one_of({"a100", "h100", "h200", "b200"})),
            fmt::format("parallel.memory={}", memory)};
  }

  // One or a few of the keys, as a user would fix them; or else all those of `free`, with one changed.
  Overrides fixed(const parallel::Layout& free, bool is_near) {
    const Overrides keys{fmt::format("parallel.tensor={}", one_of({1, 2, 4, 8, 16})),
                         fmt::format("parallel.pipeline={}", one_of({1, 1, 2, 3, 4, 6, 8, 16, 32})),
                         fmt::format("parallel.shard_weights={}", one_of({1, 2, 4, 8, 32})),
                         fmt::format("train.micro_batch={}", one_of({1, 2, 3, 4, 8})),
                         fmt::format("train.recompute={}", one_of({"none", "cheap", "full"})),
                         fmt::format("parallel.schedule={}", one_of({"1f1b", "interleaved", "zero_bubble", "v"})),
                         fmt::format("parallel.vocab={}", one_of({"false", "head", "true"})),
                         fmt::format("parallel.in_flight={}", free.pipeline() * one_of({2, 3, 5, 8}) / 2),
                         fmt::format("parallel.expert={}", one_of({1, 2, 8})),
                         fmt::format("parallel.context={}", one_of({1, 2, 4, 8})),
                         fmt::format("parallel.sequence={}", one_of({"false", "true"}))};
    Overrides chosen;
    if (is_near) {
      chosen = {"parallel.tensor=" + as_list(free.tensor), fmt::format("parallel.shard_weights={}", free.shard_weights),
                fmt::format("train.micro_batch={}", free.micro_batch), fmt::format("parallel.expert={}", free.expert),
                fmt::format("parallel.context={}", free.context)};
      return chosen + Overrides{keys[2 + draw() % (keys.size() - 2)]};
    }
    for (size_t index = 0; index < keys.size(); ++index) {
      if (draw() % (index < 2 ? 3 : 12) < 2) chosen.push_back(keys[index]);
    }
    return chosen;
  }

  int ranks = 1;

 private:
  uint64_t draw() { return random_.bits(draws_++); }
  template <typename Value>
  Value one_of(std::initializer_list<Value> values) {
    return values.begin()[draw() % values.size()];
  }

  Random random_;
  uint64_t draws_ = 0;
};

// Nothing where the keys break a rule.
std::optional<parallel::Request> request_of(const Overrides& overrides, int ranks) {
  try {
    return settings_of("2b", overrides, ranks).request;
  } catch (const InputError&) {
    return std::nullopt;
  }
}

void check_drawn_job(uint64_t seed, int rivals) {
  JobDraws draws(seed);
  const Overrides job = draws.job();
  const train::RunSettings run = settings_of("2b", job, draws.ranks);
  const parallel::Workload work = run.workload();
  const parallel::Candidate free = parallel::choose_plan(run.request, work).candidates.front();
  for (int rival = 0; rival < rivals;) {
    const Overrides keys = draws.fixed(free.layout, rival % 3 == 0);
    const std::optional<parallel::Request> request = request_of(job + keys, draws.ranks);
    if (!request || keys.empty()) continue;
    ++rival;
    const parallel::Candidate fixed = parallel::choose_plan(*request, work).candidates.front();
    EXPECT_TRUE(!fixed.fits || (free.fits && free.seconds <= 1.03 * fixed.seconds)) << fmt::format(
        "seed {}: cinch plan 2b --ranks {} '{}' takes {:.4g} s as {}, but with {} {:.4g} s as {}", seed, draws.ranks,
        join(job, "' '"), free.seconds, summary(free.layout), join(keys, " "), fixed.seconds, summary(fixed.layout));
  }
}

TEST(Search, NoPlanWithKeysFixedIsOverThreePercentFasterOrAloneInFitting) {
  if (const char* seeds = std::getenv("CINCH_SEARCH_SEEDS")) {
    std::istringstream words(seeds);
    for (uint64_t seed = 0; words >> seed;) check_drawn_job(seed, 9);
    return;
  }
  for (const uint64_t seed : {0, 1, 2, 3}) check_drawn_job(seed, 3);
  // In these, the last rival is hard to match.
  for (const auto& [seed, rivals] : {std::pair(30, 1), {34, 3}, {53, 4}, {56, 1}}) check_drawn_job(seed, rivals);
}

}  // namespace
}  // namespace cinch::test
