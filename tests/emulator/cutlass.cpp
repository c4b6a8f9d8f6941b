// CUTLASS's grouped matmul. It reads its table when it runs, and demands what the real kernels take on trust.
#include <algorithm>
#include <array>
#include <cstring>
#include <numeric>
#include <vector>

#include "device/cuda/grouped_gemm.h"
#include "tests/emulator/contract.h"
#include "tests/emulator/counts.h"
#include "tests/emulator/elements.h"
#include "tests/emulator/faults.h"
#include "tests/emulator/launch.h"
#include "tests/emulator/memory.h"
#include "tests/emulator/streams.h"

namespace cinch::emulator {
namespace {

using device::cuda::GroupedForm;
using device::cuda::GroupedGemm;
using device::cuda::GroupMatrices;

// Row-major, as it is stored.
struct GroupMatrix {
  GroupMatrix(const GroupMatrices& all, int group, int64_t row_count, int64_t col_count, Element element)
      : start(static_cast<std::byte*>(all.addresses[group])),
        stride(all.strides[group]),
        rows(row_count),
        cols(col_count),
        type(element) {
    require(aligned(start, 16) && stride * size_of(type) % 16 == 0 && cols * size_of(type) % 16 == 0 && stride >= cols,
            "a group's matrix has rows that do not start and end on 16 bytes");
    require_device(start, bytes(), "a group's matrix");
  }

  int64_t bytes() const { return ((rows - 1) * stride + cols) * size_of(type); }
  bool overlaps(const GroupMatrix& other) const {
    return start < other.start + other.bytes() && other.start < start + bytes();
  }

  std::vector<float> packed(bool transposed) const {
    std::vector<float> values(rows * cols);
    for (int64_t r = 0; r < rows; ++r) {
      for (int64_t c = 0; c < cols; ++c)
        values[transposed ? c * rows + r : r * cols + c] = load(type, start, r * stride + c);
    }
    return values;
  }

  std::byte* start;
  int64_t stride, rows, cols;
  Element type;
};

// Returns where it wrote.
GroupMatrix multiply_group(const GroupedGemm& gemm, int group) {
  const auto [m, n, k] = gemm.table.sizes[group];
  const bool accumulates = gemm.form == GroupedForm::WeightGradient;
  const bool is_forward = gemm.form == GroupedForm::Forward;
  require(k > 0, "a group has a result, but K = {}", k);
  const GroupMatrix a(gemm.table.a, group, accumulates ? k : m, accumulates ? m : k, Element::kBf16);
  const GroupMatrix b(gemm.table.b, group, is_forward ? n : k, is_forward ? k : n, Element::kBf16);
  const GroupMatrix out(gemm.table.out, group, m, n, accumulates ? Element::kF32 : Element::kBf16);
  require(!out.overlaps(a) && !out.overlaps(b), "a grouped matmul overwrites its input");
  const std::vector<float> left = a.packed(accumulates);
  const std::vector<float> right = b.packed(!is_forward);
  for (int64_t i = 0; i < m; ++i) {
    for (int64_t j = 0; j < n; ++j) {
      const float sum = std::inner_product(left.data() + i * k, left.data() + (i + 1) * k, right.data() + j * k, 0.0F);
      const int64_t at = i * out.stride + j;
      store(out.type, out.start, at, gemm.scale * sum + (accumulates ? load(out.type, out.start, at) : 0));
    }
  }
  return out;
}

void multiply_groups(const GroupedGemm& gemm) {
  std::memset(gemm.workspace, kNanByte, device::cuda::kGroupedWorkspaceBytes);
  std::vector<GroupMatrix> results;
  for (int group = 0; group < gemm.groups; ++group) {
    const auto [m, n, k] = gemm.table.sizes[group];
    require(std::min({m, n, k}) >= 0, "a group has the size {} x {} x {}", m, n, k);
    if (m == 0 || n == 0) continue;
    if (group == 1 && gemm.form == GroupedForm::WeightGradient && has_fault("cutlass")) continue;
    const GroupMatrix out = multiply_group(gemm, group);
    require(std::ranges::none_of(results, [&](const GroupMatrix& other) { return out.overlaps(other); }),
            "two groups write the same values");
    results.push_back(out);
  }
}

void enqueue_groups(const GroupedGemm& gemm, cudaStream_t stream) {
  require(gemm.groups > 0 && gemm.multiprocessors > 0, "a grouped matmul needs a group and a multiprocessor");
  require_device(gemm.table.sizes, gemm.groups * sizeof *gemm.table.sizes, "the groups' sizes");
  for (const GroupMatrices& all : {gemm.table.out, gemm.table.a, gemm.table.b}) {
    require_device(all.addresses, gemm.groups * sizeof(void*), "the groups' addresses");
    require_device(all.strides, gemm.groups * sizeof(int64_t), "the groups' strides");
  }
  require(aligned(gemm.workspace, 256), "a grouped matmul's workspace must be on a 256-byte boundary");
  require_device(gemm.workspace, device::cuda::kGroupedWorkspaceBytes, "a grouped matmul's workspace");
  static const std::array<char, 3> kKernels{};
  load_kernel(&kKernels.at(static_cast<size_t>(gemm.form)));
  ++counts.grouped_matmuls;
  enqueue(stream, [gemm] { multiply_groups(gemm); });
}

}  // namespace
}  // namespace cinch::emulator

cinch::device::cuda::GroupedKernel cinch::device::cuda::grouped_kernel_for(int /*sm*/) {
  return emulator::setting("CINCH_EMULATED_CUTLASS", 1) == 0 ? nullptr : emulator::enqueue_groups;
}
