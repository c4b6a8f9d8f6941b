#pragma once

#include <cstdint>

#include "device/muon.h"
#include "device/tensor.h"

namespace cinch::device {

// All that models and plans need to know of a kind of device.
struct Traits {
  bool is_gpu = false;

  // cuDNN's attention and the tensor cores take bf16 rows of a multiple of 16 bytes.
  int64_t bf16_multiple = 1;
  // Logits exist for at most this many tokens at a time. Each chunk passes over the head's whole gradient, which a GPU
  // needs more tokens to pay for.
  int64_t loss_chunk = 256;
  bool muon_in_bf16 = false;  // The CPU's shortcut through the Gram matrix needs f32.
  // A GPU has time for all rows while it reads the weights, and cuBLASLt would sum fewer in another order.
  bool decodes_fewer_rows = true;

  int64_t block_values = 1 << 20;  // It bounds the scratch of saving and loading.
  // How many buckets' weights are gathered ahead of their use. NCCL starts its kernels in the order of the calls, so
  // more would hold up the collectives within a pass.
  size_t gathers_ahead = SIZE_MAX;
  bool overlaps_communication = false;  // Otherwise the cores that compute also move the messages.
  bool has_own_adapter = false;         // To the network, rather than one for its node.

  // Kernels work in whole tiles.
  int64_t matmul_tile = 8;
  int64_t head_tile = 1;
  int64_t vocab_tile = 1;
  int64_t expert_streams = 1;              // So many experts' matmuls run at once, where each is a call of its own.
  int64_t largest_fused_head = INT64_MAX;  // In attention's forward pass.
  int64_t least_attention_rows = 1;        // Queries times heads, to give every multiprocessor a tile.
  int idle_launches = 0;                   // For so long the device stands still while the host wakes and queues more.

  int64_t row_stride(int64_t cols, DType dtype) const { return padded_stride(cols, dtype, is_gpu); }
  double muon_flops(int64_t rows, int64_t cols) const { return muon::flops(rows, cols, is_gpu); }
  int64_t muon_scratch_bytes(int64_t rows, int64_t cols, DType dtype) const {
    return muon::scratch_bytes(rows, cols, is_gpu, dtype);
  }
};

inline constexpr Traits kCpuTraits{};
inline constexpr Traits kGpuTraits{.is_gpu = true,
                                   .bf16_multiple = 8,
                                   .loss_chunk = 2048,
                                   .muon_in_bf16 = true,
                                   .decodes_fewer_rows = false,
                                   .block_values = 1 << 24,
                                   .gathers_ahead = 2,
                                   .overlaps_communication = true,
                                   .has_own_adapter = true,
                                   .matmul_tile = 32,
                                   .head_tile = 64,
                                   .vocab_tile = 64,
                                   .expert_streams = 4,
                                   .largest_fused_head = 256,
                                   .least_attention_rows = 132 * 128,
                                   .idle_launches = 8};

inline const Traits& traits_of(bool on_gpu) { return on_gpu ? kGpuTraits : kCpuTraits; }

}  // namespace cinch::device
