#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "tools/grow/remapping.h"

namespace cinch::tools::grow {

struct Operation;

// A growth operator, and how the command line spells it.
struct Operator {
  enum Channels { kNone, kUnits, kHeads, kBoth };

  const char* flag;
  const char* form;  // Of its value. Empty if it takes none.
  Growth (*apply)(const SourceModel& before, const Operation& operation);
  Channels channels;  // Those that it appends or clones.
  const char* help;
};
std::span<const Operator> operators();

// One step of a growth, as it was typed. Its layers are those of the model as the steps before it left it.
struct Operation {
  Operator kind;
  std::string value;

  // The flag and its value, with which every refusal starts.
  std::string name() const;
  [[noreturn]] void refuse(const std::string& problem) const;

  bool names_all() const { return value.substr(0, value.find(':')) == "all"; }
  // For each of `count` layers, whether the value names it.
  std::vector<bool> layers(int64_t count) const;
  // Those that follow the layers, as many as the form asks for.
  std::vector<int64_t> amounts() const;
};

// Each refuses, by an InputError, a model on which it is not well defined. Only gluing reads values.
Growth glue(const SourceModel& before, const Operation& operation);
Growth split(const SourceModel& before, const Operation& operation);
Growth append_layers(const SourceModel& before, const Operation& operation);
Growth append_channels(const SourceModel& before, const Operation& operation);
Growth clone_channels(const SourceModel& before, const Operation& operation);
Growth clone_stream(const SourceModel& before, const Operation& operation);

// Refuses a plain MLP.
void require_branches(const SourceModel& before, const Operation& operation);
// Refuses a q/k norm that covers all of a layer's heads together.
void require_separate_heads(const SourceModel& before, const Operation& operation);

}  // namespace cinch::tools::grow
