#pragma once

#include "model/scaling/scaling.h"

namespace cinch::model {

// The equivalence principle of Roberts, Yaida and Hanin (arXiv 2106.10165, section 9.4): by tensor name, the factors
// with which each tensor of a plain MLP adds an equal part to a tangent kernel of 1, at initialization. They follow
// from the initial scales that `scaling` gives. docs/reference/parametrizations.md derives them.
std::map<std::string, Factors> equivalence_factors(const Settings& settings, ModelSettings model,
                                                   const Scaling& scaling);

}  // namespace cinch::model
