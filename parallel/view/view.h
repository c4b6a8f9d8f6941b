#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "parallel/plan/choice.h"
#include "parallel/runtime/tracer.h"

// A plan as people and their programs read it.
namespace cinch::parallel {

// What tells a trace, and a trace without measurements from other programs' files.
inline constexpr const char* kTraceMark = R"({"format":1,"displayTimeUnit":"ms",)";
inline constexpr const char* kPredictedTraceMark = R"("otherData":{"source":"cinch plan"},)";

// facts.cpp

// Bytes in one step of one replica.
struct Traffic {
  // Pipeline: between two pipeline ranks, both ways. The others: what each rank of one pipeline rank sends.
  enum class Kind { Pipeline, Tensor, Context, Experts, Replicas, Muon };

  Kind kind = Kind::Pipeline;
  int pipeline_rank = 0;
  int other = 0;
  double bytes = 0;
  bool between_nodes = false;
};

const char* name_of(Traffic::Kind kind);
std::vector<Traffic> list_traffic(const Plan& plan);
// Per token, summed over the forward transfers between pipeline ranks.
int64_t stream_values(const Plan& plan);

// In bytes, on the rank that has the least to spare.
struct MemoryUse {
  int rank = 0;
  int64_t weights = 0;
  int64_t gradients = 0;
  int64_t optimizer = 0;
  int64_t activations = 0;  // With messages, gathered weights and all other tensors.
  int64_t libraries = 0;
  int64_t room = 0;  // For all but the libraries.

  int64_t tensors() const { return weights + gradients + optimizer + activations; }
};

MemoryUse memory_use(const Plan& plan, const std::vector<int64_t>& rank_bytes);
// Of the simulated step, on GPUs of a known peak.
std::optional<double> simulated_mfu(const Plan& plan);
// Where a stage begins and ends, in whole or half layers.
std::pair<double, double> layers_of(const Plan& plan, const Stage& stage);
std::string name_of(const Plan& plan, const Event& pass);

// text.cpp

std::string summary(const Layout& layout);
// The widths, the parameters, the pipeline ranks and their balance.
std::string plan_text(const Plan& plan, const std::vector<int64_t>& rank_bytes);
// Such as "25,000 steps in 23.0 hours, 736 GPU-hours".
std::string duration_text(const Plan& plan, int64_t steps);
// plan_text(), with the duration of more than one step, the schedule, the links and the candidates.
std::string choice_text(const Choice& choice, const std::vector<int64_t>& rank_bytes, int64_t steps);

// pictures.cpp

// A bar chart with a column per sublayer, or fewer for a deep model, over a ruler that marks the stages.
std::string width_chart(const Plan& plan);
std::string schedule_chart(const Plan& plan);

// json.cpp

std::string plan_json(const Plan& plan, const std::vector<int64_t>& rank_bytes, const std::string& device,
                      const std::vector<Candidate>& candidates = {});

// trace.cpp

// A rank's spans as events of a Chrome trace.
std::string trace_events(const Plan& plan, int rank, const std::vector<Span>& spans);
// The predicted step as one process, beside the ranks' measured events, if there are any, as another.
std::string chrome_trace(const Plan& plan, const std::vector<std::string>& measured = {});

}  // namespace cinch::parallel
