#pragma once

#include "tools/convert/foreign_config.h"

namespace cinch::tools::convert {

// The version of what a config.json of model_type "cinch" holds under "cinch".
inline constexpr int kExportFormat = 2;

// The max_position_embeddings of a config.json of this model_type that has none.
int64_t default_context(const std::string& model_type);

// The `model` section, data.sequence and what an export kept of `data`, for a Hugging Face config.json.
ResolvedSettings from_hugging_face(ForeignConfig& config);

}  // namespace cinch::tools::convert
