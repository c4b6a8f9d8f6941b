#pragma once

#include "tools/grow/operation.h"
#include "tools/grow/remapping.h"

// The operations. Each refuses, by an InputError, a model on which it is not well defined. Only gluing reads values.
namespace cinch::tools::grow {

Growth glue(const SourceModel& before, const Operation& operation);
Growth split(const SourceModel& before, const Operation& operation);
Growth append_layers(const SourceModel& before, const Operation& operation);

// Units or heads.
Growth append_channels(const Architecture& before, const Operation& operation);
// `noise` is as in Mapping.
Growth clone_channels(const Architecture& before, const Operation& operation, double noise);
Growth clone_stream(const Architecture& before, const Operation& operation, double noise);

// A growth that has no mappings yet.
Growth start_growth(const Architecture& before, const Operation& operation, const Shape& shape);
// Refuses a plain MLP.
void require_branches(const Architecture& before, const Operation& operation);

}  // namespace cinch::tools::grow
