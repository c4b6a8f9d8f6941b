#include "tools/eval/token_sources.h"

#include "core/text.h"
#include "core/transformed.h"
#include "io/data/dataset.h"
#include "train/setup/run_data.h"
#include "train/setup/tokenizer_fit.h"

namespace cinch::tools {
namespace {

// The checkpoint to compare the held-out data with, on rank 0. An override of data.split asks for other data.
const io::Manifest* reference_of(const inference::Inference& model) {
  const bool is_own = model.settings().data.split == model.stored().data().split;
  return is_own && model.world().rank() == 0 ? model.stored().manifest() : nullptr;
}

// The cut depends on the length of a sequence, which must be that of training, or trained tokens could be scored.
std::vector<io::TokenStream> split_off(const inference::Inference& model, io::DataSettings settings) {
  settings.sequence = model.stored().sequence();
  settings.valid_documents = false;
  settings.cuts_records = true;  // Only the tokens are wanted.
  const io::Dataset data(settings, model.settings().model.vocab, 0);
  if (const io::Manifest* manifest = reference_of(model)) train::check_same_training(data, *manifest);
  return {data.valid().parts().begin(), data.valid().parts().end()};
}

std::vector<io::TokenStream> open_valid(const inference::Inference& model, const io::DataSettings& settings) {
  return io::naming("data.valid", [&] {
    return io::TokenStream::open(io::find_valid_files(settings), settings, model.settings().model.vocab);
  });
}

std::vector<io::TokenStream> open_held_out(const inference::Inference& model, const io::DataSettings& settings) {
  const bool is_split = settings.valid.empty();
  try {
    std::vector<io::TokenStream> streams = is_split ? split_off(model, settings) : open_valid(model, settings);
    if (const io::Manifest* manifest = reference_of(model)) train::check_same_held_out(streams, *manifest);
    return streams;
  } catch (const InputError& error) {
    throw InputError("{}\nIf the run's data has moved, add {}=PATH; or name other token files after the run.",
                     error.what(), is_split ? "data.train" : "data.valid");
  }
}

void refuse_text(const io::TokenStream& stream) {
  for (const io::TokenStream::FileRange& range : stream.file_ranges()) {
    if (!range.file->layout().is_text) continue;
    throw InputError(
        "{} is text, but the model's tokens are not known to be bytes; tokenize it with `cinch data prepare`, or if "
        "they are, pass --tokenizer bytes",
        range.file->path().string());
  }
}

}  // namespace

std::string names_of(const io::DataSources& sources) { return join(transformed(sources, &io::DataSource::name), ", "); }

std::optional<io::Tokenizer> tokenizer_of(const inference::Inference& model, const std::vector<std::string>& overrides,
                                          const std::filesystem::path& named, bool is_needed) {
  if (train::with({}, overrides).find("data.tokenizer") != nullptr) {
    throw InputError("command line: data.tokenizer is for training; name a tokenizer with --tokenizer");
  }
  if (!is_needed && named.empty() && !model.stored().has_tokenizer()) return std::nullopt;
  return model.stored().tokenizer(named);
}

TokenSources::TokenSources(const inference::Inference& model, const io::DataSources& named,
                           const std::optional<io::Tokenizer>& tokenizer)
    : settings(model.settings().data),
      tokens(model.stored().tokens(tokenizer.value_or(io::Tokenizer()), settings)),
      is_split(named.empty() && settings.valid.empty()) {
  settings.eos = tokens.eos;
  // The run's own held-out data is cut as it was for validation.
  if (!named.empty()) settings.sequence = tokens.context;
  if (is_split && (settings.split == 0 || settings.train.empty())) {
    throw InputError("the model has no held-out data; name token files after the run, or for cinch eval a --task");
  }
  const int64_t vocab = model.settings().model.vocab;
  sources = is_split ? settings.train : named.empty() ? settings.valid : named;
  if (named.empty()) {
    if (const io::Manifest* manifest = model.stored().manifest()) train::keep_data_rules(settings, *manifest);
    streams = open_held_out(model, settings);
  } else {
    settings.valid = named;
    const std::vector<io::SourceFiles> files = io::find_valid_files(settings);
    streams = io::TokenStream::open(files, settings, vocab);
    left_out = io::left_out_of(files);
  }
  // With no tokenizer, text is believed of the run's own data, and of a vocabulary too small to take --tokenizer bytes.
  if (tokenizer ? tokenizer->is_bytes() : named.empty() || vocab < io::Tokenizer().size()) return;
  for (const io::TokenStream& stream : streams) refuse_text(stream);
}

void TokenSources::check_tokenizer(const std::optional<io::Tokenizer>& tokenizer, bool is_named) const {
  if (!tokenizer || (tokenizer->is_bytes() && !is_named)) return;
  train::check_tokenizer_fits(streams, settings, *tokenizer, "--tokenizer");
}

}  // namespace cinch::tools
