#pragma once

#include "tools/analyze/depth/analyze.h"
#include "tools/analyze/depth/findings.h"
#include "tools/analyze/results_folder.h"

namespace cinch::tools::depth {

// Where the findings go.
class FindingsFolder : public ResultsFolder {
 public:
  FindingsFolder(const AnalyzeRequest& request, std::optional<int64_t> step);

  // Call it after each analysis. The first call removes earlier findings.
  void write(const Findings& findings) const;
};

}  // namespace cinch::tools::depth
