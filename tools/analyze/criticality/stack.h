#pragma once

#include <string>
#include <vector>

#include "model/steps.h"

// A model as a list of the things that change its stream.
namespace cinch::tools::criticality {

enum class Kind { Embedding, Expansion, Attention, Mlp, Experts, Linear };
const char* name_of(Kind kind);

struct Row {
  model::Unit unit;
  model::Probes probes;
  Kind kind = Kind::Embedding;
  int64_t from = 0, width = 0;  // The stream's first coordinates that it reads, and writes.
  int64_t channels = 0;         // M, of a residual branch.
  model::Terms before, after;
  double tau = 0;             // The share of the channels up to here, averaged over the kinds of branch.
  double inverse_widths = 0;  // The sum of 1 / width over the layers up to here.

  bool is_branch() const { return channels > 0; }
  // The first of its tensors that has this role, or null.
  const Parameter* find(Role role) const;
  // The matrix whose output is the row's, if it has one.
  const Parameter* last_matrix() const;
};

struct Stack {
  // For batches of `windows` sequences.
  struct Shape {
    int64_t windows = 1;
    int64_t length = 1;
    model::Execution execution;  // In f32, and without recomputation.
  };
  Stack(const model::ModelSettings& settings, const Shape& shape);

  model::ModelSettings model;
  model::Placement placement;
  std::vector<Row> rows;  // The first is the embedding.

  bool is_plain() const { return model.kind == model::Kind::PlainMlp; }
  // K: those of all branches of one kind.
  int64_t channels(Kind kind) const;
};

// A tensor's name with * for the numbers of layers and experts.
std::string group_of(const Parameter& parameter);

std::vector<model::Terms::Term> first_columns(const model::Terms& terms, int64_t width);

}  // namespace cinch::tools::criticality
