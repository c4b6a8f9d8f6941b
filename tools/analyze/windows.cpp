#include "tools/analyze/windows.h"

#include "core/random.h"
#include "core/text.h"
#include "inference/inference.h"
#include "tools/eval/token_sources.h"

namespace cinch::tools::depth {

Windows::Windows(const inference::Inference& model, const AnalyzeRequest& request) : seed_(request.seed) {
  io::Sources named;
  named.reserve(request.sources.size());
  for (const std::string& name : request.sources) named.push_back({.paths = {expand_home(name)}});
  const std::optional<io::Tokenizer> tokenizer = tokenizer_of(model, request.overrides, request.tokenizer, false);
  const TokenSources data(model, named, tokenizer);
  data.check_tokenizer(tokenizer, !request.tokenizer.empty());
  settings_ = data.settings;
  name_ = (data.is_split ? "the end of " : "") + names_of(data.sources);
  stream_ = io::joined(data.streams);
  if (stream_.size() < 3) {
    throw InputError("{} holds {}, and a window needs 3; name more data", name_, counted(stream_.size(), "token"));
  }
}

std::vector<int64_t> Windows::starts(int64_t count, int64_t length) const {
  const Random random(seed_, "windows");
  std::vector<int64_t> found(count);
  for (int64_t i = 0; i < count; ++i) found[i] = static_cast<int64_t>(random.bits(i) % (stream_.size() - length));
  return found;
}

Passage Windows::read(int64_t start, int64_t length) {
  if (!sample_ || settings_.sequence != length) {
    settings_.sequence = length;
    sample_.emplace(settings_);
  }
  sample_->reset(1);
  sample_->read(0, stream_, {start, start + length + 1});
  return {sample_->tokens(), sample_->targets(), sample_->positions()};
}

}  // namespace cinch::tools::depth
