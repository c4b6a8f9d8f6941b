#pragma once

#include <cuda_runtime_api.h>

#include <compare>
#include <cstdint>
#include <memory>
#include <string>

// cuDNN's causal bf16 attention, behind an interface narrow enough to keep its headers in one source file.
namespace cinch::device::cuda {

// Tensors are token-major: element (b, s, h, c) lies at (b * sequence + s) * stride + h * head_size + c.
struct SdpaShape {
  int64_t batch = 0;
  int64_t sequence = 0;
  int64_t query_heads = 0;
  int64_t key_heads = 0;   // Divides query_heads.
  int64_t head_size = 0;   // Padded to a multiple of 8.
  int64_t qkv_stride = 0;  // Of q, k and v. Every stride is a multiple of 8.
  int64_t out_stride = 0;
  int64_t dqkv_stride = 0;  // Zero in forward, as is the next.
  int64_t dout_stride = 0;
  float scale = 1;
  bool backward = false;
  bool deterministic = false;
  // If not zero, the batch is of documents of up to `sequence` tokens, which lie among this many at given offsets.
  // None may be empty, unless the library takes_empty_documents().
  int64_t packed_tokens = 0;
  // If not zero, only so many leading values of each head of v, out and their gradients take part.
  int64_t value_size = 0;
  int64_t window = 0;  // As in Heads.
  // Keys before the first query's own, in a batch of one sequence; if packed, the first document may have any of them.
  int64_t earlier = 0;
  int64_t kv_stride = 0;  // If not zero, k and v have this stride, and their gradients the next.
  int64_t dkv_stride = 0;

  int64_t key_stride() const { return kv_stride > 0 ? kv_stride : qkv_stride; }
  int64_t dkey_stride() const { return dkv_stride > 0 ? dkv_stride : dqkv_stride; }

  auto operator<=>(const SdpaShape&) const = default;  // NOLINT(readability-implicit-bool-conversion): of its flags
};

// Device addresses on 16-byte boundaries. Forward writes `out` and `log_sums`; backward overwrites dq, dk and dv.
struct SdpaTensors {
  void* q = nullptr;
  void* k = nullptr;
  void* v = nullptr;
  void* out = nullptr;
  void* log_sums =
      nullptr;  // f32 [batch, query_heads, sequence], packed: the natural log-sum-exp of the scaled scores.
  void* dq = nullptr;
  void* dk = nullptr;
  void* dv = nullptr;
  void* dout = nullptr;
  // If packed, in i32: the documents' lengths [batch], and where they start and the last ends [batch + 1], in values.
  void* lengths = nullptr;
  void* key_lengths = nullptr;
  void* q_offsets = nullptr;
  void* kv_offsets = nullptr;
  void* out_offsets = nullptr;
  void* dq_offsets = nullptr;
  void* dkv_offsets = nullptr;
  void* dout_offsets = nullptr;
};

class SdpaPlan {
 public:
  virtual ~SdpaPlan() = default;

  virtual int64_t workspace_bytes() const = 0;
  // Enqueues it on the library's stream.
  virtual void run(const SdpaTensors& tensors, void* workspace) = 0;
};

class SdpaLibrary {
 public:
  virtual ~SdpaLibrary() = default;

  virtual std::string version() const = 0;
  // Before cuDNN 9.25, a document of length zero can give NaN.
  virtual bool takes_empty_documents() const = 0;
  // Compiles a kernel, which takes about a second. Null if cuDNN refuses the shape on this GPU; `refusal` says why.
  // A plan must not outlive the library.
  virtual std::unique_ptr<SdpaPlan> plan(const SdpaShape& shape, std::string& refusal) = 0;
};

// For the current device. Null in a build without cuDNN.
std::unique_ptr<SdpaLibrary> open_sdpa(cudaStream_t stream);

}  // namespace cinch::device::cuda
