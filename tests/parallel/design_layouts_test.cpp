#include "core/text.h"
#include "tests/parallel/on_ranks.h"
#include "tests/support/designs.h"

namespace cinch::test {
namespace {

TEST(DesignLayouts, EveryDesignMatchesOneRankInDrawnLayouts) {
  if (is_emulated()) GTEST_SKIP() << "too slow on the emulated device";
  uint64_t seed = 5000;
  for (const Overrides& design : design_recipes()) {
    for (int done = 0; done < 3;) {
      const DrawnRun drawn = draw_run(++seed, kRanks);
      if (!drawn.refusal.empty()) continue;
      const Scratch scratch;
      const bool is_moda = design[0].ends_with("moda");
      const Overrides recipe = drawn.recipe + Overrides{design[0], "model.expand=carry", "model.norm_position=null"} +
                               (is_moda ? Overrides{"model.widths=null", "model.width=16"} : Overrides{});
      expect_matches_one_rank(drawn.ranks, scrambled(scratch, recipe), drawn.layout);
      ++done;
    }
  }
}

// Without attention, the stage between the cuts 1 and 1.5 holds nothing. StageUnits of 3 cut through groups of
// channels.
TEST(DesignLayouts, EveryKindMatchesOneRank) {
  for (const Overrides& recipe : kind_recipes()) {
    expect_matches_one_rank(6, recipe, {"parallel.tensor=[3, 1, 2]", "parallel.partition=[1, 1.5]"});
    const Scratch scratch;
    expect_matches_one_rank(
        6, scrambled(scratch, recipe),
        {"parallel.tensor=[1, 2]", "parallel.vocab=true", "parallel.schedule=v", "train.recompute=full"});
  }
}

// Groups of 3 split the 4 query heads unevenly, and leave a key head on two ranks.
TEST(DesignLayouts, EveryOptionMatchesOneRank) {
  for (const Overrides& options : option_recipes()) {
    const Scratch scratch;
    const Overrides recipe = scrambled(scratch, options);
    expect_matches_one_rank(5, recipe, {"parallel.tensor=[3, 2]", "parallel.vocab=true", "train.recompute=full"});
    if (is_emulated()) continue;
    const bool sparse = plan_of("", options).model.experts > 0;
    expect_matches_one_rank(6, recipe,
                            {"parallel.tensor=3", "parallel.pipeline=1", "parallel.shard_weights=2",
                             sparse ? "parallel.expert=2" : "parallel.expert=null"});
  }
}

// The second rank has only what the routes carry.
TEST(DesignLayouts, NoCutChangesABitOfTheLoss) {
  if (is_emulated()) GTEST_SKIP() << "the one-rank run is on the CPU, whose bits differ";
  std::vector<Overrides> designs = design_recipes();
  designs.push_back({"model.residual=pre_ln"});
  for (const Overrides& design : designs) {
    const Scratch scratch;
    const Overrides recipe = scrambled(scratch, design + Overrides{"train.micro_batch=2", "data.split=0.02"});
    const double wanted = Rig(tiny_run(scratch, recipe)).trainer.validate();
    for (int halves = 1; halves < 8; ++halves) {
      const Overrides layout{fmt::format("parallel.partition=[{}]", halves / 2.0), "parallel.vocab=false"};
      on_ranks(2, recipe + layout,
               [&](Rig& rig, const Scratch& /*own*/) { EXPECT_EQ(rig.trainer.validate(), wanted); });
    }
  }
}

// Key heads that are split, shared and owned differently on the two sides of each cut.
TEST(DesignLayouts, ModasListCrossesUnequalTensorGroups) {
  const Scratch scratch;
  const Overrides recipe = scrambled(scratch, design_recipes().front());
  for (const char* bypass : {"parallel.bypass=true", "parallel.bypass=false"}) {
    expect_matches_one_rank(8, recipe, {"parallel.tensor=[3, 1, 4]", "parallel.partition=[1.5, 2]", bypass});
  }
  expect_matches_one_rank(5, recipe, {"parallel.tensor=[2, 3]", "parallel.schedule=v", "train.recompute=full"});
}

// Even parts of the query heads would give a share other key heads from layer to layer.
TEST(DesignLayouts, ModasListServesLayersOfUnequalHeads) {
  const auto with = [](const std::string& heads) {
    return Overrides{"model={vocab: 37, width: 16, layers: 3, residual: moda, head_size: 4, " + heads +
                     ", scaling: {init_std: 0.3}}"};
  };
  expect_matches_one_rank(3, with("heads: [6, 4, 8], kv_heads: 2"), {"parallel.tensor=3"});
  expect_matches_one_rank(2, with("heads: [3, 6, 9], kv_heads: 3"), {"parallel.tensor=2"});
  expect_matches_one_rank(7, with("heads: [6, 12, 9], kv_heads: 3"),
                          {"parallel.tensor=[5, 2]", "parallel.partition=[1.5]"});
}

}  // namespace
}  // namespace cinch::test
