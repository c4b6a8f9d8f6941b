#include "optim/schedule.h"

#include <algorithm>
#include <cmath>
#include <numbers>

namespace cinch::optim {
namespace {

double after_warmup(const Schedule& schedule, int64_t t) {
  const int64_t length = schedule.steps - schedule.start;
  const auto progress = [&](int64_t start) {
    return t <= start ? 0.0 : static_cast<double>(t - start) / static_cast<double>(length - start);
  };
  const auto towards_final = [&](double part) { return schedule.peak * std::lerp(1.0, schedule.final_ratio, part); };
  switch (schedule.kind) {
    case Schedule::Kind::Power:
      return std::min(schedule.peak, schedule.a * std::pow(static_cast<double>(t) * schedule.c, schedule.b));
    case Schedule::Kind::Cosine:
      return towards_final((1 - std::cos(std::numbers::pi * progress(schedule.warmup))) / 2);
    case Schedule::Kind::WarmupStableDecay:
      return towards_final(progress(std::max(schedule.warmup, length - schedule.decay)));
    case Schedule::Kind::Linear:
      return towards_final(progress(schedule.warmup));
    default:
      return schedule.peak;
  }
}

void read_span(Settings& settings, const std::string& key, std::optional<int64_t> fallback, int64_t& steps,
               double& share) {
  if (settings.is(key, "1.0")) settings.refuse(key, "this may mean one step or all; write 1, or a share such as 0.999");
  if (settings.is_fraction(key)) {
    share = settings.real(key, kBelowOne);
  } else {
    steps = settings.integer(key, {.min = 0}, fallback);
  }
}

}  // namespace

Keys Schedule::keys() {
  return {"optimizer.lr",
          "optimizer.schedule.kind",
          "optimizer.schedule.start",
          "optimizer.schedule.warmup",
          "optimizer.schedule.decay",
          "optimizer.schedule.final_ratio",
          "optimizer.schedule.a",
          "optimizer.schedule.b",
          "optimizer.schedule.c"};
}

double Schedule::read_peak(Settings& settings) { return settings.real("optimizer.lr", kNonNegative, 1e-3); }

Schedule Schedule::read(Settings& settings, int64_t steps) {
  Schedule schedule{.peak = read_peak(settings)};
  const std::string kind = settings.choice("optimizer.schedule.kind", {"constant", "power", "cosine", "wsd", "linear"});
  if (settings.has("optimizer.schedule.start")) {
    const std::optional<int64_t> start = settings.integer_or("branch", "optimizer.schedule.start", {.min = 0});
    schedule.start = start.value_or(0);
    schedule.starts_at_branch = !start;
  }
  read_span(settings, "optimizer.schedule.warmup", 0, schedule.warmup, schedule.warmup_share);
  if (kind == "power") {
    schedule.kind = Kind::Power;
    schedule.a = settings.real("optimizer.schedule.a", kPositive);
    schedule.b = settings.real("optimizer.schedule.b", {.min = -kPositive.max, .max = 0});
    schedule.c = settings.real("optimizer.schedule.c", kPositive);
  } else if (kind == "cosine") {
    schedule.kind = Kind::Cosine;
    schedule.final_ratio = settings.real("optimizer.schedule.final_ratio", {.max = 1}, 0.1);
  } else if (kind != "constant") {
    schedule.kind = kind == "wsd" ? Kind::WarmupStableDecay : Kind::Linear;
    if (kind == "wsd") read_span(settings, "optimizer.schedule.decay", {}, schedule.decay, schedule.decay_share);
    schedule.final_ratio = settings.real("optimizer.schedule.final_ratio", {.max = 1}, 0);
  }
  schedule.lay_out(schedule.start, steps);
  return schedule;
}

void Schedule::lay_out(int64_t first, int64_t last) {
  start = first;
  steps = last;
  const auto steps_in = [&](double share) {
    return std::max<int64_t>(1, std::llround(share * static_cast<double>(last - first)));
  };
  if (warmup_share > 0) warmup = steps_in(warmup_share);
  if (decay_share > 0) decay = steps_in(decay_share);
}

double Schedule::lr(int64_t finished) const {
  const int64_t t = std::max<int64_t>(0, finished - start);
  if (t >= warmup) return after_warmup(*this, t);
  return after_warmup(*this, warmup) * static_cast<double>(t) / static_cast<double>(warmup);
}

}  // namespace cinch::optim
