#include "tests/parallel/on_ranks.h"
#include "tests/support/designs.h"

namespace cinch::test {
namespace {

// Neither degree divides the 11 tokens, and the two stages split them differently.
Overrides both_splits() {
  return {"parallel.tensor=[2, 1]", "parallel.sequence=true", "parallel.context=2", "train.recompute=[full, none]",
          "parallel.schedule=1f1b"};
}

TEST(TokenLayouts, EveryDesignKindAndOptionMatchesOneRank) {
  // No head has only two values, whose norm would magnify rounding.
  const Overrides sizes{"model.widths=[24, 16, 16, 32]", "data.sequence=11"};
  for (const auto& recipes : {design_recipes(), kind_recipes(), option_recipes()}) {
    for (size_t index = 0; index < recipes.size(); index += is_emulated() ? 4 : 1) {
      const Scratch scratch;
      expect_matches_one_rank(6, scrambled(scratch, sizes + recipes[index]), both_splits());
    }
  }
}

TEST(TokenLayouts, TheContextDegreeMayExceedTheHeads) {
  expect_matches_one_rank(7, {"data.sequence=17", "model.kv_heads=1"},
                          {"parallel.pipeline=1", "parallel.tensor=1", "parallel.context=7"});
}

// Several tiles of queries and of keys.
TEST(TokenLayouts, LongSequences) {
  if (is_emulated()) GTEST_SKIP() << "too slow on the emulated device";
  for (const char* window : {"model.window=0", "model.window=70"}) {
    expect_matches_one_rank(3, {"data.sequence=251", "train.batch=2", "data.documents=true", "data.eos=3", window},
                            {"parallel.pipeline=1", "parallel.tensor=1", "parallel.context=3"}, false);
  }
}

TEST(TokenLayouts, TheRoutersLossIsOverWholeSequences) {
  for (const char* balance : {"sequence", "micro_batch"}) {
    const Overrides recipe{
        "model.mlp_ratio=null", "train.micro_batch=2", "train.batch=12", "data.sequence=11",
        fmt::format("model.moe={{experts: 5, top_k: 2, inner: 9, aux_weight: 0.1, balance: {}}}", balance)};
    expect_matches_one_rank(6, recipe,
                            {"parallel.pipeline=1", "parallel.tensor=1", "parallel.context=2", "parallel.expert=3"});
  }
}

}  // namespace
}  // namespace cinch::test
