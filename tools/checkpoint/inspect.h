#pragma once

#include <optional>
#include <string>
#include <vector>

#include "io/checkpoint/manifest.h"
#include "io/file/files.h"

namespace cinch::tools {

struct InspectRequest {
  std::string run;  // For its newest checkpoint, or one checkpoint.
  bool json = false;
  bool no_verify = false;
};

// Prints the listing. Damage is then an InputError.
void inspect_command(const InspectRequest& request);

struct Inspection {
  io::fs::path checkpoint;
  std::vector<io::fs::path> others;      // Of the same run, oldest first.
  std::optional<io::Manifest> manifest;  // Unless it is damaged.
  std::vector<std::string> states;
  bool verified = false;            // Whether the shards were read.
  std::vector<std::string> damage;  // All that was found.
};

// A layer's experts share their lines in the text, and not in the JSON.
std::string inspection_text(const Inspection& inspection);
std::string inspection_json(const Inspection& inspection);

}  // namespace cinch::tools
