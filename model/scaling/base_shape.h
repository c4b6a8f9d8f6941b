#pragma once

#include <string_view>

#include "model/scaling/scaling.h"

// What the parametrizations that follow width and depth share.
namespace cinch::model {

// Where a setting fixes the MLP's or attention's size, the base's does not follow from its width. It is then demanded,
// or keeps the model's proportion to the width.
enum class FixedSizes { Demanded, InProportion };

// All of it is recorded, so that the base stays where it is when a copy of the settings changes the model.
BaseShape read_base(Settings& settings, const ModelSettings& model, const Sizing& sizing, FixedSizes fixed);

// Refuses a model whose branches do not add to one stream as they are.
void require_plain_sums(const Settings& settings, const ModelSettings& model, std::string_view kind);

}  // namespace cinch::model
