#include "tests/support/passes.h"

#include <cmath>
#include <numeric>

#include "core/text.h"
#include "device/cpu/backend.h"
#include "io/checkpoint/safetensors.h"
#include "parallel/runtime/kv_cache.h"
#include "tests/support/designs.h"
#include "tests/support/transfer.h"

namespace cinch::test {
namespace {

constexpr int32_t kVocab = 37;

// An executor with the weights of model.init_from, or else the seed's.
struct Passes {
  Passes(const Overrides& overrides, distributed::World& world, bool documents = false, int64_t cached_tokens = 0) {
    train::RunSettings run = settings_of("", overrides, world.size());
    run.execution.documents = documents;
    run.execution.cached_tokens = cached_tokens;
    run.execution.cached_sequences = 3;
    plan = run.choose().plan;
    plan.forward_only = cached_tokens > 0;
    device = train::open_device(run.loop.device, true, world);
    cinch::device::cpu::use_threads(1);
    executor.emplace(plan, *device.backend, world, device.connect(world, plan));
    if (world.size() > 1 && plan.execution.on_gpu) train::warm_up(*executor, stream(), world);
    executor->load_weights([&](const Parameter& parameter, const Box& box, std::span<float> values) {
      initial_values(parameter, 1, box, values);
      if (!run.model.init_from.empty()) io::SafetensorsReader(run.model.init_from).read(parameter.shape, box, values);
    });
  }

  cinch::device::Stream& stream() const { return device.backend->stream(); }
  const std::string& name_of(const parallel::Block& block) const { return plan.parameters[block.parameter].shape.name; }
  Matrix gradient(const parallel::Block& block) const { return download(stream(), executor->gradient(block)); }

  parallel::Plan plan;
  train::Device device;
  std::optional<parallel::Executor> executor;
};

std::vector<int32_t> random_ids(int64_t count, const char* name) {
  std::vector<int32_t> ids(count);
  for (int64_t t = 0; t < count; ++t) ids[t] = static_cast<int32_t>(Random(0, name).bits(t) % kVocab);
  return ids;
}

Matrix row_of(std::span<const float> values) {
  Matrix row(1, std::ssize(values));
  row.values.assign(values.begin(), values.end());
  return row;
}

}  // namespace

std::vector<int32_t> positions_of(const std::vector<int64_t>& lengths) {
  std::vector<int32_t> positions(std::accumulate(lengths.begin(), lengths.end(), int64_t{0}));
  auto next = positions.begin();
  for (const int64_t length : lengths) {
    std::iota(next, next + length, 0);
    next += length;
  }
  return positions;
}

void expect_packed_equals_alone(const Overrides& recipe, const Overrides& layout, distributed::World& world,
                                double tolerance) {
  SCOPED_TRACE(join(recipe + layout, " "));
  // In sequences of 9, of which the last has no target.
  const std::vector<int64_t> lengths{4, 1, 4, 9, 2, 6, 1, 3, 6};
  const std::vector<int64_t> counted{4, 1, 2, 9, 0, 6, 1, 0, 0};
  const std::vector<int32_t> positions = positions_of(lengths);
  const std::vector<int32_t> tokens = random_ids(std::ssize(positions), "tokens");
  std::vector<int32_t> targets = random_ids(std::ssize(positions), "targets");

  const std::unique_ptr<distributed::World> solo = distributed::solo_world();
  std::vector<float> losses(tokens.size());
  Tensors gradients;
  for (int64_t index = 0, first = 0; index < std::ssize(lengths); first += lengths[index++]) {
    const int64_t count = counted[index];
    std::fill_n(targets.begin() + first + count, lengths[index] - count, device::kMasked);
    if (count == 0) continue;
    Passes alone(recipe + Overrides{fmt::format("data.sequence={}", count), "train.batch=1"}, *solo);
    alone.executor->set_tokens(std::span(tokens).subspan(first, count), std::span(targets).subspan(first, count));
    alone.executor->train(1);
    std::copy_n(alone.executor->losses(count).begin(), count, losses.begin() + first);
    for (const parallel::Block& block : alone.executor->blocks()) {
      Matrix& sum = gradients[alone.name_of(block)];
      sum = sum.rows == 0 ? alone.gradient(block) : sum + alone.gradient(block);
    }
  }

  Passes packed(recipe + layout + Overrides{"data.sequence=9", "train.batch=4"}, world, true);
  const Range own = packed.plan.micro_batches_of(world.rank()).scaled(packed.plan.micro_tokens());
  const auto own_part = [&](const auto& all) { return std::span(all).subspan(own.begin, own.size()); };
  packed.executor->set_tokens(own_part(tokens), own_part(targets), own_part(positions));
  packed.executor->train(1);
  packed.executor->evaluate(static_cast<int>(packed.plan.micro_batches_of(world.rank()).size()));
  const std::span<const float> got = packed.executor->losses(own.size());
  EXPECT_EQ(std::ssize(got), packed.executor->rank_plan().reports_loss ? own.size() : 0);
  for (int64_t t = 0; t < std::ssize(got); ++t) {
    EXPECT_NEAR(got[t], losses[own.begin + t], tolerance * losses[own.begin + t]) << "token " << own.begin + t;
  }
  for (const parallel::Block& block : packed.executor->blocks()) {
    const Matrix& whole = gradients.at(packed.name_of(block));
    const Matrix wanted = whole.columns(block.box.cols).transposed().columns(block.box.rows).transposed();
    EXPECT_LE((packed.gradient(block) + -1 * wanted).norm(),
              tolerance * size_of_gradient(gradients, packed.name_of(block)))
        << packed.name_of(block);
  }
}

void expect_causal(const Overrides& recipe) {
  SCOPED_TRACE(join(recipe, " "));
  constexpr int64_t kLength = 12;
  const std::unique_ptr<distributed::World> solo = distributed::solo_world();
  Passes passes(recipe + Overrides{fmt::format("data.sequence={}", kLength), "train.batch=1"}, *solo);
  const auto losses_of = [&](const std::vector<int32_t>& tokens) {
    passes.executor->set_tokens(tokens, random_ids(kLength, "targets"));
    passes.executor->evaluate(1);
    return row_of(passes.executor->losses(kLength)).values;
  };
  const std::vector<double> before = losses_of(random_ids(kLength, "tokens"));
  for (int64_t at = 0; at < kLength; ++at) {
    std::vector<int32_t> tokens = random_ids(kLength, "tokens");
    tokens[at] = (tokens[at] + 1) % kVocab;
    const std::vector<double> after = losses_of(tokens);
    EXPECT_EQ(std::mismatch(before.begin(), before.end(), after.begin()).first - before.begin(), at);
  }
}

void expect_cached_equals_whole(const Overrides& recipe, const Overrides& device, double tolerance,
                                const std::vector<int64_t>& pieces) {
  SCOPED_TRACE(join(recipe + device, " "));
  const int64_t length = std::accumulate(pieces.begin(), pieces.end(), int64_t{0});
  const std::unique_ptr<distributed::World> solo = distributed::solo_world();
  const std::vector<int32_t> tokens = random_ids(length, "tokens");
  // Sequence v has the target v throughout, so that the losses hold every log-probability.
  std::vector<int32_t> repeated(kVocab * length);
  std::vector<int32_t> targets(repeated.size());
  for (int32_t t = 0; t < std::ssize(targets); ++t) {
    repeated[t] = tokens[t % length];
    targets[t] = t / length;
  }
  Passes whole(recipe + Overrides{fmt::format("data.sequence={}", length), fmt::format("train.batch={}", kVocab)},
               *solo);
  whole.executor->set_tokens(repeated, targets);
  whole.executor->evaluate(whole.plan.micro_batches());
  Matrix losses = row_of(whole.executor->losses(kVocab * length));
  losses.rows = kVocab;
  losses.cols = length;

  const Overrides decoding{"data.sequence=1", "train.batch=32", "train.micro_batch=32"};
  Passes cached(recipe + device + decoding, *solo, false, length);
  EXPECT_EQ(cached.executor->rank_plan().region_sizes[parallel::kGradients], 0);
  const auto extend = [&](const std::vector<parallel::Extension>& extensions) {
    return parallel::extend_cache(*cached.executor, extensions).back();
  };
  const std::vector<int32_t> others = random_ids(35, "others");
  int64_t past = 0;
  for (const int64_t count : pieces) {
    const std::span<const int32_t> latest = std::span(tokens).subspan(past, count);
    const std::vector<float> alone = extend({{0, past, latest}});
    EXPECT_EQ(extend({{1, 0, std::span(others).first(past > 60 ? 35 : 2)}, {2, past, latest}}), alone);
    const Matrix logits = row_of(alone);
    past += count;
    Matrix got(kVocab, 1);
    for (int32_t id = 0; id < kVocab; ++id) got.values[id] = cross_entropy(logits, {id}).values[0];
    EXPECT_LT(relative_error(got, losses.columns({past - 1, past})), tolerance) << "after " << past << " tokens";
  }
}

void expect_ring_equals_whole(const Overrides& device, double tolerance) {
  // The ring has 262 rows. The second layer sees all that the first has computed.
  const Overrides recipe{"model.layers=2", "model.widths=[16, 8]", "model.heads=2", "model.kv_heads=1",
                         "model.window=[6, 0]"};
  expect_cached_equals_whole(recipe, device, tolerance, {257, 7, 200, 65});
}

}  // namespace cinch::test
