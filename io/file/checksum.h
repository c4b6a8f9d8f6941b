#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <string>

namespace cinch::io {

// XXH3, 64 bits. Passing one result as the next seed chains several pieces.
uint64_t checksum(std::span<const std::byte> bytes, uint64_t seed = 0);

// Sixteen hexadecimal digits, as checksums are stored.
std::string hexadecimal(uint64_t value);

}  // namespace cinch::io
