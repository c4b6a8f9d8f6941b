#include "tools/checkpoint/reshard.h"

#include "core/error.h"
#include "core/text.h"
#include "parallel/view/view.h"
#include "tools/checkpoint/reshard_settings.h"
#include "tools/checkpoint/rewrite.h"

namespace cinch::tools {

void reshard(const ReshardRequest& request, std::FILE* log) {
  const std::unique_ptr<io::CheckpointReader> checkpoint = open_to_rewrite(request.run, request.new_run);
  const io::Manifest& saved = checkpoint->manifest();
  const std::string folder = checkpoint->folder().string();
  Rewrite rewrite(*checkpoint, resharded_settings(*checkpoint, request.new_run, request.ranks, request.overrides),
                  request.new_run);
  if (rewrite.plan().tensor_shapes() != saved.tensors) {
    throw InputError("cannot load the checkpoint {}: its tensors are not those of its settings", folder);
  }
  const std::string line =
      fmt::format("resharding {} ({}) from {} to {}: {}\n", folder, as_bytes(rewrite.bytes()),
                  counted(saved.ranks, "rank"), request.ranks, parallel::summary(rewrite.plan().layout));
  std::fputs(line.c_str(), log);
  rewrite.write(reader_of(*checkpoint), log);
  rewrite.publish(log);
}

}  // namespace cinch::tools
