#include "io/run/metrics.h"

#include <cerrno>
#include <cmath>
#include <fstream>
#include <string>

#include "io/file/atomic_output.h"
#include "io/file/json.h"
#include "io/file/transient_error.h"

namespace cinch::io {

CINCH_TO_JSON(StepMetrics, step, loss, grad_norm, lr, tokens, step_seconds, tokens_per_second, flops_per_second,
              peak_memory_bytes, tensor_memory_bytes, targets)

namespace {

// Up to the end of the last line of a step no later than `step`.
int64_t bytes_through(const fs::path& path, int64_t step) {
  return read_metrics(path, 0, step, [](int64_t /*step*/, const Json& /*line*/) {});
}

// An empty step's zeros would only be a dip in the curves.
void add_events(const Json& line, EventLog& events) {
  std::vector<EventLog::Scalar> scalars;
  for (const auto& item : line.items()) {
    const bool is_shown =
        item.key() != "step" && (!line.contains("empty") || item.key() == "targets" ||
                                 item.key().starts_with("valid_loss") || item.key().starts_with("task/"));
    if (!is_shown || !item.value().is_number() || !std::isfinite(item.value().get<double>())) continue;
    scalars.emplace_back(item.key(), item.value().get<float>());
  }
  events.append(line.at("step"), scalars);
}

void add_validation(const StepMetrics& metrics, Json& line) {
  if (metrics.valid_loss) {
    line["valid_loss"] = *metrics.valid_loss;
    for (const auto& [name, loss] : metrics.set_losses) line["valid_loss/" + name] = loss;
  }
  for (const auto& [name, score] : metrics.tasks) line["task/" + name] = score;
}

}  // namespace

// Callers cut off the rest, so a file that cannot be read must not pass for a short one.
int64_t read_metrics(const fs::path& path, int64_t offset, int64_t last_step, const VisitStep& visit) {
  std::ifstream file(path, std::ios::binary);
  if (!file && errno != ENOENT) fail_to_read("open", path, errno);
  file.seekg(offset);
  int64_t end = offset;
  for (std::string text; std::getline(file, text) && !file.eof();) {
    offset += std::ssize(text) + 1;
    try {
      const Json line = parse_json(text);
      const int64_t step = integer_in(line.at("step"));
      if (step > last_step) break;
      visit(step, line);
      end = offset;
    } catch (const Json::exception&) {
      continue;
    }
  }
  if (file.bad()) fail_to_read("read", path, errno);
  return end;
}

void copy_metrics(const fs::path& from, const fs::path& to, int64_t last_step) {
  const int64_t bytes = bytes_through(from, last_step);
  write_atomically(to, MappedFile(from).bytes().substr(0, bytes));
}

bool is_validation_cut(const fs::path& path, int64_t step) {
  if (!is_present(path)) return false;
  bool is_cut = false;
  read_metrics(path, 0, step, [&](int64_t at, const Json& line) { is_cut = at == step && line.contains("valid_cut"); });
  return is_cut;
}

void complete_validation(const fs::path& path, const StepMetrics& validated) {
  const int64_t step = validated.step;
  const EventLog without_the_step(path.parent_path(), step - 1);
  const MappedFile file(path);
  const std::string_view kept = file.bytes().substr(0, bytes_through(path, step));
  const size_t last_line = kept.rfind('\n', kept.size() - 2) + 1;
  Json line = parse_json(kept.substr(last_line));
  line.erase("valid_cut");
  add_validation(validated, line);
  AtomicFile whole(path);
  whole.write(kept.substr(0, last_line));
  whole.write(line.dump() + "\n");
  whole.commit();
}

MetricsLog::MetricsLog(const fs::path& path, int64_t step)
    : file_(path, bytes_through(path, step)), events_(path.parent_path(), step) {
  if (events_.kept_step() >= step) return;
  read_metrics(path, 0, step, [&](int64_t own, const Json& line) {
    if (own > events_.kept_step()) add_events(line, events_);
  });
}

void MetricsLog::append(const StepMetrics& metrics) {
  Json line = metrics;
  if (metrics.mfu) line["mfu"] = *metrics.mfu;
  if (metrics.targets == 0) line["empty"] = true;
  if (metrics.skipped) line["skipped"] = true;
  if (metrics.valid_cut) line["valid_cut"] = true;
  add_validation(metrics, line);
  for (const auto& [key, norm] : metrics.norms) line[key] = norm;
  if (const std::optional<ExpertMetrics>& experts = metrics.experts) {
    line.update({{"aux_loss", experts->aux_loss},
                 {"router_entropy", experts->router_entropy},
                 {"expert_imbalance", experts->imbalance},
                 {"unused_experts", experts->unused},
                 {"expert_load", experts->load}});
  }
  file_.write(line.dump() + "\n");
  add_events(line, events_);
}

}  // namespace cinch::io
