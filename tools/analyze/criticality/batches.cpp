#include "tools/analyze/criticality/batches.h"

#include "core/random.h"
#include "tools/analyze/windows.h"
#include "tools/eval/token_sources.h"
#include "train/setup/run_tokenizer.h"

namespace cinch::tools::criticality {

Batches::Batches(const train::RunSettings& run, const std::vector<std::string>& files, const Stack::Shape& shape,
                 uint64_t seed)
    : settings_(run.data), windows_(shape.windows), vocab_(run.model.vocab), seed_(seed) {
  if (!files.empty()) settings_.train.clear();
  for (const std::string& file : files) settings_.train.push_back({.paths = {expand_home(file)}});
  settings_.sequence = shape.length;
  settings_.valid.clear();
  settings_.split = 0;
  settings_.cuts_records = true;  // Padding would count in the statistics.
  settings_.valid_documents = false;
  settings_.documents = settings_.documents && !settings_.train.empty();
  if (settings_.train.empty()) return;
  if (settings_.documents && !settings_.eos) {
    settings_.eos = train::end_of_document(settings_, train::open_tokenizer(run, false).tokenizer);
  }
  dataset_.emplace(settings_, vocab_, seed);
  name_ = names_of(settings_.train);
}

parallel::TokenBatch Batches::read(int64_t index) const {
  if (!dataset_) {
    const Random random = Random(seed_, "tokens").fork(index);
    parallel::TokenBatch batch{std::vector<int32_t>(windows_ * settings_.sequence)};
    for (size_t i = 0; i < batch.tokens.size(); ++i) batch.tokens[i] = static_cast<int32_t>(random.bits(i) % vocab_);
    return batch;
  }
  io::Samples samples(settings_);
  samples.reset(windows_);
  for (int64_t row = 0; row < windows_; ++row) dataset_->read(index * windows_ + row, samples, row);
  return batch_of(samples);
}

}  // namespace cinch::tools::criticality
