#pragma once

#include <cstring>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <tuple>
#include <type_traits>
#include <vector>

#include "core/error.h"
#include "distributed/communicator.h"

namespace cinch::distributed {

// The ranks of a job, and the small host messages by which they agree. Every method but abort() and beat() is
// collective.
class World {
 public:
  virtual ~World() = default;

  virtual int rank() const = 0;
  virtual int size() const = 0;
  // Every rank's bytes, in rank order. The functions below send values.
  virtual std::vector<std::string> all_gather(const std::string& mine) = 0;
  // These three default to all_gather(), whose cost on every rank grows with the job.
  virtual std::string broadcast(std::string mine, int root);
  // Every rank's bytes on rank 0, and nothing on the others.
  virtual std::vector<std::string> gather(const std::string& mine);
  virtual int64_t max(int64_t mine);
  // Tells whatever watches this rank that it has got further.
  virtual void beat() {}
  // For tensors in host memory. All ranks pass the same groups. The communicator must not outlive the world.
  virtual std::unique_ptr<Communicator> connect(const std::vector<Group>& groups) = 0;
  // Ends every rank, for a failure that the others do not know of.
  [[noreturn]] virtual void abort(int exit_status) = 0;
};

// One process, with no MPI behind it.
std::unique_ptr<World> solo_world();

// MPI's world if a launcher started this process, and the solo world if not.
std::unique_ptr<World> join_world();

// An error that all ranks throw at the same point, so one can report it and all can leave in order.
class SharedError : public Error {
 public:
  using Error::Error;
};

// Calls copy(address, bytes) on the parts of a value that ranks can send: one that is trivially copyable and holds no
// pointer, a string, a vector, map or optional of such values, a pair of them, or a struct whose fields() ties its
// members.
template <typename Value, typename Copy>
void serialize(Value& value, const Copy& copy) {
  static_assert(!std::is_pointer_v<Value>);
  if constexpr (std::is_trivially_copyable_v<Value>) {
    copy(&value, sizeof value);
  } else if constexpr (requires { value.fields(); }) {
    std::apply([&](auto&... fields) { (serialize(fields, copy), ...); }, value.fields());
  } else if constexpr (requires { value.has_value(); }) {
    bool has_value = value.has_value();
    serialize(has_value, copy);
    if (has_value) serialize(value ? *value : value.emplace(), copy);
  } else if constexpr (!requires { value.size(); }) {
    auto& [first, second] = value;
    serialize(first, copy);
    serialize(second, copy);
  } else if constexpr (requires { typename Value::mapped_type; }) {
    std::vector<std::pair<typename Value::key_type, typename Value::mapped_type>> items(value.begin(), value.end());
    serialize(items, copy);
    value = Value(items.begin(), items.end());
  } else {
    size_t size = value.size();
    serialize(size, copy);
    value.resize(size);
    if constexpr (std::is_trivially_copyable_v<typename Value::value_type>) {
      if (size > 0) copy(value.data(), size * sizeof value[0]);
    } else {
      for (auto& item : value) serialize(item, copy);
    }
  }
}

template <typename Value>
std::string pack(Value value) {
  std::string bytes;
  serialize(value, [&](const void* part, size_t size) { bytes.append(static_cast<const char*>(part), size); });
  return bytes;
}

template <typename Value>
Value unpack(std::string_view bytes) {
  Value value{};
  serialize(value, [&](void* part, size_t size) {
    ensure(size <= bytes.size(), "all ranks send values of one type");
    std::memcpy(part, bytes.data(), size);
    bytes.remove_prefix(size);
  });
  return value;
}

// Every rank's value, in rank order.
template <typename Value>
std::vector<Value> all_gather(World& world, const Value& mine) {
  std::vector<Value> all;
  for (const std::string& bytes : world.all_gather(pack(mine))) all.push_back(unpack<Value>(bytes));
  return all;
}

// Rank 0's value.
template <typename Value>
Value broadcast(World& world, const Value& mine) {
  return unpack<Value>(world.broadcast(world.rank() == 0 ? pack(mine) : "", 0));
}

// The value of the first rank that has one. It is cheapest if none has.
template <typename Value>
std::optional<Value> first_over_ranks(World& world, const std::optional<Value>& mine) {
  const int first = world.size() - static_cast<int>(world.max(mine ? world.size() - world.rank() : 0));
  if (first == world.size()) return std::nullopt;
  return unpack<Value>(world.broadcast(mine ? pack(*mine) : "", first));
}

// Runs `work`, which must not communicate. If it throws on any rank, all throw the first such rank's error, as a
// SharedError. An error of the subclass `Kept` keeps its type.
template <typename Kept = SharedError>
void together(World& world, const std::function<void()>& work) {
  struct Failure {
    int exit_status = kExitFailure;
    bool is_kept = false;
    std::string message;

    auto fields() { return std::tie(exit_status, is_kept, message); }
  };
  std::optional<Failure> own;
  try {
    work();
  } catch (const std::exception& error) {
    const auto* known = dynamic_cast<const Error*>(&error);
    own = {known != nullptr ? known->exit_status() : kExitFailure, dynamic_cast<const Kept*>(&error) != nullptr,
           world.rank() == 0 ? error.what() : fmt::format("on rank {}: {}", world.rank(), error.what())};
  }
  const std::optional<Failure> first = first_over_ranks(world, own);
  if (first && first->is_kept) throw Kept(first->exit_status, first->message);
  if (first) throw SharedError(first->exit_status, first->message);
}

// The same, for work that rank 0 alone does. All ranks get its result, if it has one.
template <typename Work>
auto on_first_rank(World& world, const Work& work) {
  if constexpr (std::is_void_v<decltype(work())>) {
    together(world, [&] {
      if (world.rank() == 0) work();
    });
  } else {
    decltype(work()) result{};
    together(world, [&] {
      if (world.rank() == 0) result = work();
    });
    return broadcast(world, result);
  }
}

// Calls `take` on every other rank with what `give` returns on rank 0. Either may fail, as in together().
template <typename Give, typename Take>
void from_first_rank(World& world, const Give& give, const Take& take) {
  if (world.size() == 1) return;
  std::string bytes;
  on_first_rank(world, [&] { bytes = pack(give()); });
  bytes = world.broadcast(std::move(bytes), 0);
  together(world, [&] {
    if (world.rank() > 0) take(unpack<decltype(give())>(bytes));
  });
}

// Refuses, as bad input, a value that is not the same on all ranks.
template <typename Value>
void require_same(World& world, const Value& mine, std::string_view message) {
  const Value first = broadcast(world, mine);
  together(world, [&] {
    if (mine != first) throw InputError("{}", message);
  });
}

// Replaces each value by its sum over the ranks, taken in rank order, so that all get the same bits.
void sum_over_ranks(World& world, std::span<double> values);
inline int64_t max_over_ranks(World& world, int64_t value) { return world.max(value); }
inline bool on_any_rank(World& world, bool holds) { return max_over_ranks(world, holds ? 1 : 0) > 0; }

}  // namespace cinch::distributed
