#include <algorithm>

#include "core/error.h"
#include "io/checkpoint/manifest.h"
#include "io/checkpoint/safetensors.h"
#include "io/file/checksum.h"
#include "tests/fuzz/fuzz.h"

namespace cinch::fuzz {

// Mostly the members alone, which then get the checksum that no mutation would find.
void manifest(std::string_view input) {
  const bool seals = take_choice(input, 8) > 0;
  const std::string sum = io::hexadecimal(io::checksum(std::as_bytes(std::span(input))));
  const std::string text = std::string(input) + (seals ? R"(,"manifest_checksum":")" + sum + "\"}\n" : "");
  const io::Manifest found = io::manifest_from_json(text, "manifest.json");
  ensure(io::stored_bytes(found) >= 0 && io::index_pieces(found).size() <= found.pieces.size(), "pieces add up");
  for (const TensorShape& tensor : found.tensors) ensure(!tensor.whole().empty(), "a tensor holds values");
  const io::RunPosition& position = found.position;
  ensure(std::min({position.step, position.updates, position.skipped_in_a_row, position.sequences, position.tokens,
                   found.ranks - 1}) >= 0,
         "counts are not negative");
}

// A whole file, or a header and data, which then get the header's length.
void safetensors(std::string_view input) {
  std::string bytes;
  if (take_choice(input, 4) > 0) {
    const std::string_view header = take_part(input);
    const size_t length = header.size();
    bytes.append(reinterpret_cast<const char*>(&length), sizeof length).append(header);
  }
  const io::SafetensorsReader file(write_file("weights.safetensors", bytes.append(input)));
  const std::vector<TensorShape> tensors{{"matrix", {2, 3}}, {"gain", {4}}};
  file.expect(tensors);
  for (const TensorShape& tensor : tensors) {
    std::vector<float> values(tensor.whole().size());
    file.read(tensor, tensor.whole(), values);
  }
}

}  // namespace cinch::fuzz
