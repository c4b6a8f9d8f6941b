#pragma once

#include <string>
#include <vector>

#include "tools/grow/grow.h"

namespace CLI {
class App;
}

// The commands that work on a checkpoint, as one process.
namespace cinch::launch {

struct ReshardArguments {
  std::string run;
  std::string new_run;
  int ranks = 1;
  std::vector<std::string> overrides;
};

struct GrowArguments {
  tools::grow::GrowRequest request;
  bool json = false;
};

struct InspectArguments {
  std::string run;
  bool json = false;
  bool no_verify = false;
};

void declare_reshard(CLI::App& app, ReshardArguments& arguments);
void declare_grow(CLI::App& app, GrowArguments& arguments);
void declare_inspect(CLI::App& app, InspectArguments& arguments);

// These return the exit status, or throw.
int reshard_command(const ReshardArguments& arguments);
int grow_command(const GrowArguments& arguments);
int inspect_command(const InspectArguments& arguments);

}  // namespace cinch::launch
