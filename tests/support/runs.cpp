#include "tests/support/runs.h"

#include <array>
#include <numeric>

#include "core/text.h"
#include "device/cpu/backend.h"
#include "tests/support/transfer.h"

namespace cinch::test {
namespace {

// The large init_std makes every part of the model matter to the loss.
constexpr const char* kTinyRun = R"(
model: {vocab: 37, width: 16, layers: 4, heads: 4, widths: [24, 16, 8, 24], mlp_ratio: 1.5, scaling: {init_std: 0.3}}
data: {sequence: 7}
train: {steps: 20, batch: 8, seed: 1}
optimizer: {lr: 0.01}
threads: 1
device: cpu
)";

// Each is there in a third of the draws. Some gradients would be nothing but rounding, and are avoided: those of q and
// k in a window of 1, and of a key's bias without RoPE. A norm of a head of two values magnifies rounding, up to its
// eps.
Overrides draw_options(uint64_t seed, int64_t layers, bool sparse) {
  const Random random(seed, "drawn options");
  std::vector<int64_t> windows(layers);
  for (int64_t layer = 0; layer < layers; ++layer)
    windows[layer] = std::array{0, 2, 3, 4}.at(random.bits(100 + layer) % 4);
  const bool biased = random.bits(0) % 3 == 0;
  std::vector<Overrides> all{
      {"model.attention_bias=qkvo"},
      random.bits(99) % 2 == 0 ? Overrides{"model.qk_norm=head", "model.norm_eps=0.1"}
                               : Overrides{"model.qk_norm=projection"},
      norm_after(),
      {"model.window=" + as_list(windows)},
      {layers % 2 == 0 && !biased ? "model.rope=[none, linear]" : "model.rope=linear", "model.rope_scaling.factor=2"},
      {"model.z_loss=0.05"}};
  if (sparse)
    all.insert(all.end(), {{"model.moe.shared=1"}, {"model.moe.normalize=false"}, {"model.moe.bias_rate=0.05"}});
  Overrides drawn;
  for (size_t i = 0; i < all.size(); ++i) {
    if (random.bits(i) % 3 == 0) drawn = drawn + all[i];
  }
  return drawn;
}

}  // namespace

Overrides operator+(Overrides a, const Overrides& b) {
  a.insert(a.end(), b.begin(), b.end());
  return a;
}

Overrides norm_after() { return {"model.norm_position=after", "model.multipliers={embedding: 3, residual: 0.3}"}; }

SettingsNode tiny_run(const Scratch& scratch, const Overrides& overrides) {
  std::vector<uint16_t> ids(2000);
  for (size_t i = 0; i < ids.size(); ++i) ids[i] = Random(0, "tokens").bits(i) % 37;
  const fs::path tokens = scratch / "tokens.npy";
  if (!fs::exists(tokens)) scratch.write("tokens.npy", npy_header("<u2", "2000,") + bytes_of(ids));
  SettingsNode tree = parse_settings(kTinyRun, "tiny.yaml");
  apply_overrides(tree, Overrides{"data.train=" + tokens.string(), "output=" + (scratch / "run").string()} + overrides);
  return tree;
}

train::RunSettings settings_of(const std::string& preset, const Overrides& overrides, std::optional<int> ranks) {
  SettingsNode tree =
      preset.empty() ? parse_settings(kTinyRun, "tiny.yaml") : load_settings(preset, CINCH_SOURCE_DIR "/configs");
  apply_overrides(tree, overrides);
  return train::RunSettings::read(tree, ranks, train::Purpose::Plan);
}

parallel::Plan plan_of(const std::string& preset, const Overrides& overrides, std::optional<int> ranks) {
  return settings_of(preset, overrides, ranks).choose().plan;
}

DrawnRun draw_run(uint64_t seed, int most_ranks) {
  const Random random(seed, "drawn run");
  uint64_t drawn = 0;
  const auto between = [&](int64_t low, int64_t high) {
    return low + static_cast<int64_t>(random.bits(drawn++) % (high - low + 1));
  };
  const auto one_of = [&](const std::vector<std::string>& options) {
    return options[between(0, std::ssize(options) - 1)];
  };

  std::vector<int64_t> widths(between(1, 6));
  for (int64_t& width : widths) width = 8 * between(1, 4);
  std::vector<int64_t> degrees;
  int64_t group = 0;
  for (int64_t stages = between(1, std::min<int64_t>(5, 2 * std::ssize(widths) + 2)); stages > 0 && group < most_ranks;
       --stages) {
    degrees.push_back(std::min(most_ranks - group, between(0, 1) == 0 ? 1 : between(1, 4)));
    group += degrees.back();
  }
  const int64_t replicas = between(1, std::min<int64_t>(4, most_ranks / group));
  const int64_t micro_batch = between(1, 2);
  const bool tied = between(0, 1) == 0;
  const auto divisor_of_replicas = [&] { return replicas / std::gcd(replicas, between(1, 4)); };
  const bool sparse = between(0, 2) == 0;
  const int64_t expert = sparse ? divisor_of_replicas() : 1;
  const int64_t context = between(0, 1) == 0 ? 1 : divisor_of_replicas();
  const int64_t length = context > 1 ? between(2 * context, 13) : between(2, 9);
  const bool sequence = length / context >= std::ranges::max(degrees) && between(0, 1) == 0;
  // Some replicas may take a micro-batch more than others.
  const int64_t lockstep = std::lcm(expert, context);
  const int64_t micro_batches = (between(1, 9) * replicas + between(0, replicas / lockstep - 1) * lockstep) / context;
  DrawnRun run{.recipe = {"model.widths=" + as_list(widths), fmt::format("model.layers={}", widths.size()),
                          fmt::format("model.width={}", between(5, 30)), "model.kv_heads=" + one_of({"1", "2", "4"}),
                          "model.expand=" + one_of({"carry", "carry", "zero", "project", "project_all"}),
                          fmt::format("model.tie_embeddings={}", tied), fmt::format("data.sequence={}", length),
                          fmt::format("train.batch={}", micro_batches * micro_batch)},
               .layout = {"parallel.tensor=" + as_list(degrees), "parallel.bypass=" + one_of({"true", "false"}),
                          fmt::format("parallel.context={}", context), fmt::format("parallel.sequence={}", sequence),
                          "parallel.cost=" + one_of({"auto", "flops"}),
                          "parallel.shard_optimizer=" + one_of({"true", "true", "false"}),
                          "parallel.vocab=" + one_of({"false", "true", tied ? "true" : "head"}),
                          fmt::format("train.micro_batch={}", micro_batch)},
               .ranks = static_cast<int>(group * replicas)};

  run.layout.push_back(fmt::format("parallel.shard_weights={}", between(0, 1) == 0 ? 1 : divisor_of_replicas()));
  if (sparse) {
    const int64_t experts = between(replicas, 7);
    run.recipe =
        run.recipe + Overrides{"model.mlp_ratio=null", fmt::format("train.micro_batch={}", micro_batch),
                               fmt::format("model.moe={{experts: {}, top_k: {}, inner: {}, aux_weight: 0.1}}", experts,
                                           between(1, std::min<int64_t>(3, experts)), between(15, 20))};
    run.layout.push_back(fmt::format("parallel.expert={}", expert));
  }
  if (between(0, 2) == 0) run.recipe = run.recipe + Overrides{"data.documents=true", "data.eos=3"};
  run.recipe = run.recipe + draw_options(seed, std::ssize(widths), sparse);

  const std::string schedule = one_of({"gpipe", "1f1b", "zero_bubble", "interleaved", "v"});
  const int64_t chunks = schedule == "v" ? 2 : schedule == "interleaved" ? between(2, 3) : 1;
  const int64_t stages = chunks * std::ssize(degrees);
  run.layout.push_back("parallel.schedule=" + schedule);
  if (chunks > 1) run.layout.push_back(fmt::format("parallel.chunks={}", chunks));
  if (schedule != "gpipe" && between(0, 1) == 0)
    run.layout.push_back(fmt::format("parallel.in_flight={}", between(1, 8)));
  if (stages <= std::ssize(widths) && between(0, 2) == 0) run.layout.emplace_back("parallel.partition=even");
  std::vector<std::string> levels(stages);
  for (std::string& level : levels) level = one_of({"none", "cheap", "full"});
  run.layout.push_back("train.recompute=[" + join(levels, ", ") + "]");
  if (stages > 2 * std::ssize(widths) + 2) run.refusal = fmt::format("gives at most {} stages", 2 * widths.size() + 2);
  return run;
}

parallel::Plan drawn_plan(uint64_t seed, const Overrides& overrides) {
  DrawnRun drawn = draw_run(seed, 16);
  while (!drawn.refusal.empty()) drawn = draw_run(seed += 1000, 16);
  return plan_of("", drawn.recipe + drawn.layout + overrides, drawn.ranks);
}

Rig::Rig(const SettingsNode& tree, distributed::World* shared_world)
    : world(shared_world != nullptr ? *shared_world : *solo),
      run(train::RunSettings::read(tree, world.size())),
      plan(run.choose().plan),
      data(run.data, run.model.vocab, run.loop.seed, run.loop.valid_sequences),
      device(train::open_device(run.loop.device, true, world)),
      trainer(run, plan, data, device, world, std::move(connected)) {
  cinch::device::cpu::use_threads(1);
  trainer.initialize();
}

io::StepMetrics Rig::step() {
  trainer.compute_gradients();
  return trainer.update();
}

Matrix Rig::download(const cinch::device::Tensor& tensor) const {
  return test::download(device.backend->stream(), tensor);
}

void Rig::fill(const cinch::device::Tensor& tensor, float value) const {
  Matrix values(tensor.rows, tensor.cols);
  values.values.assign(tensor.size(), value);
  upload(device.backend->stream(), tensor, values);
}

Tensors Rig::whole(parallel::Region region) const {
  Tensors tensors;
  for (const parallel::Block& block : blocks()) {
    const TensorShape& shape = plan.parameters[block.parameter].shape;
    ensure(block.box.cols == shape.whole().cols, "one rank holds whole rows");
    const Matrix rows = download(region == parallel::kWeights  ? executor().weights(block)
                                 : region == parallel::kStates ? executor().master(block)
                                                               : executor().gradient(block));
    Matrix& whole = tensors.try_emplace(shape.name, shape.whole().rows.size(), rows.cols).first->second;
    std::copy(rows.values.begin(), rows.values.end(), &whole.at(block.box.rows.begin, 0));
  }
  return tensors;
}

}  // namespace cinch::test
