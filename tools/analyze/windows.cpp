#include "tools/analyze/windows.h"

#include "core/random.h"
#include "core/text.h"
#include "tools/eval/token_sources.h"

namespace cinch::tools {

parallel::TokenBatch batch_of(const io::Samples& samples) {
  const auto copy = [](std::span<const int32_t> values) { return std::vector(values.begin(), values.end()); };
  return {copy(samples.tokens()), copy(samples.targets()), copy(samples.positions())};
}

Windows::Windows(const inference::Inference& model, const AnalyzeRequest& request) : seed_(request.seed) {
  io::DataSources named;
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

std::vector<int64_t> Windows::starts(Range windows, int64_t length) const {
  const Random random(seed_, "windows");
  std::vector<int64_t> found(windows.size());
  for (int64_t i = 0; i < windows.size(); ++i) {
    found[i] = static_cast<int64_t>(random.bits(windows.begin + i) % (stream_.size() - length));
  }
  return found;
}

parallel::TokenBatch Windows::read(Range windows, int64_t length) const {
  io::DataSettings settings = settings_;
  settings.sequence = length;
  io::Samples samples(settings);
  samples.reset(windows.size());
  int64_t row = 0;
  for (const int64_t start : starts(windows, length)) samples.read(row++, stream_, {start, start + length + 1});
  return batch_of(samples);
}

}  // namespace cinch::tools
