#pragma once

#include <optional>

#include "core/parameter.h"
#include "io/file/json.h"
#include "model/settings.h"
#include "tools/convert/families.h"

// A model as one of the families, which `transformers` and serving tools load without any code of ours.
namespace cinch::tools::convert {

// The model that an export holds: all families but Granite take its multipliers folded into the weights.
model::ModelSettings as_written(const model::ModelSettings& model, const Family& family);
// What a tensor is then multiplied by.
double folded_factor(const model::ModelSettings& model, const Family& family, Role role);

// Completes a config.json of that family, if there is one that `cinch import` would read as this very model. One that
// `was_imported` is changed only as far as it must be.
std::optional<io::Json> as_family(const model::ModelSettings& model, const Family& family, io::Json config,
                                  bool was_imported);

// The keys that every config.json has.
void describe_sizes(const model::ModelSettings& model, io::Json& config);
// Under each of the names that the config has, or else the first.
void set_any(io::Json& config, const Keys& names, const io::Json& value);

}  // namespace cinch::tools::convert
