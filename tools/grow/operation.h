#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <vector>

namespace cinch::tools::grow {

enum class Kind {
  Glue,
  Split,
  AppendLayers,
  AppendUnits,
  AppendHeads,
  CloneChannels,
  CloneUnits,
  CloneHeads,
  CloneStream
};

// How the command line spells one.
struct Spelling {
  Kind kind;
  const char* flag;
  const char* form;  // Of its value. Empty if it takes none.
  const char* help;
};
std::span<const Spelling> spellings();

// One step of a growth, as it was typed. Its layers are those of the model as the steps before it left it.
struct Operation {
  Kind kind = Kind::Glue;
  std::string value;

  // Throws an InputError that starts with the flag and its value.
  [[noreturn]] void refuse(const std::string& problem) const;

  bool names_all() const;
  // For each of `count` layers, whether the value names it.
  std::vector<bool> layers(int64_t count) const;
  // Those that follow the layers, as many as the form asks for.
  std::vector<int64_t> amounts() const;
};

}  // namespace cinch::tools::grow
