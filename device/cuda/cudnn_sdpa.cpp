// The only file that includes cudnn-frontend, which is slow to compile.
#include "device/cuda/cudnn_sdpa.h"

#include <cudnn_frontend.h>

#include <algorithm>
#include <array>
#include <vector>

#include "core/box.h"
#include "core/error.h"
#include "device/cuda/runtime.h"

namespace cinch::device::cuda {
namespace {

namespace fe = cudnn_frontend;
using Graph = fe::graph::Graph;
using Node = fe::graph::Tensor_attributes;
using Handle = Owned<cudnnHandle_t>;

// `execute` takes addresses in the order of these. Forward uses the first five. Packed documents add the lengths, and
// for each tensor of heads its offsets, at kOffsets plus its own number.
enum Uid : int64_t { kQ = 1, kK, kV, kOut, kLogSums, kDq, kDk, kDv, kDout, kQueryLengths, kKeyLengths, kOffsets };

constexpr int64_t kAlignmentBytes = 16;
constexpr int64_t kAlignmentValues = kAlignmentBytes / 2;

void require(cudaError_t status, const char* action) {
  if (status != cudaSuccess) throw RunError("CUDA failed to {}: {}", action, cudaGetErrorString(status));
}

void require(cudnnStatus_t status, const char* action) {
  if (status == CUDNN_STATUS_SUCCESS) return;
  std::array<char, 1024> detail{};
  cudnnGetLastErrorString(detail.data(), detail.size());
  throw RunError("cuDNN failed to {}: {} {}", action, cudnnGetErrorString(status), detail.data());
}

void require(const fe::error_t& status, const char* action) {
  if (status.is_bad()) throw RunError("cuDNN failed to {}: {}", action, status.err_msg);
}

bool is_aligned(const void* address) { return reinterpret_cast<uintptr_t>(address) % kAlignmentBytes == 0; }

// cuDNN builds plans for misaligned strides, though its kernels cannot use them.
void ensure_layout(const SdpaShape& shape) {
  ensure(shape.batch > 0 && shape.sequence > 0 && shape.query_heads > 0 && shape.key_heads > 0 && shape.head_size > 0,
         "attention has no empty dimension");
  ensure(shape.query_heads % shape.key_heads == 0, "key heads divide query heads");
  ensure(shape.head_size % kAlignmentValues == 0, "attention heads are padded to 16 bytes");
  const auto fits = [&](int64_t stride) {
    return stride % kAlignmentValues == 0 && stride >= shape.query_heads * shape.head_size;
  };
  ensure(shape.kv_stride % kAlignmentValues == 0 && shape.dkv_stride % kAlignmentValues == 0 &&
             fits(shape.qkv_stride) && fits(shape.out_stride) &&
             (!shape.backward || (fits(shape.dqkv_stride) && fits(shape.dout_stride))),
         "attention's row strides are multiples of 16 bytes that hold every head");
}

std::shared_ptr<Node> integers(Graph& graph, int64_t uid, int64_t count) {
  return graph.tensor(
      Node().set_uid(uid).set_data_type(fe::DataType_t::INT32).set_dim({count, 1, 1, 1}).set_stride({1, 1, 1, 1}));
}

template <typename Options>
void set_masks(Graph& graph, Options& options, const SdpaShape& shape) {
  shape.earlier > 0 ? options.set_causal_mask_bottom_right(true) : options.set_causal_mask(true);
  if (shape.window > 0) options.set_diagonal_band_left_bound(static_cast<int>(shape.window));
  if (shape.packed_tokens == 0) return;
  options.set_padding_mask(true)
      .set_seq_len_q(integers(graph, kQueryLengths, shape.batch))
      .set_seq_len_kv(integers(graph, kKeyLengths, shape.batch));
}

// cuDNN orders dimensions as (batch, head, token, value), whatever their order in memory.
Node& as_heads(Graph& graph, Node& node, Uid uid, const SdpaShape& shape, int64_t heads, int64_t stride) {
  if (shape.packed_tokens > 0) node.set_ragged_offset(integers(graph, int64_t{kOffsets} + uid, shape.batch + 1));
  const bool is_cut = shape.value_size > 0 && (uid == kV || uid == kOut || uid == kDv || uid == kDout);
  const int64_t tokens = shape.sequence + (uid == kK || uid == kV || uid == kDk || uid == kDv ? shape.earlier : 0);
  return node.set_uid(uid)
      .set_data_type(fe::DataType_t::BFLOAT16)
      .set_dim({shape.batch, heads, tokens, is_cut ? shape.value_size : shape.head_size})
      .set_stride({tokens * stride, shape.head_size, stride, 1});
}

// They are never packed: backward on sm80 does not take them so.
Node& as_log_sums(Node& node, const SdpaShape& shape) {
  return node.set_uid(kLogSums)
      .set_data_type(fe::DataType_t::FLOAT)
      .set_dim({shape.batch, shape.query_heads, shape.sequence, 1})
      .set_stride({shape.query_heads * shape.sequence, shape.sequence, 1, 1});
}

// A scale given as a float stays in the graph, which passes it by value at each launch.
void add_attention(Graph& graph, const SdpaShape& shape) {
  const auto input = [&](Uid uid, int64_t heads, int64_t stride) {
    Node node;
    return graph.tensor(as_heads(graph, node, uid, shape, heads, stride));
  };
  const auto q = input(kQ, shape.query_heads, shape.qkv_stride);
  const auto k = input(kK, shape.key_heads, shape.key_stride());
  const auto v = input(kV, shape.key_heads, shape.key_stride());

  if (!shape.backward) {
    fe::graph::SDPA_attributes options;
    options.set_name("forward").set_attn_scale(shape.scale).set_generate_stats(true);
    set_masks(graph, options, shape);
    const auto [out, log_sums] = graph.sdpa(q, k, v, options);
    as_heads(graph, *out, kOut, shape, shape.query_heads, shape.out_stride).set_output(true);
    as_log_sums(*log_sums, shape).set_output(true);
    return;
  }

  const auto out = input(kOut, shape.query_heads, shape.out_stride);
  const auto dout = input(kDout, shape.query_heads, shape.dout_stride);
  Node log_sums;
  fe::graph::SDPA_backward_attributes options;
  options.set_name("backward").set_attn_scale(shape.scale).set_deterministic_algorithm(shape.deterministic);
  set_masks(graph, options, shape);
  if (shape.packed_tokens > 0) {
    // Where cuDNN heeds this, the workspace follows the tokens, in whole tiles, rather than batch times sequence.
    options.set_max_total_seq_len_q(round_up(shape.packed_tokens, 128))
        .set_max_total_seq_len_kv(round_up(shape.earlier + shape.packed_tokens, 128));
  }
  const auto [dq, dk, dv] =
      graph.sdpa_backward(q, k, v, out, dout, graph.tensor(as_log_sums(log_sums, shape)), options);
  as_heads(graph, *dq, kDq, shape, shape.query_heads, shape.dqkv_stride).set_output(true);
  as_heads(graph, *dk, kDk, shape, shape.key_heads, shape.dkey_stride()).set_output(true);
  as_heads(graph, *dv, kDv, shape, shape.key_heads, shape.dkey_stride()).set_output(true);
}

// Tells a shape that cuDNN lacks from a fault, which must not pass as a reason to take a slower path. The frontend
// keeps cuDNN's own status only as text, and cuDNN files a broken installation under "not supported" too.
bool is_refusal(const fe::error_t& status) {
  if (status.code == fe::error_code_t::GRAPH_NOT_SUPPORTED) return true;
  const auto mentions = [&](const char* text) { return status.err_msg.find(text) != std::string::npos; };
  if (std::ranges::any_of(std::array{"SUBLIBRARY", "PREREQUISITE_MISSING", "INCOMPATIBLE_CUDA"}, mentions)) {
    return false;
  }
  return mentions("CUDNN_STATUS_NOT_SUPPORTED") || mentions("No valid engine configs");
}

// Builds the first candidate that will, never the fastest by timing, so that runs repeat. `Graph::build_plans` does
// the same but drops the causes of failure.
fe::error_t build_first_plan(Graph& graph) {
  fe::error_t failure(fe::error_code_t::GRAPH_NOT_SUPPORTED, "cuDNN has no engine for the shape");
  for (int64_t index = 0; index < graph.get_execution_plan_count(); ++index) {
    fe::error_t status = graph.build_plan_at_index(index);
    if (status.is_good()) return graph.prepare_variant_pack_template();
    if (is_refusal(failure)) failure = std::move(status);
  }
  return failure;
}

class Plan final : public SdpaPlan {
 public:
  Plan(cudnnHandle_t handle, std::unique_ptr<Graph> graph, const SdpaShape& shape)
      : handle_(handle), graph_(std::move(graph)), shape_(shape) {
    require(graph_->get_workspace_size(workspace_bytes_), "size attention's workspace");
  }

  int64_t workspace_bytes() const override { return workspace_bytes_; }

  void run(const SdpaTensors& tensors, void* workspace) override {
    std::array<void*, int64_t{kOffsets} + kDout> addresses{};
    int count = 0;
    const auto add = [&](std::initializer_list<void*> more) {
      for (void* address : more) {
        ensure(address != nullptr && is_aligned(address), "attention's tensors lie on 16-byte boundaries");
        addresses.at(count++) = address;
      }
    };
    const SdpaTensors& t = tensors;
    const bool packed = shape_.packed_tokens > 0;
    add({t.q, t.k, t.v, t.out, t.log_sums});
    if (shape_.backward) add({t.dq, t.dk, t.dv, t.dout});
    if (packed) add({t.lengths, t.key_lengths, t.q_offsets, t.kv_offsets, t.kv_offsets, t.out_offsets});
    if (packed && shape_.backward) add({t.dq_offsets, t.dkv_offsets, t.dkv_offsets, t.dout_offsets});
    ensure((workspace != nullptr || workspace_bytes_ == 0) && is_aligned(workspace),
           "attention has a workspace on a 16-byte boundary");
    require(graph_->execute(handle_, addresses.data(), count, workspace), "run attention");
  }

 private:
  cudnnHandle_t handle_;
  std::unique_ptr<Graph> graph_;
  SdpaShape shape_;
  int64_t workspace_bytes_ = 0;
};

class Library final : public SdpaLibrary {
 public:
  // The GPU is given by either the handle or the description.
  Library(int architecture, Handle handle, std::shared_ptr<const fe::DeviceProperties> description)
      : architecture_(architecture), handle_(std::move(handle)), description_(std::move(description)) {}

  std::string version() const override {
    const size_t number = cudnnGetVersion();
    return fmt::format("{}.{}.{}", number / 10000, number / 100 % 100, number % 100);
  }

  bool takes_empty_documents() const override { return cudnnGetVersion() >= 92500; }

  std::unique_ptr<SdpaPlan> plan(const SdpaShape& shape, std::string& refusal) override {
    ensure_layout(shape);
    auto graph = std::make_unique<Graph>();
    const fe::error_t status = build(*graph, shape);
    if (is_refusal(status)) {
      refusal = status.err_msg;
      return nullptr;
    }
    require(status, "plan attention");
    return std::make_unique<Plan>(handle_.get(), std::move(graph), shape);
  }

 private:
  fe::error_t build(Graph& graph, const SdpaShape& shape) const {
    // Nodes copy these settings when they are added.
    graph.set_io_data_type(fe::DataType_t::BFLOAT16)
        .set_intermediate_data_type(fe::DataType_t::FLOAT)
        .set_compute_data_type(fe::DataType_t::FLOAT)
        .set_sm_version(architecture_)
        .set_device_properties(description_);
    // The frontend reports most failures by status, and a few by exception.
    try {
      add_attention(graph, shape);
      fe::error_t status = graph.validate();
      if (status.is_good()) status = graph.build_operation_graph(handle_.get());
      if (status.is_good()) status = graph.create_execution_plans({fe::HeurMode_t::A});
      return status.is_good() ? build_first_plan(graph) : status;
    } catch (const std::runtime_error& error) {
      return {fe::error_code_t::CUDNN_BACKEND_API_FAILED, error.what()};
    }
  }

  int architecture_;
  Handle handle_;
  std::shared_ptr<const fe::DeviceProperties> description_;
};

}  // namespace

std::unique_ptr<SdpaLibrary> open_sdpa(cudaStream_t stream) {
  int device = 0;
  int major = 0;
  int minor = 0;
  require(cudaGetDevice(&device), "name the current device");
  require(cudaDeviceGetAttribute(&major, cudaDevAttrComputeCapabilityMajor, device), "describe the device");
  require(cudaDeviceGetAttribute(&minor, cudaDevAttrComputeCapabilityMinor, device), "describe the device");

  cudnnHandle_t created = nullptr;
  require(cudnnCreate(&created), "start");
  Handle handle = own(created, cudnnDestroy);
  require(cudnnSetStream(handle.get(), stream), "take its stream");
  return std::make_unique<Library>(10 * major + minor, std::move(handle), nullptr);
}

std::unique_ptr<SdpaLibrary> open_sdpa_for_description(int architecture, std::string_view properties) {
  auto description = std::make_shared<fe::DeviceProperties>();
  require(description->deserialize(std::vector<uint8_t>(properties.begin(), properties.end())),
          "read the description of a device");
  return std::make_unique<Library>(architecture, Handle(), std::move(description));
}

}  // namespace cinch::device::cuda
