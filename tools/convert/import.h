#pragma once

#include <string>

namespace cinch::tools::convert {

struct ImportRequest {
  std::string source;  // A Hugging Face model's folder, or an lm-engine YAML file.
  std::string output;  // A new folder for the first. A new file for the second, or empty.
  int gpus = 0;        // Zero if it is not given.
};

// Works in bounded memory, and lists what it did not carry over. Settings with no file go to standard output.
void import_command(const ImportRequest& request);

}  // namespace cinch::tools::convert
