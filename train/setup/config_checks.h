#pragma once

#include <string>
#include <vector>

#include "io/data/dataset.h"
#include "train/settings.h"

namespace cinch::train {

// Warnings about a run that is valid, but probably not what was meant.
std::vector<std::string> check_configuration(const RunSettings& run, const io::Dataset& data);

}  // namespace cinch::train
