#include <algorithm>
#include <array>

#include "core/error.h"
#include "io/data/document_index.h"
#include "io/data/record_packing.h"
#include "io/data/token_file.h"
#include "tests/fuzz/fuzz.h"

namespace cinch::fuzz {

namespace {

void pack(const std::filesystem::path& path, int64_t vocab) {
  const io::DataSettings settings{.sequence = 3, .documents = true};
  const io::SourceFiles source{{.paths = {path}}, {{path}}};
  const io::TokenStream stream = io::TokenStream::open({&source, 1}, settings, vocab).front();
  const io::RecordPacking packing(stream, settings);
  ensure(packing.sequences() <= stream.size(), "no packed sequence is empty");
  io::Samples samples(settings);
  samples.reset(1);
  for (int64_t sequence = 0; sequence < packing.sequences(); ++sequence) packing.read(stream, sequence, samples, 0);
}

}  // namespace

// A token file under any of its names, and perhaps an index and a mask beside it.
void tokens(std::string_view input) {
  constexpr std::array kNames{"data.npy", "data.bin", "data.txt"};
  constexpr std::array<int64_t, 3> kVocabularies{256, 50257, 1 << 24};
  const char* name = kNames.at(take_choice(input, kNames.size()));
  const int64_t vocab = kVocabularies.at(take_choice(input, kVocabularies.size()));
  std::vector<std::string> types = io::raw_types();
  types.insert(types.begin(), "");
  const std::string& dtype = types[take_choice(input, static_cast<int>(types.size()))];
  const std::string_view bytes = take_part(input);
  for (const char* beside : {"data.idx", "data.mask"}) {
    if (const std::string_view part = take_part(input); !part.empty()) write_file(beside, part);
  }

  const io::TokenFile file(write_file(name, bytes), {dtype, vocab});
  const io::TokenLayout& layout = file.layout();
  ensure(layout.offset >= 0 && layout.count >= 0 && layout.offset + layout.count * layout.width <= std::ssize(bytes),
         "the tokens lie within their file");
  std::vector<int32_t> ids(file.size());
  file.read(0, ids, vocab);
  ensure(std::all_of(ids.begin(), ids.end(),
                     [&](int32_t id) {
                       return Range{0, vocab}.contains(id);
                     }),
         "ids lie within the vocabulary");
  file.apply_mask(0, ids);
  if (layout.is_indexed) ensure(io::DocumentIndex(file.path(), layout).count() >= 0, "a count is not negative");
  if (file.has_records()) pack(file.path(), vocab);
}

}  // namespace cinch::fuzz
