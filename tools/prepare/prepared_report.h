#pragma once

#include <string>
#include <vector>

#include "tools/prepare/prepare.h"

namespace cinch::tools {

// The overrides that train on what `cinch data prepare` wrote. `tokenizer` is as the user named it.
std::vector<std::string> settings_to_train(const io::corpus::Preparation& job, const std::string& tokenizer);

// A line for each pair.
std::string prepared_text(const io::corpus::Preparation& job, const io::corpus::Prepared& prepared);
std::string prepared_json(const io::corpus::Preparation& job, const io::corpus::Prepared& prepared,
                          const std::vector<std::string>& settings);

}  // namespace cinch::tools
