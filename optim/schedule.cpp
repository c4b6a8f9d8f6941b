#include "optim/schedule.h"

#include <algorithm>
#include <cmath>
#include <numbers>

namespace cinch::optim {
namespace {

double after_warmup(const Schedule& schedule, int64_t t) {
  const auto progress = [&](int64_t start) {
    return t <= start ? 0.0 : static_cast<double>(t - start) / static_cast<double>(schedule.steps - start);
  };
  const auto towards_final = [&](double part) { return schedule.peak * std::lerp(1.0, schedule.final_ratio, part); };
  switch (schedule.kind) {
    case Schedule::Kind::Power:
      return std::min(schedule.peak, schedule.a * std::pow(static_cast<double>(t) * schedule.c, schedule.b));
    case Schedule::Kind::Cosine:
      return towards_final((1 - std::cos(std::numbers::pi * progress(schedule.warmup))) / 2);
    case Schedule::Kind::WarmupStableDecay:
      return towards_final(progress(std::max(schedule.warmup, schedule.steps - schedule.decay)));
    default:
      return schedule.peak;
  }
}

}  // namespace

Keys Schedule::keys() {
  return {"optimizer.lr",
          "optimizer.schedule.kind",
          "optimizer.schedule.warmup",
          "optimizer.schedule.decay",
          "optimizer.schedule.final_ratio",
          "optimizer.schedule.a",
          "optimizer.schedule.b",
          "optimizer.schedule.c"};
}

double Schedule::read_peak(Settings& settings) { return settings.real("optimizer.lr", kNonNegative, 1e-3); }

Schedule Schedule::read(Settings& settings, int64_t steps) {
  Schedule schedule{.peak = read_peak(settings), .steps = steps};
  const std::string kind = settings.choice("optimizer.schedule.kind", {"constant", "power", "cosine", "wsd"});
  schedule.warmup = settings.integer("optimizer.schedule.warmup", {.min = 0}, 0);
  if (kind == "power") {
    schedule.kind = Kind::Power;
    schedule.a = settings.real("optimizer.schedule.a", kPositive);
    schedule.b = settings.real("optimizer.schedule.b", {.min = -kPositive.max, .max = 0});
    schedule.c = settings.real("optimizer.schedule.c", kPositive);
  } else if (kind == "cosine") {
    schedule.kind = Kind::Cosine;
    schedule.final_ratio = settings.real("optimizer.schedule.final_ratio", {.max = 1}, 0.1);
  } else if (kind == "wsd") {
    schedule.kind = Kind::WarmupStableDecay;
    schedule.decay = settings.integer("optimizer.schedule.decay", {.min = 0});
    schedule.final_ratio = settings.real("optimizer.schedule.final_ratio", {.max = 1}, 0);
  }
  return schedule;
}

double Schedule::lr(int64_t finished) const {
  if (finished >= warmup) return after_warmup(*this, finished);
  return after_warmup(*this, warmup) * static_cast<double>(finished) / static_cast<double>(warmup);
}

}  // namespace cinch::optim
