#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include "core/parameter.h"
#include "distributed/communicator.h"
#include "parallel/plan/stage.h"

namespace cinch::parallel {

// A stage's units, as each of its ranks runs them: by expert-parallel rank, and then by tensor-parallel rank.
using StageUnits = std::vector<std::vector<model::Unit>>;

// The sets of ranks that take part in collectives, each listed once.
class Groups {
 public:
  // Its index, or -1 for a single rank, which needs no collective.
  int add(const distributed::Group& group);
  bool contains(int index, int rank) const;
  const std::vector<distributed::Group>& all() const { return groups_; }

 private:
  std::vector<distributed::Group> groups_;
  std::map<distributed::Group, int> indices_;
};

// The boxes that one rank computes with, laid out in its flat buffers of weights and of gradients.
struct LocalShards {
  struct Part {
    Box box;
    int64_t offset = 0;        // In values.
    bool contributes = false;  // Whether this rank's gradient is a term of the sum, rather than a copy of one.
    int64_t stride = 0;
    int64_t end = 0;         // Of its padding.
    bool continues = false;  // It is stacked under another part.
    bool is_wide = false;    // As in model::Weight.
  };

  std::multimap<std::string, Part> parts;  // By parameter name.
  int64_t values = 0;
  int64_t padded_values = 0;  // The size of a flat buffer.

  // The one that these whole rows lie in.
  const Part& part_of(const std::string& name, const Box& box) const;
  // Of whole rows of a held box, with their padding.
  Range extent_of(const std::string& name, const Box& box) const;
};

// Rows of a parameter with one owner. The owner receives their summed gradient, counts it in the norm, updates and
// saves them, and returns them to the other holders. Replicas, tied embeddings and shared key/value heads are all this
// rule.
struct Block {
  int parameter = 0;
  Box box;
  int owner = 0;
  int contributors = -1;  // A group, or -1 if the owner is the only one.
  int holders = -1;       // Likewise.
  bool joins = false;     // It lies right after the block before on all holders, and travels in one message with it.
  int matrix = -1;        // The one of Muon's that it lies in.
};

// A matrix that Muon updates. Its worker iterates on it, and its blocks have their owners in the worker's tensor group.
struct HiddenMatrix {
  int parameter = 0;
  Box box;
  double flops = 0;
  int worker = 0;
};

// One per rank of the first expert group's replicas. The other ranks repeat them.
std::vector<LocalShards> lay_out_weights(const std::vector<Stage>& stages, const std::vector<StageUnits>& units,
                                         const Layout& layout);

// Lists the hidden matrices in the parameters' order, and spreads their FLOPs evenly over the ranks that hold them.
std::vector<HiddenMatrix> assign_workers(const std::vector<Parameter>& parameters,
                                         const std::vector<LocalShards>& local_shards, const Layout& layout,
                                         const device::Traits& traits);

// Cuts every parameter into blocks, and spreads their ownership evenly over the ranks that contribute to them. Those of
// `matrices` follow their workers instead.
std::vector<Block> assign_owners(const std::vector<Parameter>& parameters, const std::vector<LocalShards>& local_shards,
                                 const std::vector<HiddenMatrix>& matrices, const Layout& layout, int64_t block_values,
                                 Groups& groups);

}  // namespace cinch::parallel
