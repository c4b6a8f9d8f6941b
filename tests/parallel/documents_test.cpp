#include "distributed/mpi/world.h"
#include "tests/parallel/on_ranks.h"
#include "tests/support/passes.h"

namespace cinch::test {
namespace {

void expect_on(int ranks, const Overrides& recipe, const Overrides& layout) {
  const std::unique_ptr<distributed::World> world = distributed::mpi::first_ranks(ranks, true);
  if (world != nullptr) expect_packed_equals_alone(recipe, layout + from_command_line(), *world, 5e-5);
}

TEST(Documents, PackedEqualAloneOnOneRank) {
  expect_on(1, {"model.kv_heads=2"}, {"train.micro_batch=2"});
  expect_on(1, {}, {"train.micro_batch=1", "train.recompute=full"});
}

TEST(Documents, ReachStagesThatReadNoTokens) {
  expect_on(3, {}, {"parallel.pipeline=3", "parallel.vocab=false", "train.micro_batch=1", "train.recompute=full"});
}

TEST(Documents, MasksHoldForATensorParallelAndASpreadHead) {
  expect_on(3, {"model.kv_heads=2"}, {"parallel.tensor=3"});
  expect_on(3, {"model.tie_embeddings=true"}, {"parallel.tensor=[2, 1]", "parallel.vocab=true", "parallel.schedule=v"});
}

// A document of the first sequence spans four chunks, and one chunk holds parts of three.
TEST(Documents, SpanContextParallelRanks) {
  const Overrides plain{"parallel.pipeline=1", "parallel.tensor=1"};
  expect_on(2, {}, plain + Overrides{"parallel.context=2", "train.micro_batch=2"});
  expect_on(4, {"model.window=3"}, plain + Overrides{"parallel.context=4", "train.recompute=full"});
  expect_on(6, {"model.kv_heads=2"}, {"parallel.tensor=[2, 1]", "parallel.sequence=true", "parallel.context=2"});
}

// The last replica has no target at all. The router's own loss depends on the micro-batch, so it is left out.
TEST(Documents, ReplicasWithExperts) {
  expect_on(4, {"model.mlp_ratio=null", "model.moe={experts: 4, top_k: 2, inner: 16, aux_weight: 0}"},
            {"parallel.pipeline=1", "parallel.tensor=1", "parallel.expert=2"});
}

}  // namespace
}  // namespace cinch::test
