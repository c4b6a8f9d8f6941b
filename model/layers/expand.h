#pragma once

#include <string>

#include "model/settings.h"
#include "model/unit.h"

namespace cinch::model {

// Widens the stream from `from` to `to` coordinates in the way `how`, which is not carry-forward: that takes no unit.
// A projection's weight is called `weight_name`, and every rank of a tensor group computes all of it.
void add_expansion(Unit& unit, const Scaling& scaling, Expand how, const std::string& weight_name, int64_t from,
                   int64_t to);

}  // namespace cinch::model
