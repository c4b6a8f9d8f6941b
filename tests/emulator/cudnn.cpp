// Stands in for cuDNN's attention, at the level of the interface that hides its headers.
#include <algorithm>
#include <cmath>
#include <cstring>
#include <numeric>
#include <vector>

#include "device/cuda/sdpa.h"
#include "tests/emulator/contract.h"
#include "tests/emulator/counts.h"
#include "tests/emulator/elements.h"
#include "tests/emulator/faults.h"
#include "tests/emulator/memory.h"
#include "tests/emulator/streams.h"

namespace cinch::emulator {
namespace {

using device::cuda::SdpaShape;
using device::cuda::SdpaTensors;

constexpr int64_t kVersion = 91900;  // CINCH_EMULATED_CUDNN gives another, or 0 for none.

bool has_empty_documents() { return setting("CINCH_EMULATED_CUDNN", kVersion) >= 92500; }

// A sequence of the batch, or a packed document.
struct Entry {
  int64_t batch;
  int64_t start;  // In tokens.
  int64_t length;
  int64_t earlier = 0;  // Its keys before its first query's own.

  Entry keys(const SdpaShape& s) const { return {batch, s.earlier + start - earlier, earlier + length}; }
};

// cuDNN takes any offsets. Ours must name the same whole rows in every tensor, with no gaps.
Entry entry_of(const SdpaShape& s, const SdpaTensors& t, int64_t batch) {
  if (s.packed_tokens == 0) return {batch, batch * s.sequence, s.sequence, s.earlier};
  const auto at = [&](const void* list, int64_t step) { return static_cast<const int32_t*>(list)[batch + step]; };
  const Entry entry{batch, at(t.q_offsets, 0) / s.qkv_stride, at(t.lengths, 0),
                    at(t.key_lengths, 0) - at(t.lengths, 0)};
  require(entry.earlier >= 0 && entry.earlier <= s.earlier, "a document has {} more keys than queries", entry.earlier);
  require(entry.start >= 0 && entry.length >= 0 && entry.length <= s.sequence &&
              entry.start + entry.length <= s.packed_tokens,
          "a document of {} tokens at {} lies outside its tensors", entry.length, entry.start);
  require(entry.length > 0 || has_empty_documents(), "document {} is empty, which needs cuDNN 9.25", batch);
  const auto check = [&](const void* offsets, int64_t stride, const Entry& rows) {
    require(at(offsets, 0) == rows.start * stride && at(offsets, 1) == (rows.start + rows.length) * stride,
            "the offsets of document {} disagree with its length, or with each other", batch);
  };
  check(t.q_offsets, s.qkv_stride, entry);
  check(t.kv_offsets, s.key_stride(), entry.keys(s));
  check(t.out_offsets, s.out_stride, entry);
  if (!s.backward) return entry;
  check(t.dq_offsets, s.dqkv_stride, entry);
  check(t.dkv_offsets, s.dkey_stride(), entry.keys(s));
  check(t.dout_offsets, s.dout_stride, entry);
  return entry;
}

// One head of one entry in f32: a row for each token.
class Head {
 public:
  Head(const SdpaShape& shape, const Entry& entry, int64_t head, int64_t size)
      : tokens_(entry.length),
        size_(size),
        start_(entry.start),
        col_(head * shape.head_size),
        values_(tokens_ * size_) {}

  Head(const SdpaShape& shape, const Entry& entry, int64_t head, int64_t size, const void* tensor, int64_t stride)
      : Head(shape, entry, head, size) {
    for (int64_t t = 0; t < tokens_; ++t) {
      for (int64_t c = 0; c < size_; ++c) values_[t * size_ + c] = load(Element::kBf16, tensor, offset(t, stride) + c);
    }
  }

  void write(void* tensor, int64_t stride) const {
    for (int64_t t = 0; t < tokens_; ++t) {
      for (int64_t c = 0; c < size_; ++c) store(Element::kBf16, tensor, offset(t, stride) + c, values_[t * size_ + c]);
    }
  }

  float dot(int64_t token, const Head& other, int64_t other_token) const {
    return std::inner_product(row(token), row(token + 1), other.row(other_token), 0.0F);
  }

  void add(int64_t token, float factor, const Head& other, int64_t other_token) {
    float* sums = &values_[token * size_];
    const float* terms = other.row(other_token);
    for (int64_t c = 0; c < size_; ++c) sums[c] += factor * terms[c];
  }

 private:
  int64_t offset(int64_t token, int64_t stride) const { return (start_ + token) * stride + col_; }
  const float* row(int64_t token) const { return values_.data() + token * size_; }

  int64_t tokens_, size_, start_, col_;
  std::vector<float> values_;
};

int64_t value_size(const SdpaShape& s) { return s.value_size > 0 ? s.value_size : s.head_size; }

float* log_sums_of(const SdpaShape& s, const SdpaTensors& t, int64_t batch, int64_t head) {
  return static_cast<float*>(t.log_sums) + (batch * s.query_heads + head) * s.sequence;
}

int64_t window_start(const SdpaShape& s, int64_t query) {
  return s.window > 0 ? std::max<int64_t>(0, query + 1 - s.window) : 0;
}

// This and `backward` cover the query heads that share one key head.
void forward(const SdpaShape& s, const SdpaTensors& t, const Entry& entry, int64_t key_head) {
  const Head k(s, entry.keys(s), key_head, s.head_size, t.k, s.key_stride());
  const Head v(s, entry.keys(s), key_head, value_size(s), t.v, s.key_stride());
  const int64_t group = s.query_heads / s.key_heads;
  std::vector<float> scores(s.earlier + s.sequence);
  for (int64_t head = key_head * group; head < (key_head + 1) * group; ++head) {
    const Head q(s, entry, head, s.head_size, t.q, s.qkv_stride);
    Head out(s, entry, head, value_size(s));
    for (int64_t i = 0; i < entry.length; ++i) {
      const int64_t own = entry.earlier + i;
      for (int64_t j = 0; j <= own; ++j) scores[j] = j < window_start(s, own) ? -INFINITY : s.scale * q.dot(i, k, j);
      const float top = *std::max_element(scores.begin(), scores.begin() + own + 1);
      float sum = 0;
      for (int64_t j = 0; j <= own; ++j) sum += scores[j] = std::exp(scores[j] - top);
      for (int64_t j = 0; j <= own; ++j) out.add(i, scores[j] / sum, v, j);
      log_sums_of(s, t, entry.batch, head)[i] = top + std::log(sum);
    }
    out.write(t.out, s.out_stride);
  }
}

// `first_key` picks the key at which each sum of dq starts.
void backward(const SdpaShape& s, const SdpaTensors& t, const Entry& entry, int64_t key_head, int64_t first_key) {
  const Head k(s, entry.keys(s), key_head, s.head_size, t.k, s.key_stride());
  const Head v(s, entry.keys(s), key_head, value_size(s), t.v, s.key_stride());
  const float scale = has_fault("cudnn") ? 1.1F * s.scale : s.scale;
  Head dk(s, entry.keys(s), key_head, s.head_size);
  Head dv(s, entry.keys(s), key_head, value_size(s));
  const int64_t group = s.query_heads / s.key_heads;
  for (int64_t head = key_head * group; head < (key_head + 1) * group; ++head) {
    const Head q(s, entry, head, s.head_size, t.q, s.qkv_stride);
    const Head out(s, entry, head, value_size(s), t.out, s.out_stride);
    const Head dout(s, entry, head, value_size(s), t.dout, s.dout_stride);
    Head dq(s, entry, head, s.head_size);
    for (int64_t i = 0; i < entry.length; ++i) {
      const int64_t own = entry.earlier + i;
      const float mean = dout.dot(i, out, i);
      for (int64_t step = 0; step <= own; ++step) {
        const int64_t j = (step + first_key) % (own + 1);
        if (j < window_start(s, own)) continue;
        const float weight = std::exp(s.scale * q.dot(i, k, j) - log_sums_of(s, t, entry.batch, head)[i]);
        const float dscore = scale * weight * (dout.dot(i, v, j) - mean);
        dv.add(j, weight, dout, i);
        dk.add(j, dscore, q, i);
        dq.add(i, dscore, k, j);
      }
    }
    dq.write(t.dq, s.dqkv_stride);
  }
  dk.write(t.dk, s.dkey_stride());
  dv.write(t.dv, s.dkey_stride());
}

class Plan final : public device::cuda::SdpaPlan {
 public:
  Plan(const SdpaShape& shape, std::shared_ptr<cudaStream_t> stream) : shape_(shape), stream_(std::move(stream)) {}

  // It grows as cuDNN's does on sm90, so that one sized for the wrong plan is too small.
  int64_t workspace_bytes() const override {
    if (!shape_.backward) return 256;
    const int64_t row_bytes = 4 * shape_.head_size + (shape_.deterministic ? 2 * shape_.sequence : 0);
    const bool follows_tokens =
        shape_.packed_tokens > 0 && !shape_.deterministic && shape_.head_size % 16 == 0 && emulated_sm() >= 90;
    return (follows_tokens ? shape_.packed_tokens : shape_.batch * shape_.sequence) * shape_.query_heads * row_bytes;
  }

  void run(const SdpaTensors& tensors, void* workspace) override {
    check(tensors, workspace);
    ++counts.attentions;
    static int64_t unordered_runs = 0;
    const int64_t first_key = shape_.backward && !shape_.deterministic ? ++unordered_runs : 0;
    enqueue(*stream_, [=, shape = shape_, bytes = workspace_bytes()] {
      std::memset(workspace, kNanByte, bytes);
      for (int64_t batch = 0; batch < shape.batch; ++batch) {
        const Entry entry = entry_of(shape, tensors, batch);
        for (int64_t head = 0; head < shape.key_heads; ++head) {
          shape.backward ? backward(shape, tensors, entry, head, first_key) : forward(shape, tensors, entry, head);
        }
      }
    });
  }

 private:
  void check(const SdpaTensors& t, const void* workspace) const {
    const SdpaShape& s = shape_;
    const auto check_bytes = [](const void* start, int64_t bytes, const char* name) {
      require(aligned(start, 16), "{} is not on a 16-byte boundary", name);
      require_device(start, bytes, name);
    };
    const int64_t tokens = s.packed_tokens > 0 ? s.packed_tokens : s.batch * s.sequence;
    const auto check_offsets = [&](const void* start) {
      if (s.packed_tokens > 0) check_bytes(start, 4 * (s.batch + 1), "attention's offsets");
    };
    const auto check_heads = [&](const void* start, int64_t heads, int64_t stride, const char* name, int64_t cut = 0,
                                 int64_t earlier = 0) {
      check_bytes(start, 2 * ((earlier + tokens - 1) * stride + heads * s.head_size - cut), name);
    };
    const int64_t cut = s.head_size - value_size(s);
    check_bytes(workspace, workspace_bytes(), "attention's workspace");
    check_bytes(t.log_sums, 4 * s.batch * s.query_heads * s.sequence, "attention's log_sums");
    check_heads(t.q, s.query_heads, s.qkv_stride, "attention's q");
    check_heads(t.k, s.key_heads, s.key_stride(), "attention's k", 0, s.earlier);
    check_heads(t.v, s.key_heads, s.key_stride(), "attention's v", cut, s.earlier);
    check_heads(t.out, s.query_heads, s.out_stride, "attention's out", cut);
    if (s.packed_tokens > 0) check_bytes(t.lengths, 4 * s.batch, "attention's lengths");
    if (s.packed_tokens > 0) check_bytes(t.key_lengths, 4 * s.batch, "attention's lengths");
    check_offsets(t.q_offsets);
    check_offsets(t.kv_offsets);
    check_offsets(t.out_offsets);
    if (!s.backward) return;
    check_offsets(t.dq_offsets);
    check_offsets(t.dkv_offsets);
    check_offsets(t.dout_offsets);
    check_heads(t.dq, s.query_heads, s.dqkv_stride, "attention's dq");
    check_heads(t.dk, s.key_heads, s.dkey_stride(), "attention's dk", 0, s.earlier);
    check_heads(t.dv, s.key_heads, s.dkey_stride(), "attention's dv", cut, s.earlier);
    check_heads(t.dout, s.query_heads, s.dout_stride, "attention's dout", cut);
  }

  SdpaShape shape_;
  std::shared_ptr<cudaStream_t> stream_;
};

void check_shape(const SdpaShape& s) {
  require(s.batch > 0 && s.sequence > 0 && s.query_heads > 0 && s.key_heads > 0, "attention has an empty shape");
  require(s.head_size > 0 && s.head_size % 8 == 0, "head size {} is not a multiple of 8", s.head_size);
  require(s.query_heads % s.key_heads == 0, "{} key heads do not divide {} query heads", s.key_heads, s.query_heads);
  const auto check_stride = [&](int64_t stride) {
    require(stride % 8 == 0 && stride >= s.query_heads * s.head_size,
            "attention's stride {} is not a multiple of 8 that holds its heads", stride);
  };
  require(s.kv_stride % 8 == 0 && s.dkv_stride % 8 == 0, "the stride of attention's keys is not a multiple of 8");
  require(s.earlier == 0 || s.batch == 1 || s.packed_tokens > 0, "only one sequence has earlier keys");
  check_stride(s.qkv_stride);
  check_stride(s.out_stride);
  if (!s.backward) return;
  require(s.batch * s.query_heads * s.sequence % 4 == 0, "the workspace of attention's engine would be misaligned");
  check_stride(s.dqkv_stride);
  check_stride(s.dout_stride);
}

class Library final : public device::cuda::SdpaLibrary {
 public:
  explicit Library(cudaStream_t stream) : stream_(std::make_shared<cudaStream_t>(stream)) {}
  ~Library() override {
    if (stream_.use_count() == 1) return;
    std::fputs("emulated device: an attention plan outlives its library\n", stderr);
    std::abort();
  }

  std::string version() const override { return "emulated"; }
  bool takes_empty_documents() const override { return has_empty_documents(); }

  std::unique_ptr<device::cuda::SdpaPlan> plan(const SdpaShape& shape, std::string& refusal) override {
    check_shape(shape);
    const int largest_head = shape.backward && emulated_sm() / 10 != 9 ? 128 : 256;
    const bool is_exception = emulated_sm() / 10 == 10 && shape.head_size == 192 && shape.value_size == 128;
    if (shape.head_size > largest_head && !is_exception) {
      refusal = fmt::format("head size {} is over {}", shape.head_size, largest_head);
      return nullptr;
    }
    if (shape.backward && shape.sequence == 1) {
      refusal = "backward needs a sequence longer than 1";
      return nullptr;
    }
    if (shape.packed_tokens > 0 && shape.deterministic && emulated_sm() < 90) {
      refusal = "backward for packed documents is never deterministic on sm80";
      return nullptr;
    }
    return std::make_unique<Plan>(shape, stream_);
  }

 private:
  std::shared_ptr<cudaStream_t> stream_;  // Shared with the plans, which is how they are counted.
};

}  // namespace
}  // namespace cinch::emulator

std::unique_ptr<cinch::device::cuda::SdpaLibrary> cinch::device::cuda::open_sdpa(cudaStream_t stream) {
  if (emulator::setting("CINCH_EMULATED_CUDNN", emulator::kVersion) == 0) return nullptr;
  return std::make_unique<emulator::Library>(stream);
}
