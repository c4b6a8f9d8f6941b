#include <algorithm>
#include <array>
#include <cmath>
#include <cstdlib>

#include "tests/gpu/test_device.h"
#include "tests/support/designs.h"
#include "tests/support/passes.h"
#include "tests/support/transfer.h"

namespace cinch::test {
namespace {

// Head sizes 30, 4, 16 and 6: padded and not.
Overrides on_gpu(const std::string& precision) {
  return {"model.widths=[120, 16, 64, 24]",
          "model.scaling.init_std=0.1",
          "model.kv_heads=2",
          "data.split=0.05",
          "train.micro_batch=2",
          "device=" + gpu_device(),
          "train.precision=" + precision};
}

Tensors after_steps(const Overrides& overrides, parallel::Region region) {
  const Scratch scratch;
  Rig rig(tiny_run(scratch, overrides));
  for (int step = 0; step < 2; ++step) rig.step();
  return rig.whole(region);
}

TEST(GpuTraining, GradientsMatchTheCpu) {
  // In bf16, some thirty roundings of 2^-9 lie between a weight and the loss and back.
  for (const auto& [precision, tolerance] : {std::pair("fp32", 5e-5), std::pair("bf16", 6e-2)}) {
    for (const std::string way : {"carry", "zero", "project_all"}) {
      const Overrides recipe = on_gpu(precision) + Overrides{"model.expand=" + way, "optimizer.lr=0"};
      const Tensors wanted =
          after_steps(recipe + Overrides{"device=cpu", "train.precision=fp32"}, parallel::kGradients);
      for (const auto& [name, gradient] : after_steps(recipe, parallel::kGradients)) {
        EXPECT_LT(relative_error(gradient, wanted.at(name)), tolerance) << precision << " " << way << " " << name;
      }
    }
  }
}

TEST(GpuTraining, DesignsKindsAndOptionsMatchTheCpu) {
  std::vector<Overrides> designs = design_recipes();
  for (const Overrides& kind : kind_recipes()) designs.push_back(kind);
  for (const Overrides& options : option_recipes()) designs.push_back(options + Overrides{"model.widths=[264, 16]"});
  for (const Overrides& design : designs) {
    SCOPED_TRACE(design[0]);
    const Scratch scratch;
    // Rows of more than one warp, and heads that need padding.
    const Overrides recipe = scrambled(
        scratch, Overrides{"model.layers=2", "model.width=24", "model.widths=[264, 16]", "model.scaling.init_std=0.03",
                           "data.sequence=4", "train.batch=4", "train.micro_batch=2"} +
                     design);
    const auto gradients = [&](const Overrides& device) {
      Rig rig(tiny_run(scratch, recipe + device));
      rig.trainer.compute_gradients();
      return rig.whole(parallel::kGradients);
    };
    const Tensors wanted = gradients({});
    for (const auto& [name, gradient] : gradients({"device=" + gpu_device(), "train.precision=fp32"})) {
      EXPECT_LE((gradient + -1 * wanted.at(name)).norm(), 5e-5 * size_of_gradient(wanted, name)) << name;
    }
    // So few tokens do not average out bf16's roundings in a small tensor, so its bound is for the whole gradient.
    for (const std::string stream : {"fp32", "bf16"}) {
      double error = 0;
      double size = 0;
      for (const auto& [name, gradient] :
           gradients({"device=" + gpu_device(), "train.precision=bf16", "train.stream_precision=" + stream})) {
        error = std::hypot(error, (gradient + -1 * wanted.at(name)).norm());
        size = std::hypot(size, wanted.at(name).norm());
      }
      EXPECT_LT(error / size, 6e-2) << stream;
    }
  }
}

// The bounds are those above, and a sixth of that for the forward pass alone.
TEST(GpuTraining, DocumentsAndACacheMatchTheCpu) {
  const Overrides dense{"model.widths=[120, 16, 64, 24]", "model.scaling.init_std=0.1", "model.kv_heads=2"};
  const Overrides bf16{"device=" + gpu_device(), "train.precision=bf16"};
  expect_packed_equals_alone(dense, bf16 + Overrides{"train.micro_batch=2"}, *distributed::solo_world(), 6e-2);
  expect_cached_equals_whole(dense, bf16, 1e-2);
  expect_cached_equals_whole({"model.mlp_ratio=null", "model.moe={experts: 5, top_k: 2, inner: 16}"},
                             {"device=" + gpu_device(), "train.precision=fp32"}, 1e-5);
}

TEST(GpuTraining, AWindowsCacheMatchesTheCpu) {
  expect_ring_equals_whole({"device=" + gpu_device(), "train.precision=bf16"}, 1e-2);
}

TEST(GpuTraining, RouterBiasesMoveAsOnTheCpu) {
  const Overrides recipe{"model.layers=1", "model.widths=[24]", "model.mlp_ratio=null", "train.batch=2",
                         "model.moe={experts: 37, top_k: 2, inner: 8, bias_rate: 0.01}"};
  const std::string name = "model.layers.0.mlp.gate.bias";
  EXPECT_EQ(after_steps(recipe + Overrides{"device=" + gpu_device(), "train.precision=fp32"}, parallel::kWeights)
                .at(name)
                .values,
            after_steps(recipe, parallel::kWeights).at(name).values);
}

TEST(GpuTraining, DeterministicRunsRepeatWithAnyRecomputation) {
  for (const char* precision : {"fp32", "bf16"}) {
    const Tensors wanted = after_steps(on_gpu(precision), parallel::kGradients);
    for (const std::string level : {"none", "cheap", "full"}) {
      for (const auto& [name, gradient] :
           after_steps(on_gpu(precision) + Overrides{"train.recompute=" + level}, parallel::kGradients)) {
        EXPECT_EQ(gradient.values, wanted.at(name).values) << precision << " " << level << " " << name;
      }
    }
  }
}

TEST(GpuTraining, MasterWeightsKeepWhatBf16Cannot) {
  const Scratch scratch;
  Rig rig(tiny_run(scratch, on_gpu("bf16") + Overrides{"optimizer.lr=1e-5", "train.stream_precision=fp32"}));
  rig.step();
  for (const parallel::Block& block : rig.blocks()) {
    const Matrix master = rig.download(rig.executor().master(block));
    const Matrix weight = rig.download(rig.executor().weights(block));
    // The final norm multiplies the f32 stream.
    const bool is_wide = rig.name_of(block) == "model.norm.weight";
    EXPECT_EQ((is_wide ? master : rounded(master, device::DType::BF16)).values, weight.values);
    EXPECT_EQ(master.values == weight.values, is_wide);
  }
}

// More experts than a micro-batch has assignments, so some stay idle.
const Overrides kExperts{"model.mlp_ratio=null", "model.moe={experts: 33, top_k: 2, inner: 6, balance: sequence}"};

// Both multiply the same bf16 values, and may round a result the other way. That is bounded as against the CPU, and
// the routing is the same in a model of one layer.
TEST(GpuTraining, TheGroupedKernelMatchesAMatmulForEachExpert) {
  if (gpu_device() == "cpu") GTEST_SKIP() << "the CPU has one path";
  const Scratch scratch;
  const auto gradients = [&](bool grouped) {
    Rig rig(tiny_run(scratch, on_gpu("bf16") + kExperts + Overrides{"model.layers=1", "model.widths=[120]"}));
    rig.device.backend->allow_grouped_kernel(grouped);
    rig.trainer.compute_gradients();
    EXPECT_EQ(rig.device.backend->info().slow_paths.size(), grouped ? 0 : 1);
    return rig.whole(parallel::kGradients);
  };
  const Tensors wanted = gradients(false);
  for (const auto& [name, gradient] : gradients(true)) {
    EXPECT_LE((gradient + -1 * wanted.at(name)).norm(), 6e-2 * wanted.at(name).norm()) << name;
  }
}

void expect_neither_waits_nor_allocations(const Overrides& overrides) {
  const Scratch scratch;
  Rig rig(tiny_run(scratch, on_gpu("bf16") + overrides));
  const int64_t allocations = emulated_counts().allocations;
  for (int step = 0; step < 6; ++step) {
    const int64_t waits = emulated_counts().host_waits;
    rig.trainer.compute_gradients();
    EXPECT_EQ(emulated_counts().host_waits, waits);
    rig.trainer.update();
    EXPECT_EQ(emulated_counts().host_waits, waits + 1);  // For the agreement, once all is queued.
  }
  rig.trainer.validate();
  EXPECT_EQ(emulated_counts().allocations, allocations);
  EXPECT_EQ(rig.device.backend->info().slow_paths, std::vector<std::string>{});
}

TEST(GpuTraining, AStepNeitherWaitsNorAllocates) {
  if (gpu_device() != "emulated") GTEST_SKIP() << "only the emulated device counts its calls";
  expect_neither_waits_nor_allocations({});
  expect_neither_waits_nor_allocations({"data.documents=true", "data.eos=3"});
  expect_neither_waits_nor_allocations(kExperts);
  expect_neither_waits_nor_allocations({"optimizer.kind=muon", "model.widths=[24, 16, 8, 24]"});
}

using Calls = std::array<int64_t, 5>;  // Our kernels, cuBLASLt, CUTLASS, cuDNN, and the host's waits.

Calls calls_in_a_micro_batch(int layers, const Overrides& overrides) {
  const auto so_far = [] {
    const emulator::Counts counts = emulated_counts();
    return Calls{counts.launches, counts.matmuls, counts.grouped_matmuls, counts.attentions, counts.host_waits};
  };
  const Scratch scratch;
  Rig rig(tiny_run(scratch, Overrides{fmt::format("model.layers={}", layers), "model.widths=null", "model.heads=2",
                                      "data.sequence=32", "train.batch=1", "device=emulated"} +
                                overrides));
  Calls calls = so_far();
  rig.trainer.compute_gradients();
  std::ranges::transform(so_far(), calls, calls.begin(), std::minus{});
  return calls;
}

Calls calls_per_layer(const Overrides& overrides) {
  Calls calls = calls_in_a_micro_batch(1, overrides);
  std::ranges::transform(calls_in_a_micro_batch(2, overrides), calls, calls.begin(), std::minus{});
  return calls;
}

// The figures of docs/reference/gpu-step.md.
TEST(GpuTraining, CallsPerLayer) {
  if (gpu_device() != "emulated") GTEST_SKIP() << "only the emulated device counts its calls";
  EXPECT_EQ(calls_per_layer({"model.width=16"}), (Calls{12, 12, 0, 2, 0}));
  EXPECT_EQ(calls_per_layer({"model.width=24"}), (Calls{14, 12, 0, 2, 0}));  // Padded heads.
  const Overrides experts{"model.width=16", "model.mlp_ratio=null", "model.moe={experts: 5, top_k: 5, inner: 8}"};
  for (const char* count : {"model.moe.experts=5", "model.moe.experts=40"}) {
    EXPECT_EQ(calls_per_layer(experts + Overrides{count}), (Calls{28, 9, 6, 2, 0}));
  }
  setenv("CINCH_EMULATED_CUTLASS", "0", 1);
  EXPECT_EQ(calls_per_layer(experts), (Calls{22, 9 + 6 * 5, 0, 2, 1}));
  unsetenv("CINCH_EMULATED_CUTLASS");
}

}  // namespace
}  // namespace cinch::test
