#include "model/layers/cache.h"

#include <algorithm>

#include "device/residual.h"

namespace cinch::model {

using device::Tensor;

int64_t kept_tokens(int64_t cached_tokens, int64_t window) {
  return window == 0 ? cached_tokens : std::min(cached_tokens, round_up(window + kLongestCachedPass, 2));
}

void add_cached_sdpa(Unit& unit, const device::Heads& heads, const Activation& qkv, const Activation& attended,
                     const Ref& log_sums) {
  const int64_t capacity = unit.placement.execution.cached_tokens;
  Execution own = unit.placement.execution;
  own.cached_tokens = kept_tokens(capacity, heads.window);
  const int64_t ring = own.cached_tokens < capacity ? own.cached_tokens : device::kNoRing;
  const Ref fresh = qkv.value.cols({heads.k_cols().begin, heads.v_cols().end});
  const Ref cache =
      unit.table({unit.name + " cache", own.cache_rows(), fresh.width(), {}, own.dtype, Table::Kind::KvCache});
  Ref own_rows = unit.per_token(Ref::Space::CacheRows);
  if (ring != device::kNoRing) {
    own_rows = unit.indices(1);
    unit.forward.push_back(phase(
        "ring_rows",
        [=](const Pass& pass, Tensor to, Tensor from) {
          pass.stream.residual({device::RingRows{to, from, capacity, ring}});
        },
        own_rows, unit.per_token(Ref::Space::CacheRows)));
  }
  unit.forward.push_back(phase(
      "attend_cached",
      [heads, ring](const Pass& pass, Tensor x, Tensor y, Tensor sums, Tensor latest, Tensor all, Tensor positions,
                    Tensor rows) {
        pass.stream.dispatch(all, latest, rows);
        pass.stream.attend({heads, x, y, sums, positions, 0, all, rows, ring});
      },
      qkv.value, attended.value, log_sums, fresh, cache, unit.per_token(Ref::Space::Positions), own_rows));
}

}  // namespace cinch::model
