#include <nlohmann/json.hpp>

#include "core/error.h"
#include "core/text.h"
#include "parallel/plan/machine.h"

namespace cinch::parallel {
namespace {

using Json = nlohmann::ordered_json;

constexpr int kMachineFormat = 1;
constexpr int kMaxDepth = 8;
constexpr size_t kMaxSpeeds = 256;
constexpr size_t kMaxKinds = 1024;

// A throughput without limit, or a limit that is none, is null.
Json throughput(double seconds) { return seconds > 0 ? Json(1 / seconds) : Json(); }
Json limit(int64_t value) { return value != kUnlimited ? Json(value) : Json(); }

Json link_json(const Link& link) {
  return {{"latency", link.latency},
          {"transfer_bytes_per_second", link.transfer},
          {"broadcast_bytes_per_second", link.broadcast},
          {"sum_bytes_per_second", link.sum},
          {"cpu_share", link.cpu_share}};
}

const Json& field(const Json& object, const char* key) {
  if (!object.is_object() || !object.contains(key))
    throw InputError("`{}` is missing from {}", key, printable(object.dump()));
  return object[key];
}

double number(const Json& object, const char* key, double least, double most) {
  const Json& value = field(object, key);
  if (value.is_number() && value >= least && value <= most) return value;
  throw InputError("`{}` is {}; expected a number from {:g} to {:g}", key, printable(value.dump()), least, most);
}

// Whether it is the second of two words.
bool is_second(const Json& object, const char* key, const char* first, const char* second) {
  const Json& value = field(object, key);
  if (value == first || value == second) return value == second;
  throw InputError("`{}` is {}; expected {} or {}", key, printable(value.dump()), first, second);
}

int count(const Json& object, const char* key, int least) {
  return static_cast<int>(number(object, key, least, 65536));
}

int64_t read_limit(const Json& object, const char* key) {
  return field(object, key).is_null() ? kUnlimited : static_cast<int64_t>(number(object, key, 1, 1e18));
}

double seconds_each(const Json& object, const char* key) {
  return field(object, key).is_null() ? 0 : 1 / number(object, key, 1, 1e30);
}

Link read_link(const Json& link, bool on_gpu) {
  return {number(link, "latency", 0, 1e3), number(link, "transfer_bytes_per_second", 1, 1e30),
          number(link, "broadcast_bytes_per_second", 1, 1e30), number(link, "sum_bytes_per_second", 1, 1e30),
          link.contains("cpu_share") ? number(link, "cpu_share", 0, 1)
          : on_gpu                   ? 0
                                     : 1};
}

Speed read_speed(const Json& json) {
  Speed speed{is_second(json, "precision", "fp32", "bf16") ? device::DType::BF16 : device::DType::F32,
              count(json, "threads", 1), count(json, "neighbours", 0)};
  for (int kind = 0; kind < kOpKinds; ++kind) {
    const Json& op = field(field(json, "ops"), kOpKindNames.at(kind));
    Work& seconds = speed.seconds.at(kind);
    seconds = {number(op, "latency", 0, 1e3), seconds_each(op, "flops_per_second"),
               seconds_each(op, "bytes_per_second")};
    if (seconds.calls + seconds.flops + seconds.bytes == 0) {
      throw InputError("`{}` takes no time; give it a latency or a throughput", kOpKindNames.at(kind));
    }
  }
  return speed;
}

std::string read_name(const Json& object) {
  const Json& name = field(object, "name");
  return printable(name.is_string() ? name.get<std::string>() : name.dump());
}

// Each is the machine with a few differences.
std::vector<Machine> read_kinds(const Json& list, const Machine& machine) {
  if (!list.is_array() || list.size() > kMaxKinds) throw InputError("`kinds` must be a list of at most {}", kMaxKinds);
  std::vector<Machine> kinds;
  for (const Json& json : list) {
    Machine& kind = kinds.emplace_back(machine);
    kind.name = read_name(json);
    kind.ranks = count(json, "ranks", 1);
    kind.relative_speed = number(json, "relative_speed", 1e-3, 1e3);
    kind.memory = read_limit(json, "memory_bytes");
  }
  return kinds;
}

}  // namespace

std::string machine_json(const Machine& machine) {
  Json speeds = Json::array();
  for (const Speed& speed : machine.speeds) {
    Json ops;
    for (int kind = 0; kind < kOpKinds; ++kind) {
      const Work& seconds = speed.seconds.at(kind);
      ops[kOpKindNames.at(kind)] = {{"latency", seconds.calls},
                                    {"flops_per_second", throughput(seconds.flops)},
                                    {"bytes_per_second", throughput(seconds.bytes)}};
    }
    speeds.push_back({{"precision", device::precision_name(speed.dtype)},
                      {"threads", speed.threads},
                      {"neighbours", speed.neighbours},
                      {"ops", std::move(ops)}});
  }
  Json kinds = Json::array();
  for (const Machine& kind : machine.kinds) {
    kinds.push_back({{"name", kind.name},
                     {"ranks", kind.ranks},
                     {"relative_speed", kind.relative_speed},
                     {"memory_bytes", limit(kind.memory)}});
  }
  const Json json = {{"cinch_machine_format", kMachineFormat},
                     {"name", machine.name},
                     {"device", machine.on_gpu ? "cuda" : "cpu"},
                     {"cores", machine.cores},
                     {"ranks_per_node", machine.ranks_per_node},
                     {"memory_bytes", limit(machine.memory)},
                     {"largest_fused_head", limit(machine.largest_fused_head)},
                     {"largest_split_head", machine.largest_split_head},
                     {"experts", machine.grouped_matmul ? "grouped" : "separate"},
                     {"inside_a_node", link_json(machine.inside)},
                     {"between_nodes", link_json(machine.between)},
                     {"kinds", std::move(kinds)},
                     {"speeds", std::move(speeds)}};
  return json.dump(2, ' ', false, Json::error_handler_t::replace) + "\n";
}

Machine parse_machine(std::string_view json) {
  Json root;
  try {
    root =
        Json::parse(json, [](int depth, Json::parse_event_t /*event*/, Json& /*value*/) { return depth <= kMaxDepth; });
  } catch (const Json::exception& error) {
    const std::string_view cause = error.what();
    throw InputError("{}", printable(cause.substr(cause.find(' ') + 1)));
  }
  if (!root.is_object()) throw InputError("it is not a JSON object");
  if (count(root, "cinch_machine_format", 1) > kMachineFormat) throw InputError("it was written by a newer cinch");
  Machine machine{.name = read_name(root),
                  .on_gpu = is_second(root, "device", "cpu", "cuda"),
                  .measured = true,
                  .cores = count(root, "cores", 0),
                  .ranks_per_node = count(root, "ranks_per_node", 0),
                  .memory = read_limit(root, "memory_bytes"),
                  .largest_fused_head = read_limit(root, "largest_fused_head")};
  if (root.contains("largest_split_head")) machine.largest_split_head = count(root, "largest_split_head", 0);
  machine.grouped_matmul =
      root.contains("experts") ? is_second(root, "experts", "separate", "grouped") : machine.on_gpu;
  machine.inside = read_link(field(root, "inside_a_node"), machine.on_gpu);
  machine.between = read_link(field(root, "between_nodes"), machine.on_gpu);
  const Json& speeds = field(root, "speeds");
  if (!speeds.is_array() || speeds.empty() || speeds.size() > kMaxSpeeds) {
    throw InputError("`speeds` must be a list of 1 to {} entries", kMaxSpeeds);
  }
  for (const Json& speed : speeds) machine.speeds.push_back(read_speed(speed));
  if (root.contains("kinds")) machine.kinds = read_kinds(root["kinds"], machine);
  return machine;
}

}  // namespace cinch::parallel
