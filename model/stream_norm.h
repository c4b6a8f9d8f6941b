#pragma once

#include "model/unit.h"

namespace cinch::model {

// Ends the last unit of a layer of this width. In a pass that takes norms, it adds each token's mean square of what the
// unit has written to Space::StreamSums: of the stream, of all of HC's streams, or of AttnRes's newest source.
void add_stream_norm(Unit& unit, int64_t width);

}  // namespace cinch::model
