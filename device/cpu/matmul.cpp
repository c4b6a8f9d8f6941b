#include <dnnl.h>

#include "core/error.h"
#include "device/cpu/kernels.h"

namespace cinch::device::cpu {

void matmul(const Matmul& op) {
  const int64_t depth = op.transpose_a ? op.a.rows : op.a.cols;
  ensure(op.out.rows == (op.transpose_a ? op.a.cols : op.a.rows) &&
             op.out.cols == (op.transpose_b ? op.b.rows : op.b.cols) &&
             depth == (op.transpose_b ? op.b.cols : op.b.rows),
         "the shapes of a product agree");
  const dnnl_status_t status = dnnl_sgemm(op.transpose_a ? 'T' : 'N', op.transpose_b ? 'T' : 'N', op.out.rows,
                                          op.out.cols, depth, op.scale, row(op.a, 0), op.a.stride, row(op.b, 0),
                                          op.b.stride, op.accumulate ? 1.0F : 0.0F, row(op.out, 0), op.out.stride);
  if (status == dnnl_out_of_memory) throw RunError("out of memory in a matrix product");
  ensure(status == dnnl_success, "oneDNN accepts the product");
}

}  // namespace cinch::device::cpu
