#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "core/box.h"

namespace cinch {

// The name and shape of a logical tensor: a vector, or an [out, in] matrix.
struct TensorShape {
  std::string name;
  std::vector<int64_t> dims;

  Box whole() const { return {{0, dims.size() == 2 ? dims.front() : 1}, {0, dims.back()}}; }
  bool operator==(const TensorShape&) const = default;
};

// What a tensor does. Parametrizations, analyses, growing and export go by this, never by its name.
enum class Role {
  Embedding,
  Head,
  Query,
  Key,
  Value,
  AttentionOutput,
  DepthKeysValues,  // MoDA's projection.
  MlpGate,          // These three also of an expert.
  MlpUp,
  MlpDown,
  Router,
  Expansion,
  PlainWeight,
  NormWeight,
  PostNormWeight,  // Of a norm after the branch.
  FinalNormWeight,
  MlpGateBias,
  MlpUpBias,
  MlpDownBias,
  PlainBias,
  QueryBias,
  KeyBias,
  ValueBias,
  AttentionOutputBias,
  QueryNormWeight,
  KeyNormWeight,
  RouterBias,   // It has no gradient, and follows the experts' loads instead.
  SourceQuery,  // AttnRes: scores the sources.
  Connection,   // How else a residual design reads and writes its streams or sources.
};

// The matrices that take a branch's input, and those that give its output.
inline bool is_branch_input(Role role) {
  return role == Role::Query || role == Role::Key || role == Role::Value || role == Role::DepthKeysValues ||
         role == Role::MlpGate || role == Role::MlpUp;
}
inline bool is_branch_output(Role role) { return role == Role::AttentionOutput || role == Role::MlpDown; }
inline bool is_output_bias(Role role) { return role == Role::AttentionOutputBias || role == Role::MlpDownBias; }
inline bool is_branch_bias(Role role) {
  return role == Role::QueryBias || role == Role::KeyBias || role == Role::ValueBias || role == Role::MlpGateBias ||
         role == Role::MlpUpBias || is_output_bias(role);
}
inline bool is_qk_norm_weight(Role role) { return role == Role::QueryNormWeight || role == Role::KeyNormWeight; }

enum class Init { Ones, Normal, Uniform };

// Norm weights decay on request.
enum class Decay { Always, OnRequest, Never };

// What a parametrization asks of each optimizer. AdamW and SGD divide the weight decay by their factor, so that the
// shrinkage per step is the same at every shape.
struct Factors {
  double adam = 1;
  double sgd = 1;
  double muon = 1;  // The shape scale under muon_scale = sliding.
  double eps = 1;

  bool operator==(const Factors&) const = default;
};

// Consecutive channels of a Normal matrix that share half of their variance.
struct ChannelGroups {
  int64_t size = 1;
  bool of_rows = true;  // Otherwise a channel is a column.
};

// A trained tensor as the model defines it, whatever part of it a rank holds.
struct Parameter {
  TensorShape shape;
  Init init = Init::Ones;
  double init_scale = 1;  // The value of Ones, the standard deviation of Normal, the bound of Uniform.
  double lr_factor = 1;   // Multiplies the schedule's learning rate.
  Decay decay = Decay::Always;
  double truncate = 0;         // Normal draws again beyond this many standard deviations. Zero for never.
  std::vector<float> pattern;  // If not empty, it takes the place of the ones, row by row.
  Factors factors;             // On top of lr_factor.
  ChannelGroups groups;
  int64_t hidden_matrices = 0;  // How many, of equal size, it stacks by rows. Muon updates these, and no other tensor.
  Role role = Role::Connection;
  int layer = -1;   // -1 outside the layers.
  int expert = -1;  // -1 outside the experts.
};

// Writes the initial values of `box`, row by row. Each depends on the seed, the name and its index alone.
void initial_values(const Parameter& parameter, uint64_t seed, const Box& box, std::span<float> values);

}  // namespace cinch
