#include "device/residual.h"

namespace cinch::device {
namespace {

Spread spread(const ReadStreams& op) {
  return {"read streams", op.input, (2 * kStreams + 1) * op.input.bytes(), kRoutingNotes};
}

Spread spread(const WriteStreams& op) { return {"write streams", op.output, (2 * kStreams + 2) * op.output.bytes()}; }

Spread spread(const WriteStreamsBackward& op) {
  return {"write streams backward", op.doutput, (kStreams + 1) * op.doutput.bytes()};
}

Spread spread(const ReadStreamsBackward& op) {
  return {"read streams backward", op.dinput, (3 * kStreams + 2) * op.dinput.bytes(), kRoutingNotes, kSmallValues};
}

Spread spread(const MixSources& op) {
  const int64_t sources = op.widths.cols + 1;
  return {"mix sources", op.out, (sources + 1) * op.out.bytes(), sources};
}

Spread spread(const MixSourcesBackward& op) {
  const int64_t sources = op.forward.widths.cols + 1;
  return {"mix sources backward", op.forward.out, (3 * sources + 1) * op.forward.out.bytes(), sources,
          op.forward.query.cols};
}

// An item is a token's key/value head.
Spread spread(const AttendList& op) {
  const Tensor& out = op.attention.out;
  const Tensor rows{nullptr, out.rows * op.attention.heads.keys().size(), op.size, op.size, out.dtype};
  const int64_t pairs = op.list.cols / (2 * op.kv_heads * op.size);
  return {"attend to the list", rows, 2 * pairs * rows.bytes() + 3 * out.bytes(), pairs};
}

Spread spread(const AttendListBackward& op) {
  const Spread forward = spread(op.forward);
  return {"attend to the list backward", forward.rows, 3 * forward.bytes, forward.notes};
}

Spread spread(const Activate& op) { return {"activation", op.x, 2 * op.x.bytes()}; }

Spread spread(const ActivateBackward& op) { return {"activation backward", op.x, 4 * op.x.bytes()}; }

Spread spread(const AddBias& op) { return {"bias", op.x, 2 * op.x.bytes()}; }

Spread spread(const BiasGradient& op) { return {"bias backward", op.dx, op.dx.bytes(), 0, op.dx.cols}; }

// Its vectors are half a head.
Spread spread(const QkNorm& op) {
  return {
      "q/k norm", {nullptr, op.x.rows, op.size / 2, op.size / 2, op.x.dtype}, (op.only_sums ? 1 : 3) * op.x.bytes()};
}

Spread spread(const QkNormBackward& op) {
  const bool only_sums = op.forward.only_sums;
  return {"q/k norm backward", spread(op.forward).rows, (only_sums ? 2 : 3) * op.forward.x.bytes(), 0,
          only_sums ? 0 : op.dq_weight.cols + op.dk_weight.cols};
}

Spread spread(const RingRows& op) { return {"ring rows", Tensor::packed(nullptr, op.to.rows, 1), 2 * op.to.bytes()}; }

Spread spread(const BalanceExperts& op) { return {"balance experts", op.bias, 2 * op.bias.bytes() + op.loads.bytes()}; }

}  // namespace

Spread spread_of(const ResidualOp& op) {
  return std::visit([](const auto& one) { return spread(one); }, op.op);
}

}  // namespace cinch::device
