#include "train/setup/tokenizer_fit.h"

#include <algorithm>

#include "core/error.h"
#include "core/text.h"

namespace cinch::train {
namespace {

constexpr int64_t kWindow = 1 << 14;
constexpr int64_t kWindows = 1 << 10;

std::string file_at(const io::TokenStream& stream, int64_t position) {
  return stream.slice({position, position + 1}).file_ranges().front().file->path().string();
}

void check_turns(std::span<const io::TokenStream> streams, const io::DataSettings& settings,
                 const io::Tokenizer& tokenizer) {
  const bool finds_documents = (settings.documents || settings.valid_documents) && !settings.cuts_at_eos;
  if (!finds_documents || !settings.eos || !tokenizer.ends_turns(*settings.eos)) return;
  for (const io::TokenStream& stream : streams) {
    for (const io::TokenStream::FileRange& piece : stream.file_ranges()) {
      if (piece.file->layout().is_indexed) continue;
      throw InputError(
          "{} has no index of its documents, and data.eos = {} ({}) ends each turn of a chat, so an answer would be "
          "cut off from its question. Make the file with `cinch data prepare`, set data.eos to an id that ends "
          "only documents, or if it holds no chats, set data.boundaries=eos",
          piece.file->path().string(), *settings.eos, printable(tokenizer.name_of(*settings.eos)));
    }
  }
}

}  // namespace

void check_tokenizer_fits(std::span<const io::TokenStream> streams, const io::DataSettings& settings,
                          const io::Tokenizer& tokenizer, std::string_view option) {
  check_turns(streams, settings, tokenizer);
  std::vector<int32_t> ids;
  for (const io::TokenStream& stream : streams) {
    const int64_t windows =
        std::min(ceil_div(stream.size(), kWindow), std::max<int64_t>(2, kWindows / std::ssize(streams)));
    for (int64_t window = 0; window < windows; ++window) {
      const Range part = shard(stream.size(), windows, window);
      ids.resize(std::min(kWindow, part.size()));
      stream.read(part.begin, ids);
      for (int64_t at = 0; at < std::ssize(ids); ++at) {
        const int32_t id = ids[at] < 0 ? ~ids[at] : ids[at];
        if (id < tokenizer.size() || id == settings.eos || id == settings.pad) continue;
        throw InputError(
            "{0} holds the id {1}, but the tokenizer has only {2}; name the one that made the file with {3}, or if "
            "that id ends documents or pads them, set data.eos={1} or data.pad={1}",
            file_at(stream, part.begin + at), id, counted(tokenizer.size(), "id"), option);
      }
    }
  }
}

void check_tokenizer_fits(const io::Dataset& data, const io::DataSettings& settings, const io::Tokenizer& tokenizer) {
  if (settings.tokenizer.empty()) return;
  io::DataSettings training = settings;
  training.valid_documents = false;
  check_tokenizer_fits(data.sources(), training, tokenizer, "data.tokenizer");
  check_tokenizer_fits(data.valid().parts(), settings, tokenizer, "data.tokenizer");
}

}  // namespace cinch::train
