#include "io/file/checksum.h"

#include <fmt/core.h>
#include <xxhash.h>

namespace cinch::io {

uint64_t checksum(std::span<const std::byte> bytes, uint64_t seed) {
  return XXH3_64bits_withSeed(bytes.data(), bytes.size(), seed);
}

std::string hexadecimal(uint64_t value) { return fmt::format("{:016x}", value); }

}  // namespace cinch::io
