// cuBLASLt is column-major. A row-major matrix is its own transpose there, so out = a b is computed as out' = b' a':
// the operands swap, and each keeps its transpose flag.
#include "device/cuda/blas.h"

#include <bit>

namespace cinch::device::cuda {
namespace {

constexpr size_t kWorkspaceBytes = 32 << 20;

void check_blas(cublasStatus_t status, const char* action) {
  if (status != CUBLAS_STATUS_SUCCESS) {
    throw RunError("cuBLASLt failed in {}: {}", action, cublasLtGetStatusString(status));
  }
}

// The heuristic never sees the addresses, and assumes the best unless it is told.
uint32_t alignment_of(const Tensor& tensor, int64_t step) {
  const uint64_t bits =
      reinterpret_cast<uintptr_t>(tensor.data) | tensor.stride * size_of(tensor.dtype) | step * size_of(tensor.dtype);
  return uint32_t{1} << std::countr_zero(bits | kAlignment);
}

cudaDataType cuda_type(DType dtype) {
  switch (dtype) {
    case DType::F32:
      return CUDA_R_32F;
    case DType::BF16:
      return CUDA_R_16BF;
    case DType::I32:
      return CUDA_R_32I;
  }
  __builtin_unreachable();
}

Owned<cublasLtMatrixLayout_t> layout_of(const Tensor& tensor, int64_t count, int64_t step) {
  cublasLtMatrixLayout_t layout = nullptr;
  const cudaDataType type = cuda_type(tensor.dtype);
  check_blas(cublasLtMatrixLayoutCreate(&layout, type, tensor.cols, tensor.rows, tensor.stride), "describing a matrix");
  Owned<cublasLtMatrixLayout_t> owned(layout, cublasLtMatrixLayoutDestroy);
  if (count == 1) return owned;
  const auto batches = static_cast<int32_t>(count);
  check_blas(cublasLtMatrixLayoutSetAttribute(layout, CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT, &batches, sizeof batches),
             "describing a batch");
  check_blas(cublasLtMatrixLayoutSetAttribute(layout, CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET, &step, sizeof step),
             "describing a batch");
  return owned;
}

Owned<cublasLtMatmulDesc_t> describe_matmul(const Matmul& op) {
  cublasLtMatmulDesc_t operation = nullptr;
  check_blas(cublasLtMatmulDescCreate(&operation, CUBLAS_COMPUTE_32F, CUDA_R_32F), "describing a matmul");
  Owned<cublasLtMatmulDesc_t> owned(operation, cublasLtMatmulDescDestroy);
  for (const auto& [attribute, transposed] : {std::pair(CUBLASLT_MATMUL_DESC_TRANSA, op.transpose_b),
                                              std::pair(CUBLASLT_MATMUL_DESC_TRANSB, op.transpose_a)}) {
    const int32_t transposition = transposed ? CUBLAS_OP_T : CUBLAS_OP_N;
    check_blas(cublasLtMatmulDescSetAttribute(operation, attribute, &transposition, sizeof transposition),
               "describing a matmul");
  }
  return owned;
}

Owned<cublasLtMatmulPreference_t> preference_for(const Matmul& op, const StridedBatch& batch) {
  cublasLtMatmulPreference_t preference = nullptr;
  check_blas(cublasLtMatmulPreferenceCreate(&preference), "stating a preference");
  Owned<cublasLtMatmulPreference_t> owned(preference, cublasLtMatmulPreferenceDestroy);
  const auto prefer = [&](cublasLtMatmulPreferenceAttributes_t attribute, auto value) {
    check_blas(cublasLtMatmulPreferenceSetAttribute(preference, attribute, &value, sizeof value),
               "stating a preference");
  };
  prefer(CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, uint64_t{kWorkspaceBytes});
  // The other schemes keep partial sums in the output's type.
  prefer(CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK, uint32_t{CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE});
  prefer(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, alignment_of(op.b, batch.b_step));
  prefer(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES, alignment_of(op.a, batch.a_step));
  prefer(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, alignment_of(op.out, batch.out_step));
  prefer(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES, alignment_of(op.out, batch.out_step));
  return owned;
}

// The rows `m` and columns `n` of the result, summed over `k`.
Matmul part_of(Matmul op, Range m, Range n, Range k) {
  op.out = op.out.view({m, n});
  op.a = op.a.view(op.transpose_a ? Box{k, m} : Box{m, k});
  op.b = op.b.view(op.transpose_b ? Box{n, k} : Box{k, n});
  return op;
}

// The group's matmul with its token rows rounded up to 16, 32, 48, 64, 96, 128, 192 and so on. It is only described,
// never run. Rounding up lets the algorithm's workspace suffice for the whole bucket.
Matmul bucket_of(Matmul op) {
  const auto octave = static_cast<int64_t>(std::bit_floor(static_cast<uint64_t>(op.a.rows)));
  op.a.rows = round_up(op.a.rows, std::max<int64_t>(16, octave / 2));
  (op.transpose_a ? op.b : op.out).rows = op.a.rows;
  return op;
}

}  // namespace

Blas::Blas(cudaStream_t stream) : stream_(stream), workspace_(allocate_device(kWorkspaceBytes, "cuBLASLt")) {
  cublasLtHandle_t handle = nullptr;
  check_blas(cublasLtCreate(&handle), "starting");
  handle_ = own(handle, cublasLtDestroy);
}

Blas::Plan Blas::describe(const Matmul& op, const StridedBatch& batch) {
  return {describe_matmul(op), layout_of(op.b, batch.count, batch.b_step), layout_of(op.a, batch.count, batch.a_step),
          layout_of(op.out, batch.count, batch.out_step)};
}

// It takes the heuristic's first answer: choosing by timing would make runs differ.
cublasLtMatmulAlgo_t Blas::choose_algorithm(const Plan& plan, const Matmul& op, const StridedBatch& batch) {
  cublasLtMatmulHeuristicResult_t best{};
  int found = 0;
  const cublasStatus_t status =
      cublasLtMatmulAlgoGetHeuristic(handle_.get(), plan.operation.get(), plan.first.get(), plan.second.get(),
                                     plan.out.get(), plan.out.get(), preference_for(op, batch).get(), 1, &best, &found);
  if (status != CUBLAS_STATUS_SUCCESS || found == 0 || best.state != CUBLAS_STATUS_SUCCESS) {
    const cublasStatus_t cause = found == 0 ? status : best.state;
    throw RunError("cuBLASLt has no algorithm for {} matmuls of [{}, {}] and [{}, {}]: {}", batch.count, op.a.rows,
                   op.a.cols, op.b.rows, op.b.cols,
                   cause == CUBLAS_STATUS_SUCCESS ? "it offers none" : cublasLtGetStatusString(cause));
  }
  return best.algo;
}

bool Blas::can_run(const Plan& plan) {
  cublasLtMatmulHeuristicResult_t needs{};
  return cublasLtMatmulAlgoCheck(handle_.get(), plan.operation.get(), plan.first.get(), plan.second.get(),
                                 plan.out.get(), plan.out.get(), &plan.algorithm, &needs) == CUBLAS_STATUS_SUCCESS &&
         needs.workspaceSize <= kWorkspaceBytes;
}

const Blas::Plan& Blas::plan(const Matmul& op, const StridedBatch& batch) {
  decltype(plans_)::key_type key{op.transpose_a ? 1 : 0, op.transpose_b ? 1 : 0, batch.count};
  auto* next = key.begin() + 3;
  for (const auto& [tensor, step] :
       {std::pair(op.out, batch.out_step), std::pair(op.a, batch.a_step), std::pair(op.b, batch.b_step)}) {
    const std::array<int64_t, 6> fields{tensor.rows,           tensor.cols, tensor.stride,
                                        size_of(tensor.dtype), step,        alignment_of(tensor, step)};
    next = std::copy(fields.begin(), fields.end(), next);
  }
  if (const auto known = plans_.find(key); known != plans_.end()) return known->second;

  Plan plan = describe(op, batch);
  plan.algorithm = choose_algorithm(plan, op, batch);
  return plans_.emplace(key, std::move(plan)).first->second;
}

// The fast kernels need every contiguous extent to be a multiple of 16 bytes. A large one that is not, such as a
// vocabulary of 100,263, has its last few values split off into a small matmul of their own.
bool Blas::split_ragged_edge(const Matmul& op) {
  if (op.a.dtype != DType::BF16 || (op.a.stride | op.b.stride | op.out.stride) % 8 != 0) return false;
  std::array<Range, 3> sides{Range{0, op.out.rows}, Range{0, op.out.cols},
                             Range{0, op.transpose_a ? op.a.rows : op.a.cols}};
  const std::array contiguous{op.transpose_a, true, !op.transpose_a || op.transpose_b};
  for (size_t side = 0; side < sides.size(); ++side) {
    const int64_t size = sides.at(side).end;
    if (!contiguous.at(side) || size % 8 == 0 || size < 256) continue;
    // The edge goes first: in a split sum, it is the smaller term that is rounded twice.
    sides.at(side) = {size / 8 * 8, size};
    multiply(part_of(op, sides[0], sides[1], sides[2]));
    sides.at(side) = {0, size / 8 * 8};
    Matmul bulk = part_of(op, sides[0], sides[1], sides[2]);
    bulk.accumulate = op.accumulate || side == 2;
    multiply(bulk);
    return true;
  }
  return false;
}

void Blas::run(const Plan& plan, const Matmul& op) {
  const float keep = op.accumulate ? 1 : 0;
  check_blas(cublasLtMatmul(handle_.get(), plan.operation.get(), &op.scale, op.b.data, plan.first.get(), op.a.data,
                            plan.second.get(), &keep, op.out.data, plan.out.get(), op.out.data, plan.out.get(),
                            &plan.algorithm, workspace_.get(), kWorkspaceBytes, stream_),
             "a matmul");
}

void Blas::multiply(const Matmul& op, const StridedBatch& batch) {
  if (batch.count == 1 && split_ragged_edge(op)) return;
  run(plan(op, batch.count == 1 ? StridedBatch{} : batch), op);
}

// An alignment counts the stride, so it is the same for all row slices of a tensor, wherever they start. The algorithm
// depends on the shapes alone, never on the calls before.
void Blas::multiply_group(const Matmul& op) {
  Plan exact = describe(op, {});
  exact.algorithm = plan(bucket_of(op), {}).algorithm;
  // cuBLASLt does not promise that an algorithm takes other sizes. Keeping these answers would undo the bound.
  if (!can_run(exact)) exact.algorithm = choose_algorithm(exact, op, {});
  run(exact, op);
}

}  // namespace cinch::device::cuda
