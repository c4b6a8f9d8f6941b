#pragma once

#include "tools/grow/operation.h"
#include "tools/grow/remapping.h"

// The operations. Each refuses, by an InputError, a model on which it is not well defined. Only gluing reads values.
namespace cinch::tools::grow {

Growth glue(const Source& before, const Operation& operation);
Growth split(const Source& before, const Operation& operation);
Growth append_layers(const Source& before, const Operation& operation);

// Units or heads.
Growth append_channels(const Blueprint& before, const Operation& operation);
// `noise` is as in Patch.
Growth clone_channels(const Blueprint& before, const Operation& operation, double noise);
Growth clone_stream(const Blueprint& before, const Operation& operation, double noise);

// A growth that has no patches yet.
Growth start_growth(const Blueprint& before, const Operation& operation, const Shape& shape);
// Refuses a plain MLP.
void require_branches(const Blueprint& before, const Operation& operation);

}  // namespace cinch::tools::grow
