#include "distributed/mpi/world.h"

#include <mpi.h>

#include <algorithm>
#include <climits>
#include <cstdio>
#include <cstdlib>
#include <numeric>

#include "distributed/deadline.h"
#include "distributed/mpi/communicator.h"

namespace cinch::distributed::mpi {
namespace {

// No monitor runs while MPI starts or ends, and either waits without limit for a host that is lost.
Deadline deadline_to(const char* action) {
  constexpr auto kLimit = std::chrono::minutes(30);
  return {kLimit, fmt::format("MPI did not {} in {} minutes; a host or the network between them has failed", action,
                              kLimit.count())};
}

// Any error ends the job, also on the communicators made from this one, so no return code needs checking.
class MpiWorld final : public World {
 public:
  MpiWorld(MPI_Comm communicator, bool strict) : communicator_(communicator), strict_(strict) {
    MPI_Comm_set_errhandler(communicator_, MPI_ERRORS_ARE_FATAL);
    MPI_Comm_rank(communicator_, &rank_);
    MPI_Comm_size(communicator_, &size_);
  }

  ~MpiWorld() override {  // NOLINT(bugprone-exception-escape): a rank that cannot finalise must end the job
    if (communicator_ == MPI_COMM_WORLD) {
      // The first rank to exit with an error makes the launcher kill the rest, so none leaves before all are done.
      all_gather("");
      const Deadline deadline = deadline_to("end");
      MPI_Finalize();
    } else {
      MPI_Comm_free(&communicator_);
    }
  }

  int rank() const override { return rank_; }
  int size() const override { return size_; }

  std::vector<std::string> all_gather(const std::string& mine) override {
    const int length = static_cast<int>(mine.size());
    std::vector<int> lengths(size_);
    MPI_Request request = MPI_REQUEST_NULL;
    MPI_Iallgather(&length, 1, MPI_INT, lengths.data(), 1, MPI_INT, communicator_, &request);
    finish(request);

    ensure(std::accumulate(lengths.begin(), lengths.end(), int64_t{0}) <= INT_MAX, "the ranks gather under 2 GiB");
    std::vector<int> starts(size_);
    std::exclusive_scan(lengths.begin(), lengths.end(), starts.begin(), 0);
    std::string all(starts.back() + lengths.back(), '\0');
    if (!all.empty()) {
      MPI_Iallgatherv(mine.data(), length, MPI_BYTE, all.data(), lengths.data(), starts.data(), MPI_BYTE, communicator_,
                      &request);
      finish(request);
    }
    std::vector<std::string> parts(size_);
    for (int i = 0; i < size_; ++i) parts[i] = all.substr(starts[i], lengths[i]);
    return parts;
  }

  std::unique_ptr<Communicator> connect(const std::vector<Group>& groups) override {
    return make_communicator(communicator_, groups, strict_);
  }

  [[noreturn]] void abort(int exit_status) override {
    MPI_Abort(communicator_, exit_status);
    std::_Exit(exit_status);
  }

 private:
  MPI_Comm communicator_;
  bool strict_;
  int rank_ = 0;
  int size_ = 1;
};

}  // namespace

std::unique_ptr<World> start_world() {
  int is_started = 0;
  MPI_Initialized(&is_started);
  if (is_started != 0) {
    // By a program that links the library. It keeps its own messages and error handler, and finalises MPI itself.
    MPI_Comm own = MPI_COMM_NULL;
    MPI_Comm_dup(MPI_COMM_WORLD, &own);
    return std::make_unique<MpiWorld>(own, false);
  }
  const Deadline deadline = deadline_to("start");
  int provided = 0;
  MPI_Init_thread(nullptr, nullptr, MPI_THREAD_SERIALIZED, &provided);
  auto world = std::make_unique<MpiWorld>(MPI_COMM_WORLD, false);
  world->all_gather("");  // Most libraries connect only now.
  if (provided < MPI_THREAD_FUNNELED && world->rank() == 0) {
    std::fputs(
        "warning: this MPI does not promise to work beside other threads (MPI_THREAD_FUNNELED), which cinch has\n",
        stderr);
  }
  return world;
}

std::string library() {
  std::string text(MPI_MAX_LIBRARY_VERSION_STRING, '\0');
  int length = 0;
  MPI_Get_library_version(text.data(), &length);
  text.resize(std::min(text.find('\0'), text.find_first_of(",\n")));
  std::ranges::replace(text, '\t', ' ');
  return text;
}

std::unique_ptr<World> first_ranks(int size, bool strict) {
  int rank = 0;
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  MPI_Comm part = MPI_COMM_NULL;
  MPI_Comm_split(MPI_COMM_WORLD, rank < size ? 0 : MPI_UNDEFINED, rank, &part);
  return part == MPI_COMM_NULL ? nullptr : std::make_unique<MpiWorld>(part, strict);
}

}  // namespace cinch::distributed::mpi
