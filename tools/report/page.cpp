#include <string_view>

#include "tools/report/sections.h"

namespace cinch::tools {

#include "report_page.inc"

}  // namespace cinch::tools
