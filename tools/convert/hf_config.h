#pragma once

#include "tools/convert/foreign_config.h"

namespace cinch::tools::convert {

// The version of what a config.json of model_type "cinch" holds under "cinch".
inline constexpr int kExportFormat = 2;

enum class ModelType { Llama, Mistral, Mixtral, Cinch };

// An architecture that cinch computes, with the defaults of its class in `transformers`.
struct HfFamily {
  ModelType type;
  const char* model_type;
  const char* class_name;
  double norm_eps;
  double rope_theta;
  int64_t kv_heads;  // Zero for one per head.
  int64_t context;
  int64_t window;  // Zero for none.
};

inline constexpr HfFamily kLlama{ModelType::Llama, "llama", "Llama", 1e-6, 1e4, 0, 2048, 0};
inline constexpr HfFamily kMistral{ModelType::Mistral, "mistral", "Mistral", 1e-6, 1e4, 8, 131072, 4096};
inline constexpr HfFamily kMixtral{ModelType::Mixtral, "mixtral", "Mixtral", 1e-5, 1e6, 8, 131072, 0};
inline constexpr HfFamily kCinch{ModelType::Cinch, "cinch", "Cinch", 1e-5, 1e4, 0, 1024, 0};

// The `model` section, data.sequence and what an export kept of `data`, for a Hugging Face config.json.
ResolvedSettings from_hugging_face(ForeignConfig& config);

}  // namespace cinch::tools::convert
