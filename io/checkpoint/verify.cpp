#include "io/checkpoint/verify.h"

#include "core/text.h"
#include "io/checkpoint/checkpoint.h"
#include "io/file/transient_error.h"

namespace cinch::io {
namespace {

std::optional<std::string> damage_in(const std::function<void()>& read) {
  try {
    read();
    return std::nullopt;
  } catch (const TransientIoError&) {
    throw;
  } catch (const Error& error) {
    return error.what();
  }
}

}  // namespace

void verify_pieces(const fs::path& checkpoint, std::span<const StoredBox> pieces,
                   const std::function<void(const std::string&)>& damaged,
                   const std::function<void(const StoredBox&)>& done) {
  std::map<std::string, std::vector<const StoredBox*>> by_file;
  for (const StoredBox& piece : pieces) by_file[piece.file].push_back(&piece);
  std::vector<float> buffer;
  for (const auto& [file, held] : by_file) {
    const fs::path path = checkpoint / file;
    std::optional<ShardReader> shard;
    if (const auto cause = damage_in([&] { shard.emplace(path); })) {
      damaged(fmt::format("{} (it held {})", *cause, counted(std::ssize(held), "piece")));
    }
    for (const StoredBox* piece : held) {
      if (const auto cause = shard ? damage_in([&] { shard->read_into(*piece, buffer); }) : std::nullopt) {
        damaged(*cause);
      }
      done(*piece);
    }
  }
}

}  // namespace cinch::io
