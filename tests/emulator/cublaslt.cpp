#include <cublasLt.h>

#include <algorithm>
#include <array>
#include <bit>
#include <cstring>
#include <map>
#include <vector>

#include "tests/emulator/contract.h"
#include "tests/emulator/counts.h"
#include "tests/emulator/elements.h"
#include "tests/emulator/faults.h"
#include "tests/emulator/memory.h"
#include "tests/emulator/streams.h"

using namespace cinch::emulator;

namespace {

constexpr size_t kScribbledBytes = 4096;

struct BlasHandle {};

struct Operation {
  int32_t trans_a = CUBLAS_OP_N;
  int32_t trans_b = CUBLAS_OP_N;

  bool operator==(const Operation&) const = default;
};

// A column-major matrix as it is stored.
struct Layout {
  Element type = Element::kF32;
  int64_t rows = 0;
  int64_t columns = 0;
  int64_t leading = 0;
  int32_t batches = 1;
  int64_t batch_stride = 0;

  bool operator==(const Layout&) const = default;
};

struct Preference {
  uint64_t workspace_bytes = 0;
  uint32_t reductions = CUBLASLT_REDUCTION_SCHEME_MASK;
  std::array<uint32_t, 4> alignments{256, 256, 256, 256};  // Of A, B, C and D.
};

struct Problem {
  Operation operation;
  Layout a, b, c, d;

  bool operator==(const Problem&) const = default;
  int64_t depth() const { return operation.trans_a == CUBLAS_OP_T ? a.rows : a.columns; }
};

// It takes all the alignment and workspace that the heuristic was promised.
struct Algorithm {
  Problem problem;
  Preference preference;
  Problem checked;  // The one other problem that it may run: the last that cublasLtMatmulAlgoCheck passed.
};

Handles<cublasLtHandle_t, BlasHandle> libraries("cuBLASLt handle");
Handles<cublasLtMatmulDesc_t, Operation> operations("matmul descriptor");
Handles<cublasLtMatrixLayout_t, Layout> layouts("matrix layout");
Handles<cublasLtMatmulPreference_t, Preference> preferences("matmul preference");
std::map<uint64_t, Algorithm> algorithms;  // By the first word of their cublasLtMatmulAlgo_t.

template <typename T>
cublasStatus_t set(T& field, const void* value, size_t bytes) {
  require(bytes == sizeof(T), "a cuBLASLt attribute of {} bytes is given {}", sizeof(T), bytes);
  std::memcpy(&field, value, bytes);
  return CUBLAS_STATUS_SUCCESS;
}

Problem checked_problem(cublasLtMatmulDesc_t operation, cublasLtMatrixLayout_t a, cublasLtMatrixLayout_t b,
                        cublasLtMatrixLayout_t c, cublasLtMatrixLayout_t d) {
  const Problem p{*operations.at(operation), *layouts.at(a), *layouts.at(b), *layouts.at(c), *layouts.at(d)};
  for (const int32_t op : {p.operation.trans_a, p.operation.trans_b}) {
    require(op == CUBLAS_OP_N || op == CUBLAS_OP_T, "a matmul's operand has operation {}", op);
  }
  for (const Layout& matrix : {p.a, p.b, p.c, p.d}) {
    require(matrix.rows > 0 && matrix.columns > 0 && matrix.batches > 0, "a matmul has an empty matrix");
    require(matrix.leading >= matrix.rows, "leading dimension {} is below the row count {}", matrix.leading,
            matrix.rows);
    require(matrix.batches == p.d.batches && matrix.batch_stride >= 0,
            "a matmul's batch counts differ, or a stride is negative");
  }
  require(p.d.batches == 1 || p.d.batch_stride >= p.d.rows, "a matmul's batches write the same elements");
  require(p.a.type == p.b.type && p.c.type == p.d.type && (p.d.type == p.a.type || p.d.type == Element::kF32),
          "a matmul's types do not go together");
  const int64_t m = p.operation.trans_a == CUBLAS_OP_T ? p.a.columns : p.a.rows;
  const auto [k, n] =
      p.operation.trans_b == CUBLAS_OP_T ? std::pair(p.b.columns, p.b.rows) : std::pair(p.b.rows, p.b.columns);
  require(k == p.depth() && p.c.rows == m && p.c.columns == n && p.d.rows == m && p.d.columns == n,
          "a matmul's shapes disagree: {} x {} times {} x {}, with C {} x {} and D {} x {}", m, p.depth(), k, n,
          p.c.rows, p.c.columns, p.d.rows, p.d.columns);
  return p;
}

// A GPU's rule is not documented. Here an algorithm also takes matrices with fewer columns, but never just one, so
// that callers meet both answers.
bool can_run(const Problem& made_for, Problem p) {
  for (const auto matrix : {&Problem::a, &Problem::b, &Problem::c, &Problem::d}) {
    int64_t& columns = (p.*matrix).columns;
    if (columns > 1) columns = std::max(columns, (made_for.*matrix).columns);
  }
  return p == made_for;
}

void check_matrix(const void* start, const Layout& layout, uint32_t alignment, const char* name) {
  const int64_t size = size_of(layout.type);
  const int64_t last_batch = (layout.batches - 1) * layout.batch_stride;
  require_device(start, (last_batch + (layout.columns - 1) * layout.leading + layout.rows) * size, name);
  require(aligned(start, size), "{} is not aligned to its element", name);
  require(aligned(start, alignment) && (layout.batches == 1 || layout.batch_stride * size % alignment == 0),
          "{} lacks the alignment of {} bytes that was stated to the heuristic", name, alignment);
}

// One batch of op(matrix) in f32, column-major with leading dimension `leading`.
std::vector<float> unpack(const void* start, const Layout& layout, int32_t op, int64_t batch, int64_t leading) {
  const bool transposed = op == CUBLAS_OP_T;
  std::vector<float> values(leading * (transposed ? layout.rows : layout.columns));
  for (int64_t j = 0; j < layout.columns; ++j) {
    for (int64_t i = 0; i < layout.rows; ++i) {
      values[transposed ? i * leading + j : j * leading + i] =
          load(layout.type, start, batch * layout.batch_stride + j * layout.leading + i);
    }
  }
  return values;
}

void multiply(const Problem& p, int64_t batch, float alpha, const void* a, const void* b, float beta, const void* c,
              void* d) {
  constexpr int64_t kTile = 16;  // Rows at a time: a fixed count is what -O2 vectorises.
  const int64_t depth = p.depth();
  const int64_t padded_rows = (p.d.rows + kTile - 1) / kTile * kTile;
  const std::vector<float> left = unpack(a, p.a, p.operation.trans_a, batch, padded_rows);
  const std::vector<float> right = unpack(b, p.b, p.operation.trans_b, batch, depth);
  for (int64_t first = 0; first < p.d.rows; first += kTile) {
    for (int64_t j = 0; j < p.d.columns; ++j) {
      std::array<float, kTile> sums{};
      for (int64_t k = 0; k < depth; ++k) {
        const float* column = &left[k * padded_rows + first];
        const float factor = right[j * depth + k];
#pragma GCC unroll 16
        for (int64_t i = 0; i < kTile; ++i) sums[i] += column[i] * factor;
      }
      for (int64_t i = first; i < std::min(first + kTile, p.d.rows); ++i) {
        float value = alpha * sums[i - first];
        if (beta != 0) value += beta * load(p.c.type, c, batch * p.c.batch_stride + j * p.c.leading + i);
        store(p.d.type, d, batch * p.d.batch_stride + j * p.d.leading + i, value);
      }
    }
  }
}

}  // namespace

cublasStatus_t cublasLtCreate(cublasLtHandle_t* lightHandle) {
  *lightHandle = libraries.add();
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasLtDestroy(cublasLtHandle_t lightHandle) {
  require_no_transfers("cublasLtDestroy");
  libraries.remove(lightHandle);
  return CUBLAS_STATUS_SUCCESS;
}

size_t cublasLtGetVersion() { return CUBLAS_VERSION; }

const char* cublasLtGetStatusString(cublasStatus_t status) {
  return status == CUBLAS_STATUS_SUCCESS ? "success" : "emulated error";
}

cublasStatus_t cublasLtMatmulDescCreate(cublasLtMatmulDesc_t* matmulDesc, cublasComputeType_t computeType,
                                        cudaDataType_t scaleType) {
  require(computeType == CUBLAS_COMPUTE_32F && scaleType == CUDA_R_32F, "a matmul must compute and scale in f32");
  *matmulDesc = operations.add();
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasLtMatmulDescDestroy(cublasLtMatmulDesc_t matmulDesc) {
  operations.remove(matmulDesc);
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasLtMatmulDescSetAttribute(cublasLtMatmulDesc_t matmulDesc, cublasLtMatmulDescAttributes_t attr,
                                              const void* buf, size_t sizeInBytes) {
  Operation& operation = *operations.at(matmulDesc);
  if (attr == CUBLASLT_MATMUL_DESC_TRANSA) return set(operation.trans_a, buf, sizeInBytes);
  if (attr == CUBLASLT_MATMUL_DESC_TRANSB) return set(operation.trans_b, buf, sizeInBytes);
  violation("matmul attribute {} is not emulated", static_cast<int>(attr));
}

cublasStatus_t cublasLtMatrixLayoutCreate(cublasLtMatrixLayout_t* matLayout, cudaDataType type, uint64_t rows,
                                          uint64_t cols, int64_t ld) {
  require(type == CUDA_R_32F || type == CUDA_R_16BF, "matrix type {} is not emulated", static_cast<int>(type));
  *matLayout = layouts.add({type == CUDA_R_32F ? Element::kF32 : Element::kBf16, static_cast<int64_t>(rows),
                            static_cast<int64_t>(cols), ld});
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasLtMatrixLayoutDestroy(cublasLtMatrixLayout_t matLayout) {
  layouts.remove(matLayout);
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasLtMatrixLayoutSetAttribute(cublasLtMatrixLayout_t matLayout, cublasLtMatrixLayoutAttribute_t attr,
                                                const void* buf, size_t sizeInBytes) {
  Layout& layout = *layouts.at(matLayout);
  if (attr == CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT) return set(layout.batches, buf, sizeInBytes);
  if (attr == CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET) return set(layout.batch_stride, buf, sizeInBytes);
  violation("layout attribute {} is not emulated", static_cast<int>(attr));
}

cublasStatus_t cublasLtMatmulPreferenceCreate(cublasLtMatmulPreference_t* pref) {
  *pref = preferences.add();
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasLtMatmulPreferenceDestroy(cublasLtMatmulPreference_t pref) {
  preferences.remove(pref);
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasLtMatmulPreferenceSetAttribute(cublasLtMatmulPreference_t pref,
                                                    cublasLtMatmulPreferenceAttributes_t attr, const void* buf,
                                                    size_t sizeInBytes) {
  Preference& preference = *preferences.at(pref);
  if (attr == CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES) return set(preference.workspace_bytes, buf, sizeInBytes);
  if (attr == CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK) return set(preference.reductions, buf, sizeInBytes);
  require(attr >= CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES && attr <= CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES,
          "preference {} is not emulated", static_cast<int>(attr));
  return set(preference.alignments[attr - CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES], buf, sizeInBytes);
}

cublasStatus_t cublasLtMatmulAlgoGetHeuristic(cublasLtHandle_t lightHandle, cublasLtMatmulDesc_t operationDesc,
                                              cublasLtMatrixLayout_t Adesc, cublasLtMatrixLayout_t Bdesc,
                                              cublasLtMatrixLayout_t Cdesc, cublasLtMatrixLayout_t Ddesc,
                                              cublasLtMatmulPreference_t preference, int requestedAlgoCount,
                                              cublasLtMatmulHeuristicResult_t* heuristicResultsArray,
                                              int* returnAlgoCount) {
  libraries.at(lightHandle);
  require(requestedAlgoCount > 0, "the heuristic is asked for no algorithm");
  const Algorithm algorithm{checked_problem(operationDesc, Adesc, Bdesc, Cdesc, Ddesc), *preferences.at(preference)};
  for (const uint32_t alignment : algorithm.preference.alignments) {
    require(std::has_single_bit(alignment), "an alignment of {} bytes is stated to the heuristic", alignment);
  }
  ++counts.heuristics;
  const uint64_t key = algorithms.size() + 1;
  algorithms.emplace(key, algorithm);
  *heuristicResultsArray = {.algo = {{key}}, .workspaceSize = algorithm.preference.workspace_bytes};
  *returnAlgoCount = 1;
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasLtMatmulAlgoCheck(cublasLtHandle_t lightHandle, cublasLtMatmulDesc_t operationDesc,
                                       cublasLtMatrixLayout_t Adesc, cublasLtMatrixLayout_t Bdesc,
                                       cublasLtMatrixLayout_t Cdesc, cublasLtMatrixLayout_t Ddesc,
                                       const cublasLtMatmulAlgo_t* algo, cublasLtMatmulHeuristicResult_t* result) {
  libraries.at(lightHandle);
  const Problem problem = checked_problem(operationDesc, Adesc, Bdesc, Cdesc, Ddesc);
  const auto found = algorithms.find(algo == nullptr ? 0 : algo->data[0]);
  require(found != algorithms.end(), "an algorithm to check did not come from the heuristic");
  if (!can_run(found->second.problem, problem)) return CUBLAS_STATUS_NOT_SUPPORTED;
  found->second.checked = problem;
  result->workspaceSize = found->second.preference.workspace_bytes;
  result->state = CUBLAS_STATUS_SUCCESS;
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasLtMatmul(cublasLtHandle_t lightHandle, cublasLtMatmulDesc_t computeDesc, const void* alpha,
                              const void* A, cublasLtMatrixLayout_t Adesc, const void* B, cublasLtMatrixLayout_t Bdesc,
                              const void* beta, const void* C, cublasLtMatrixLayout_t Cdesc, void* D,
                              cublasLtMatrixLayout_t Ddesc, const cublasLtMatmulAlgo_t* algo, void* workspace,
                              size_t workspaceSizeInBytes, cudaStream_t stream) {
  libraries.at(lightHandle);
  const Problem problem = checked_problem(computeDesc, Adesc, Bdesc, Cdesc, Ddesc);
  const auto found = algorithms.find(algo == nullptr ? 0 : algo->data[0]);
  require(found != algorithms.end() && (found->second.problem == problem || found->second.checked == problem),
          "a matmul's algorithm was neither made nor checked for its layouts");
  const Preference& promised = found->second.preference;
  const float matmul_scale = *static_cast<const float*>(alpha);
  const float c_scale = *static_cast<const float*>(beta);
  check_matrix(A, problem.a, promised.alignments[0], "a matmul's A");
  check_matrix(B, problem.b, promised.alignments[1], "a matmul's B");
  if (c_scale != 0 || C != nullptr) check_matrix(C, problem.c, promised.alignments[2], "a matmul's C");
  check_matrix(D, problem.d, promised.alignments[3], "a matmul's D");
  require(D != A && D != B && (D != C || problem.c == problem.d), "a matmul overwrites its input");
  require(workspaceSizeInBytes >= promised.workspace_bytes && aligned(workspace, 256),
          "a matmul's workspace must have {} bytes on a 256-byte boundary", promised.workspace_bytes);
  require_device(workspace, workspaceSizeInBytes, "a matmul's workspace");
  ++counts.matmuls;
  enqueue(stream, [=] {
    std::fill_n(static_cast<uint8_t*>(workspace), std::min(workspaceSizeInBytes, kScribbledBytes), kNanByte);
    for (int64_t batch = 0; batch < problem.d.batches; ++batch) {
      multiply(problem, batch, matmul_scale, A, B, c_scale, C, D);
    }
    const int64_t last = (problem.d.columns - 1) * problem.d.leading + problem.d.rows - 1;
    if (has_fault("cublaslt")) store(problem.d.type, D, last, -load(problem.d.type, D, last));
  });
  return CUBLAS_STATUS_SUCCESS;
}
