// Stands in for cuDNN's attention, at the level of the interface that hides its headers.
#include <algorithm>
#include <cmath>
#include <cstring>
#include <numeric>
#include <vector>

#include "device/cuda/sdpa.h"
#include "tests/emulator/contract.h"
#include "tests/emulator/elements.h"
#include "tests/emulator/memory.h"
#include "tests/emulator/streams.h"

namespace cinch::emulator {
namespace {

using device::cuda::SdpaShape;
using device::cuda::SdpaTensors;

// One head of one sequence in f32: a row for each token.
class Head {
 public:
  Head(const SdpaShape& shape, int64_t batch, int64_t head)
      : tokens_(shape.sequence), size_(shape.head_size), batch_(batch), head_(head), values_(tokens_ * size_) {}

  Head(const SdpaShape& shape, int64_t batch, int64_t head, const void* tensor, int64_t stride)
      : Head(shape, batch, head) {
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
  int64_t offset(int64_t token, int64_t stride) const { return (batch_ * tokens_ + token) * stride + head_ * size_; }
  const float* row(int64_t token) const { return values_.data() + token * size_; }

  int64_t tokens_, size_, batch_, head_;
  std::vector<float> values_;
};

float* log_sums_of(const SdpaShape& s, const SdpaTensors& t, int64_t batch, int64_t head) {
  return static_cast<float*>(t.log_sums) + (batch * s.query_heads + head) * s.sequence;
}

// This and `backward` cover the query heads that share one key head.
void forward(const SdpaShape& s, const SdpaTensors& t, int64_t batch, int64_t key_head) {
  const Head k(s, batch, key_head, t.k, s.qkv_stride);
  const Head v(s, batch, key_head, t.v, s.qkv_stride);
  const int64_t group = s.query_heads / s.key_heads;
  std::vector<float> scores(s.sequence);
  for (int64_t head = key_head * group; head < (key_head + 1) * group; ++head) {
    const Head q(s, batch, head, t.q, s.qkv_stride);
    Head out(s, batch, head);
    for (int64_t i = 0; i < s.sequence; ++i) {
      for (int64_t j = 0; j <= i; ++j) scores[j] = s.scale * q.dot(i, k, j);
      const float top = *std::max_element(scores.begin(), scores.begin() + i + 1);
      float sum = 0;
      for (int64_t j = 0; j <= i; ++j) sum += scores[j] = std::exp(scores[j] - top);
      for (int64_t j = 0; j <= i; ++j) out.add(i, scores[j] / sum, v, j);
      log_sums_of(s, t, batch, head)[i] = top + std::log(sum);
    }
    out.write(t.out, s.out_stride);
  }
}

// `rotation` picks the key at which each sum of dq starts.
void backward(const SdpaShape& s, const SdpaTensors& t, int64_t batch, int64_t key_head, int64_t rotation) {
  const Head k(s, batch, key_head, t.k, s.qkv_stride);
  const Head v(s, batch, key_head, t.v, s.qkv_stride);
  Head dk(s, batch, key_head);
  Head dv(s, batch, key_head);
  const int64_t group = s.query_heads / s.key_heads;
  for (int64_t head = key_head * group; head < (key_head + 1) * group; ++head) {
    const Head q(s, batch, head, t.q, s.qkv_stride);
    const Head out(s, batch, head, t.out, s.out_stride);
    const Head dout(s, batch, head, t.dout, s.dout_stride);
    Head dq(s, batch, head);
    for (int64_t i = 0; i < s.sequence; ++i) {
      const float mean = dout.dot(i, out, i);
      for (int64_t step = 0; step <= i; ++step) {
        const int64_t j = (step + rotation) % (i + 1);
        const float weight = std::exp(s.scale * q.dot(i, k, j) - log_sums_of(s, t, batch, head)[i]);
        const float dscore = s.scale * weight * (dout.dot(i, v, j) - mean);
        dv.add(j, weight, dout, i);
        dk.add(j, dscore, q, i);
        dq.add(i, dscore, k, j);
      }
    }
    dq.write(t.dq, s.dqkv_stride);
  }
  dk.write(t.dk, s.dqkv_stride);
  dv.write(t.dv, s.dqkv_stride);
}

class Plan final : public device::cuda::SdpaPlan {
 public:
  Plan(const SdpaShape& shape, std::shared_ptr<cudaStream_t> stream) : shape_(shape), stream_(std::move(stream)) {}

  // It grows as cuDNN's does on sm90, so that one sized for the wrong plan is too small.
  int64_t workspace_bytes() const override {
    if (!shape_.backward) return 256;
    const int64_t row_bytes = 4 * shape_.head_size + (shape_.deterministic ? 2 * shape_.sequence : 0);
    return shape_.batch * shape_.query_heads * shape_.sequence * row_bytes;
  }

  void run(const SdpaTensors& tensors, void* workspace) override {
    check(tensors, workspace);
    static int64_t unordered_runs = 0;
    const int64_t rotation = shape_.backward && !shape_.deterministic ? ++unordered_runs : 0;
    enqueue(*stream_, [=, shape = shape_, bytes = workspace_bytes()] {
      std::memset(workspace, kNanByte, bytes);
      for (int64_t batch = 0; batch < shape.batch; ++batch) {
        for (int64_t head = 0; head < shape.key_heads; ++head) {
          shape.backward ? backward(shape, tensors, batch, head, rotation) : forward(shape, tensors, batch, head);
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
    const auto check_heads = [&](const void* start, int64_t heads, int64_t stride, const char* name) {
      check_bytes(start, 2 * ((s.batch * s.sequence - 1) * stride + heads * s.head_size), name);
    };
    check_bytes(workspace, workspace_bytes(), "attention's workspace");
    check_bytes(t.log_sums, 4 * s.batch * s.query_heads * s.sequence, "attention's log_sums");
    check_heads(t.q, s.query_heads, s.qkv_stride, "attention's q");
    check_heads(t.k, s.key_heads, s.qkv_stride, "attention's k");
    check_heads(t.v, s.key_heads, s.qkv_stride, "attention's v");
    check_heads(t.out, s.query_heads, s.out_stride, "attention's out");
    if (!s.backward) return;
    check_heads(t.dq, s.query_heads, s.dqkv_stride, "attention's dq");
    check_heads(t.dk, s.key_heads, s.dqkv_stride, "attention's dk");
    check_heads(t.dv, s.key_heads, s.dqkv_stride, "attention's dv");
    check_heads(t.dout, s.query_heads, s.dout_stride, "attention's dout");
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
  check_stride(s.qkv_stride);
  check_stride(s.out_stride);
  if (!s.backward) return;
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

  std::unique_ptr<device::cuda::SdpaPlan> plan(const SdpaShape& shape, std::string& refusal) override {
    check_shape(shape);
    const int largest_head = shape.backward && emulated_sm() / 10 != 9 ? 128 : 256;
    if (shape.head_size > largest_head) {
      refusal = fmt::format("head size {} is over {}", shape.head_size, largest_head);
      return nullptr;
    }
    if (shape.backward && shape.sequence == 1) {
      refusal = "backward needs a sequence longer than 1";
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
  if (emulator::setting("CINCH_EMULATED_CUDNN", 1) == 0) return nullptr;
  return std::make_unique<emulator::Library>(stream);
}
