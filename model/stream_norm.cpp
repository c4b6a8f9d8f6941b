#include "model/stream_norm.h"

#include <cmath>

namespace cinch::model {

void add_stream_norm(Unit& unit, int64_t width) {
  if (unit.placement.tensor_rank > 0 && !unit.placement.splits_stream) return;
  std::vector<Ref> written;
  for (const Access kind : {Access::Update, Access::Create}) {
    for (const SliceAccess& access : unit.slices) {
      const Box box{{0, access.rows.size()}, Range{0, width}.shifted(access.cols.begin)};
      if (access.access == kind) written.push_back({Ref::Space::Slice, access.slice, box});
    }
    if (!written.empty()) break;
  }
  const auto scale = static_cast<float>(1 / std::sqrt(width * std::ssize(written)));
  const auto add = [scale](const Pass& pass, device::Tensor sum, device::Tensor packed, device::Tensor x) {
    if (!pass.takes_norms) return;
    pass.stream.copy(packed, x, scale);
    pass.stream.sum_squares(sum, packed);
  };
  const Ref sum{Ref::Space::StreamSums, 0, {{0, 1}, {unit.layer, unit.layer + 1}}};
  const Ref packed = unit.statistics(width, unit.placement.stream_rows().size());
  for (const Ref& x : written) unit.forward.push_back(for_training(phase("stream_norm", add, sum, packed, x)));
}

}  // namespace cinch::model
