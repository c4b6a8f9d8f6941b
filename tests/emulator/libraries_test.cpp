#include <cublasLt.h>
#include <cuda_bf16.h>

#include <cmath>

#include "device/cuda/grouped_gemm.h"
#include "device/cuda/sdpa.h"
#include "tests/emulator/fixture.h"

namespace cinch::emulator {
namespace {

class Matmul : public DeviceTest {
 protected:
  // The matmul of the transpose of a 3 x 2 matrix with itself, into memory that holds NaN.
  Floats gram(const float* matrix, int64_t leading, uint32_t alignment) {
    cublasLtHandle_t library = nullptr;
    cublasLtMatmulDesc_t operation = nullptr;
    cublasLtMatrixLayout_t in = nullptr;
    cublasLtMatrixLayout_t out = nullptr;
    cublasLtMatmulPreference_t preference = nullptr;
    const cublasOperation_t transposed = CUBLAS_OP_T;
    cublasLtCreate(&library);
    cublasLtMatmulDescCreate(&operation, CUBLAS_COMPUTE_32F, CUDA_R_32F);
    cublasLtMatmulDescSetAttribute(operation, CUBLASLT_MATMUL_DESC_TRANSA, &transposed, sizeof(transposed));
    cublasLtMatrixLayoutCreate(&in, CUDA_R_32F, 3, 2, leading);
    cublasLtMatrixLayoutCreate(&out, CUDA_R_32F, 2, 2, 2);
    cublasLtMatmulPreferenceCreate(&preference);
    for (const auto operand :
         {CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES}) {
      cublasLtMatmulPreferenceSetAttribute(preference, operand, &alignment, sizeof(alignment));
    }
    cublasLtMatmulHeuristicResult_t choice;
    int choices = 0;
    cublasLtMatmulAlgoGetHeuristic(library, operation, in, in, out, out, preference, 1, &choice, &choices);
    const float alpha = 1;
    const float beta = 0;
    float* result = on_device(4);
    cublasLtMatmul(library, operation, &alpha, matrix, in, matrix, in, &beta, result, out, result, out, &choice.algo,
                   nullptr, 0, stream);
    cublasLtMatmulPreferenceDestroy(preference);
    cublasLtMatrixLayoutDestroy(out);
    cublasLtMatrixLayoutDestroy(in);
    cublasLtMatmulDescDestroy(operation);
    cublasLtDestroy(library);
    return download(result, 4);
  }

  const float* values = upload({1, 2, 3, 4, 5, 6, 7});
};

TEST_F(Matmul, BadLeadingDimension) {
  EXPECT_EQ(gram(values, 4, 256), (Floats{14, 38, 38, 110}));
  EXPECT_DEATH(gram(values, 2, 256), "leading dimension 2 is below the row count 3");
  EXPECT_DEATH(gram(values, 5, 256), "not within one device allocation");
}

TEST_F(Matmul, OverstatedAlignment) {
  EXPECT_EQ(gram(values + 1, 3, 4), (Floats{29, 56, 56, 110}));
  EXPECT_DEATH(gram(values + 1, 3, 16), "lacks the alignment of 16 bytes");
}

class Groups : public DeviceTest {
 protected:
  // Adds a^T a to 8 x 8 ones, where `a` starts `offset` values into twos, in one group or in two at the same place.
  float gram(device::cuda::GroupSize size, int64_t offset = 0, int groups = 1) {
    auto* out = upload(Floats(64, 1));
    auto* a = upload(std::vector(24, __float2bfloat16_rn(2))) + offset;
    const auto listed = [&](void* start) {
      return device::cuda::GroupMatrices{upload(std::vector(groups, start)), upload(std::vector<int64_t>(groups, 8))};
    };
    device::cuda::grouped_kernel_for(90)(
        {.form = device::cuda::GroupedForm::WeightGradient,
         .groups = groups,
         .table = {upload(std::vector(groups, size)), listed(out), listed(a), listed(a)},
         .workspace = on_device<char>(device::cuda::kGroupedWorkspaceBytes),
         .multiprocessors = 1},
        stream);
    return download(out, 64).back();
  }
};

TEST_F(Groups, BreakTheRulesThatCutlassDoesNotCheck) {
  EXPECT_EQ(gram({8, 8, 3}), 13);
  EXPECT_EQ(gram({0, 0, 0}), 1);
  EXPECT_DEATH(gram({8, 8, 0}), "has a result, but K = 0");
  EXPECT_DEATH(gram({8, 8, 2}, 4), "do not start and end on 16 bytes");
  EXPECT_DEATH(gram({8, 6, 2}), "do not start and end on 16 bytes");
  EXPECT_DEATH(gram({8, 8, 4}), "not within one device allocation");
  EXPECT_DEATH(gram({8, 8, 3}, 0, 2), "two groups write the same values");
}

class Attention : public DeviceTest {
 protected:
  // One head, over sequences of two tokens.
  std::unique_ptr<device::cuda::SdpaPlan> plan(int64_t size, bool backward, int64_t batch = 2) {
    const int64_t gradient_stride = backward ? size : 0;
    return library->plan({batch, 2, 1, 1, size, size, size, gradient_stride, gradient_stride, 0.5F, backward}, refusal);
  }

  // A tensor of head size 8 that is zero but for the first element of the first two tokens.
  __nv_bfloat16* tensor(float first, float second) {
    std::vector<__nv_bfloat16> values(32, __float2bfloat16_rn(0));
    values[0] = __float2bfloat16_rn(first);
    values[8] = __float2bfloat16_rn(second);
    return upload(values);
  }

  Floats firsts(const void* tensor) {
    const auto values = download(static_cast<const __nv_bfloat16*>(tensor), 16);
    return {__bfloat162float(values[0]), __bfloat162float(values[8])};
  }

  std::unique_ptr<device::cuda::SdpaLibrary> library = device::cuda::open_sdpa(stream);
  std::string refusal;
};

TEST_F(Attention, UnpaddedHead) {
  EXPECT_NE(plan(32, false), nullptr);
  EXPECT_DEATH(plan(30, false), "head size 30 is not a multiple of 8");
}

TEST_F(Attention, MisalignedWorkspace) {
  EXPECT_NE(plan(8, false, 1), nullptr);
  EXPECT_DEATH(plan(8, true, 1), "would be misaligned");
}

TEST_F(Attention, RefusesWhatAGpuWould) {
  EXPECT_EQ(plan(264, false), nullptr);
  EXPECT_NE(plan(136, true), nullptr);
  setenv("CINCH_EMULATED_SM", "80", 1);
  EXPECT_NE(plan(136, false), nullptr);
  EXPECT_EQ(plan(136, true), nullptr);
  unsetenv("CINCH_EMULATED_SM");
}

TEST_F(Attention, AnEmptyDocumentNeedsCudnn925) {
  const auto packed = library->plan({.batch = 2,
                                     .sequence = 2,
                                     .query_heads = 1,
                                     .key_heads = 1,
                                     .head_size = 8,
                                     .qkv_stride = 8,
                                     .out_stride = 8,
                                     .packed_tokens = 2},
                                    refusal);
  const auto attend = [&](int32_t first_length) {
    int32_t* offsets = upload(std::vector<int32_t>{0, 8 * first_length, 16});
    int32_t* lengths = upload(std::vector<int32_t>{first_length, 2 - first_length});
    const device::cuda::SdpaTensors t{.q = tensor(0, 0),
                                      .k = tensor(1, 5),
                                      .v = tensor(2, 6),
                                      .out = tensor(9, 9),
                                      .log_sums = on_device(4),
                                      .lengths = lengths,
                                      .key_lengths = lengths,
                                      .q_offsets = offsets,
                                      .kv_offsets = offsets,
                                      .out_offsets = offsets};
    packed->run(t, on_device<char>(packed->workspace_bytes()));
    return firsts(t.out);
  };
  EXPECT_EQ(attend(1), (Floats{2, 6}));
  EXPECT_DEATH(attend(2), "document 1 is empty");
  setenv("CINCH_EMULATED_CUDNN", "92500", 1);
  EXPECT_EQ(attend(2), (Floats{2, 4}));
  unsetenv("CINCH_EMULATED_CUDNN");
}

// The second query is zero, so it weighs both values by a half.
TEST_F(Attention, MatchesACaseWorkedByHand) {
  const device::cuda::SdpaTensors t{tensor(2, 0), tensor(1, 5), tensor(2, 6), tensor(9, 9), on_device(4),
                                    tensor(9, 9), tensor(9, 9), tensor(9, 9), tensor(1, 2)};
  for (const bool backward : {false, true}) {
    const auto pass = plan(8, backward);
    EXPECT_DEATH(pass->run(t, on_device<char>(pass->workspace_bytes() - 1)), "attention's workspace");
    pass->run(t, on_device<char>(pass->workspace_bytes()));
  }
  EXPECT_EQ(firsts(t.out), (Floats{2, 4}));
  EXPECT_EQ(download(static_cast<float*>(t.log_sums), 2), (Floats{1, std::log(2.0F)}));
  EXPECT_EQ(firsts(t.dq), (Floats{0, 4}));
  EXPECT_EQ(firsts(t.dk), (Floats{0, 0}));
  EXPECT_EQ(firsts(t.dv), (Floats{2, 1}));
}

}  // namespace
}  // namespace cinch::emulator
