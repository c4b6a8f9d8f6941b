#pragma once

#include "tools/convert/families.h"
#include "tools/convert/foreign_config.h"

namespace cinch::tools::convert {

// The version of what a config.json of model_type "cinch" holds under "cinch".
inline constexpr int kExportFormat = 4;

// The one that its model_type names, which may be own_family().
const Family& family_in(ForeignConfig& config);

// The `model` section, data.sequence and what an export kept of `data`, for a Hugging Face config.json.
ResolvedSettings from_hugging_face(ForeignConfig& config);

// hf_attention.cpp: each layer's window and RoPE, for a config that has the family's defaults.
void read_windows_and_rope(ForeignConfig& config, const Family& family, ResolvedSettings& out);

}  // namespace cinch::tools::convert
