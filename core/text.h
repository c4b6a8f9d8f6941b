#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <string_view>

// Numbers and names as people read them.
namespace cinch {

std::string with_commas(int64_t value);                        // 5,242,880,000
std::string counted(int64_t count, std::string_view noun);     // 1 rank, 2 ranks
std::string with_prefix(double value, std::string_view unit);  // 71.3 MFLOP
std::string as_bytes(int64_t bytes);                           // 1.50 GiB
std::string as_duration(double seconds);                       // 3m 05s
std::string with_seconds(double seconds);                      // 1.84 s, 312 us
std::string as_list(std::span<const int64_t> values);          // [48, 32]
std::string one_or_list(std::span<const int64_t> values);      // 48 if all are that
std::string one_or_list(std::span<const std::string> values);
std::string join(std::span<const std::string> parts, std::string_view separator);

// Text from a file, cut short and with control characters escaped, so that it is safe in a message.
std::string printable(std::string_view text);

// A swap of neighbours is one edit.
size_t edit_distance(std::string_view a, std::string_view b);
// The candidate with the fewest edits from `word`.
std::string nearest(std::string_view word, std::span<const std::string> candidates);

}  // namespace cinch
