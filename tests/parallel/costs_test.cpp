#include <nlohmann/json.hpp>

#include "parallel/plan/recorder.h"
#include "tests/support/runs.h"

namespace cinch::test {
namespace {

using device::Tensor;

Tensor bf16_shape(int64_t rows, int64_t cols) { return Tensor::packed(nullptr, rows, cols, device::DType::BF16); }

template <typename Ops>
double seconds_on(const std::string& gpu, const Ops& ops) {
  const parallel::Machine machine = *parallel::built_in_machine(gpu);
  parallel::Recorder recorder(machine);
  ops(recorder);
  return recorder.seconds(*machine.speed(device::DType::BF16, 0, 1));
}

// Of a layer's twelve matmuls.
double flops_per_second(int64_t tokens, int64_t w) {
  const double seconds = seconds_on("h100", [&](device::Stream& stream) {
    for (const auto& [in, out] : {std::pair(w, 3 * w), std::pair(w, w), std::pair(w, 8 * w), std::pair(4 * w, w)}) {
      const Tensor x = bf16_shape(tokens, in);
      const Tensor y = bf16_shape(tokens, out);
      stream.matmul({.out = y, .a = x, .b = bf16_shape(out, in), .transpose_b = true});
      stream.matmul({.out = x, .a = y, .b = bf16_shape(out, in)});
      stream.matmul({.out = Tensor::packed(nullptr, out, in), .a = y, .b = x, .transpose_a = true, .accumulate = true});
    }
  });
  return static_cast<double>(6 * tokens * 16 * w * w) / seconds;
}

// The ratios are those of NVIDIA's model, as benchmarks/drivers/matmul_rates.py prints them.
TEST(Costs, AMatmulsThroughputFollowsItsShape) {
  const double largest = flops_per_second(16384, 3040);
  EXPECT_NEAR(largest / 720e12, 1, 0.01);
  EXPECT_NEAR(flops_per_second(16384, 480) / largest, 0.46, 0.05);
  EXPECT_NEAR(flops_per_second(4096, 1600) / largest, 0.72, 0.05);
  EXPECT_NEAR(flops_per_second(4096, 480) / largest, 0.33, 0.05);
  EXPECT_NEAR(flops_per_second(1024, 736) / largest, 0.23, 0.05);
}

double attention_backward_seconds(const std::string& gpu, int64_t head_size) {
  const Tensor qkv = bf16_shape(4096, 48 * head_size);
  const Tensor out = bf16_shape(4096, 16 * head_size);
  return seconds_on(gpu, [&](device::Stream& stream) {
    stream.attend_backward({{4096, head_size, {0, 16}}, qkv, out}, qkv, out);
  });
}

TEST(Costs, AHeadCostsAboutAsMuchAsTheNextMultipleOf64) {
  EXPECT_GT(attention_backward_seconds("h100", 72), 0.9 * attention_backward_seconds("h100", 128));
  EXPECT_LT(attention_backward_seconds("h100", 64), 0.7 * attention_backward_seconds("h100", 72));
}

TEST(Costs, ALargeHeadsBackwardIsFusedOrSplitOrTiled) {
  const auto step = [](const char* gpu) {
    return attention_backward_seconds(gpu, 192) / attention_backward_seconds(gpu, 128);
  };
  EXPECT_LT(1.5 * step("h100"), step("b200"));
  EXPECT_LT(1.2 * step("b200"), step("a100"));
}

// Without a grouped matmul there is a call for each expert, and so a host wait in each layer.
TEST(Costs, GroupedMatmulsAndAFreeMicroBatchSpeedUpThe3B) {
  const Scratch scratch;
  parallel::Machine separate = *parallel::built_in_machine("h100");
  separate.grouped_matmul = false;
  const std::string file = scratch.write("machine.json", parallel::machine_json(separate)).string();
  const auto seconds = [](const Overrides& keys) {
    return plan_of("3b", keys + Overrides{"device=cuda", "parallel.pipeline=1", "parallel.tensor=1"}, 8)
        .simulation.seconds;
  };
  const double grouped = seconds({"train.micro_batch=1"});
  EXPECT_LT(grouped, seconds({"train.micro_batch=1", "parallel.machine=" + file}));
  EXPECT_LT(seconds({}), grouped);
}

TEST(Costs, AMachineFileMayLeaveOutHowExpertsAndLargeHeadsRun) {
  for (const std::string name : {"cpu", "b200"}) {
    nlohmann::json json = nlohmann::json::parse(parallel::machine_json(*parallel::built_in_machine(name)));
    EXPECT_EQ(parallel::parse_machine(json.dump()).largest_split_head, name == "cpu" ? 0 : 192);
    EXPECT_EQ(json.erase("experts") + json.erase("largest_split_head"), 2);
    const parallel::Machine read = parallel::parse_machine(json.dump());
    EXPECT_EQ(std::pair(read.grouped_matmul, read.largest_split_head), std::pair(name != "cpu", int64_t{0}));
  }
}

}  // namespace
}  // namespace cinch::test
