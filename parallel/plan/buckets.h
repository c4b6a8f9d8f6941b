#pragma once

#include <cstdint>
#include <string>
#include <unordered_map>
#include <vector>

#include "core/parameter.h"
#include "parallel/plan/stage.h"

namespace cinch::parallel {

// A stage's units, as each of its tensor-parallel ranks runs them.
using StageUnits = std::vector<std::vector<model::Unit>>;

// The unit of exchange between ranks: neighbouring weights that the same ranks of a replica hold, end to end.
struct Bucket {
  // A box of a parameter. Offsets count values from the bucket's start.
  struct Piece {
    int parameter = 0;
    Box box;
    int64_t offset = 0;
    int64_t stride = 0;
  };

  // What all its weights have in common.
  struct Kind {
    std::vector<int> holders;       // Ranks within a replica.
    std::vector<int> contributors;  // Those whose gradient is a term of the sum, rather than a copy of one.
    device::DType dtype = device::DType::F32;
    bool of_experts = false;
    bool for_muon = false;
    bool is_frozen = false;  // It has no gradients and no optimizer.

    auto operator<=>(const Kind&) const = default;  // NOLINT(readability-implicit-bool-conversion)
  };

  Kind kind;
  std::vector<Piece> pieces;
  int64_t values = 0;  // With the padding, which is zero and stays so.
};

// The buckets that one rank computes with.
struct Holdings {
  // Buckets that must lie end to end. There are several only where other ranks hold parts of one weight, as with a
  // repeated key/value head.
  struct Span {
    std::vector<int> buckets;
    int64_t values = 0;
  };
  struct Place {
    int span = 0;
    int64_t offset = 0;
  };

  std::vector<Span> spans;
  std::unordered_map<std::string, Place> weights;  // By the name of a weight's first part.
};

// What the ranks of a replica run and hold. Replicas differ only by their expert- and context-parallel ranks.
struct Replica {
  std::vector<StageUnits> units;  // Per stage.
  std::vector<Bucket> buckets;
  std::vector<Holdings> holdings;  // Per rank.
};

// The values at which a bucket is full, for ranks that hold about `held` each.
int64_t bucket_values(int64_t held, const Layout& layout);

// Fills the buckets and holdings of a replica that has its units.
void fill_buckets(Replica& replica, const Arrangement& arrangement, const std::vector<Parameter>& parameters,
                  bool muon);

}  // namespace cinch::parallel
