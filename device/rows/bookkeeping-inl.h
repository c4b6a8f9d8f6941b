// The ops of bookkeeping.h. See row-inl.h.

// An item is a token.
template <typename T>
CINCH_ROW void step(const RingRows& op, const Team& team, int64_t t) {
  if (team.lane() != 0) return;
  const int64_t row = *row_of<int32_t>(op.from, t).data;
  *row_of<int32_t>(op.to, t).data = static_cast<int32_t>(row / op.capacity * op.ring + row % op.capacity % op.ring);
}

// There is one item. In f64 the comparison is exact, and so the same everywhere.
template <typename T>
CINCH_ROW void step(const BalanceExperts& op, const Team& team, int64_t /*item*/) {
  if (!(*row_of<float>(op.squared_norm, 0).data < INFINITY)) return;
  const Row<float> loads = row_of<float>(op.loads, 0);
  double total = 0;
  for (int64_t e = 0; e < loads.cols; ++e) total += loads.data[e];
  for (int64_t i = team.lane(); i < op.bias.cols; i += team.lanes()) {
    const double own = static_cast<double>(loads.cols) * loads.data[op.first + i];
    if (own != total) row_of<float>(op.bias, 0).data[i] += own < total ? op.rate : -op.rate;
  }
}
