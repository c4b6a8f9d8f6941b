#pragma once

#include <cstddef>

// Every allocation has its own pages between guards, and ends as near the upper guard as its alignment allows.
namespace cinch::emulator {

enum class Space { kDevice, kPinned, kShared };

inline constexpr int kNanByte = 0xff;  // Repeated, a NaN in f32 and in bf16.

// Filled with NaN, but from 4 MiB on only at its start.
void* allocate(Space space, size_t bytes);
void release(Space space, void* start);
size_t allocated_bytes(Space space);
// NCCL's buffers, which are only counted.
inline size_t nccl_bytes = 0;

// Whether the range lies within one allocation.
bool lies_in(Space space, const void* start, size_t bytes);
// The same as a contract on device memory, which any empty range meets.
void require_device(const void* start, size_t bytes, const char* what);

// Finds writes that missed the allocation by too little to reach a guard.
void check_margins(const void* start);

// Device memory can be touched only between these two calls. The second checks all margins.
void open_device_memory();
void close_device_memory();

}  // namespace cinch::emulator
