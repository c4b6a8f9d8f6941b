#include <dnnl.h>
#include <omp.h>

#include <algorithm>
#include <vector>

#include "core/error.h"
#include "device/cpu/kernels.h"
#include "device/cpu/threads.h"

namespace cinch::device::cpu {
namespace {

struct Group {
  int64_t index, first, rows;
};

}  // namespace

void matmul(const Matmul& op) {
  const int64_t depth = op.transpose_a ? op.a.rows : op.a.cols;
  ensure(op.out.rows == (op.transpose_a ? op.a.cols : op.a.rows) &&
             op.out.cols == (op.transpose_b ? op.b.rows : op.b.cols) &&
             depth == (op.transpose_b ? op.b.cols : op.b.rows),
         "the shapes of a matmul agree");
  if (op.transpose_b && !op.transpose_a && op.a.rows <= kFewRows) return few_rows_matmul(op);
  if (op.a.dtype == DType::BF16) return bf16_matmul(op);
  if (panel_matmul_pays(op)) return panel_matmul(op);
  const dnnl_status_t status = dnnl_sgemm(op.transpose_a ? 'T' : 'N', op.transpose_b ? 'T' : 'N', op.out.rows,
                                          op.out.cols, depth, op.scale, row(op.a, 0), op.a.stride, row(op.b, 0),
                                          op.b.stride, op.accumulate ? 1.0F : 0.0F, row(op.out, 0), op.out.stride);
  if (status == dnnl_out_of_memory) throw RunError("out of memory in a matmul");
  ensure(status == dnnl_success, "oneDNN accepts the matmul");
}

// An expert's matmul is too small to split well, so threads take whole groups, the largest first. Only a group that
// would keep the others waiting, by being well over a thread's part of the rows that are left, gets all threads.
void CpuStream::grouped_matmul(const GroupedMatmul& op) {
  constexpr double kMostImbalance = 1.2;
  ensure(op.counts.size() == 0, "counts stay on the device only where the stream takes them");
  std::vector<Group> groups;
  groups.reserve(op.rows.size());
  int64_t rows = 0;
  for (int64_t index = 0; index < std::ssize(op.rows); rows += op.rows[index++]) {
    if (op.rows[index] != 0) groups.push_back({index, rows, op.rows[index]});
  }
  std::ranges::sort(
      groups, [](const Group& a, const Group& b) { return a.rows != b.rows ? a.rows > b.rows : a.index < b.index; });
  const double limit = kMostImbalance / omp_get_max_threads();
  auto next = groups.begin();
  for (; next != groups.end() && static_cast<double>(next->rows) > limit * static_cast<double>(rows); ++next) {
    matmul(op.group(next->index, next->first));
    rows -= next->rows;
  }
  if (next == groups.end()) return;
  // Each matmul runs on one thread, as none starts more within a parallel region. Its bits therefore do not depend
  // on which thread takes it, or when.
  parallel_items(groups.end() - next, [&](int64_t i) { matmul(op.group(next[i].index, next[i].first)); });
}

}  // namespace cinch::device::cpu
