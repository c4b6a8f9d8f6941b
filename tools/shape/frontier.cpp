#include "tools/shape/frontier.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <optional>

#include "core/clock.h"
#include "core/error.h"
#include "core/text.h"
#include "model/widths.h"
#include "parallel/view/view.h"
#include "tools/shape/costs.h"
#include "tools/shape/shape.h"

namespace cinch::tools {
namespace {

constexpr size_t kMaxProfiles = 256;
// Of the budget, under which a profile gets a warning.
constexpr double kLeastShare = 0.75;

// A profile before it has a width.
struct Outline {
  std::string name;
  std::string shape;
  int64_t layers = 0;
  double ratio = 1;
  double waist = 0;  // Of a bowtie, as a share of the depth.
};

void add_outlines(const ShapeRequest& request, const std::string& shape, int64_t layers, std::vector<Outline>& all) {
  const std::string depth = request.depths.size() > 1 ? fmt::format("-L{}", layers) : "";
  const auto add = [&](const std::string& name, double ratio, double waist) {
    if (std::ranges::count(all, name + depth, &Outline::name) == 0)
      all.push_back({name + depth, shape, layers, ratio, waist});
  };
  if (shape == "constant") return add(shape, 1, 0);
  for (const double ratio : request.ratios) {
    for (const double waist : request.waists) {
      const bool has_several = shape == "bowtie" && request.waists.size() > 1;
      add(fmt::format("{}-{}{}", shape, ratio, has_several ? fmt::format("-at-{}", waist) : ""), ratio, waist);
    }
  }
}

// The first is of constant width.
std::vector<Outline> list_outlines(const ShapeRequest& request, const SettingsNode& tree) {
  Keys shapes = std::ranges::count(request.shapes, "all") > 0 ? model::width_shapes() : request.shapes;
  shapes.insert(shapes.begin(), "constant");
  std::vector<Outline> outlines;
  for (const std::string& depth : request.depths.empty() ? Keys{tree.find("model.layers")->text} : request.depths) {
    const int64_t layers = Proportions(train::with(tree, {"model.layers=" + depth})).layers();
    for (const std::string& shape : shapes) {
      add_outlines(request, shape, layers, outlines);
      if (outlines.size() <= kMaxProfiles) continue;
      throw InputError("these are over {} profiles; give fewer --layers, --ratios or --waists", kMaxProfiles);
    }
  }
  return outlines;
}

class Sizer {
 public:
  Sizer(const ShapeRequest& request, const SettingsNode& tree, ShapeWish& wish)
      : request_(request),
        tree_(tree),
        proportions_(tree),
        parameters_(wish.parameters()),
        backbone_only_(wish.is_for_backbone()),
        aspect_(wish.aspect()),
        quantum_(wish.quantum(proportions_)),
        guess_(proportions_.width()) {}

  // The constant width moves in coarse steps, and may leave a tenth of the budget unused. Its rivals get no more.
  void match(const SizedProfile& baseline) { ceiling_ = baseline.budget_share; }

  // Costs grow about as the square of the width, so a few guesses find it, and each may take a search for a layout. A
  // width that is refused is too narrow, as for the quantum or the tensor degree, unless a narrower one was taken.
  SizedProfile widest(const Outline& outline) {
    constexpr int kGuesses = 5;
    std::optional<SizedProfile> best;
    std::string problem;
    bool is_bound = false;  // By the budget or the memory, and not by a limit.
    // No layer of a profile need have its reference width, which so can come nearer.
    const int64_t step = outline.shape == "constant" ? quantum_ : quantum_ / std::gcd<int64_t>(quantum_, 4);
    int64_t low = 0;
    int64_t high = model::kMaxWidth / step + 1;
    for (int64_t steps = guess_ / step, tries = 1; high - low > 1; ++tries) {
      steps = std::clamp(steps, low + 1, high - 1);
      double share = best ? 2 : 0.5;
      try {
        const SizedProfile profile = sized(outline, steps * step);
        share = profile.budget_share / ceiling_;
        if (share <= 1) best = profile;
        if (share > 1) problem = over_budget(profile);
        is_bound = is_bound || share > 1;
      } catch (const InputError& error) {
        if (problem.empty()) problem = error.what();
      }
      (share <= 1 ? low : high) = steps;
      const double guess = std::min(static_cast<double>(steps) / std::sqrt(share), static_cast<double>(high));
      steps = tries < kGuesses ? static_cast<int64_t>(guess) : std::midpoint(low, std::min(high, 3 * low + 2));
    }
    if (!best) throw InputError("{}", problem);
    if (!is_bound) {
      throw InputError(
          "at width {}, the most that the limits allow, it uses only {:.2g} of the budget; lower that. FLOPs are "
          "per token, seconds per step, and KV bytes per sequence",
          best->width, best->budget_share);
    }
    guess_ = best->width;
    if (best->layout.empty()) plan(read(*best), *best);
    return *best;
  }

 private:
  std::string over_budget(const SizedProfile& profile) const {
    if (!profile.fits) return fmt::format("at width {} it does not fit the memory; take more --ranks", profile.width);
    return fmt::format("at width {} it takes {:.3g} times {}; raise the budget, or lower --layers or --quantum",
                       profile.width, profile.budget_share / ceiling_,
                       ceiling_ < 1 ? "what the baseline does" : "the budget");
  }

  train::RunSettings read(const SizedProfile& profile) const {
    const SettingsNode tree = train::with(tree_, profile.overrides);
    train::check_scales(tree);
    return read_for_plan(request_, tree);
  }

  std::string widths_of(const Outline& outline, int64_t layers) const {
    if (outline.shape == "constant") return "null";
    const bool has_waist = outline.shape == "bowtie" && layers > 2;
    return fmt::format(
        "{{shape: {}, bottleneck_ratio: {}{}, quantum: {}}}", outline.shape, outline.ratio,
        has_waist ? fmt::format(", bottleneck_layer: {}", model::waist_layer(outline.waist, layers)) : "", quantum_);
  }

  // Returns how full the fullest rank is.
  static double plan(const train::RunSettings& run, SizedProfile& profile) {
    const parallel::Choice choice = parallel::choose_plan(run.request, run.workload());
    profile.step_seconds = choice.plan.simulation.seconds;
    profile.layout = parallel::summary(choice.plan.layout);
    profile.fits = choice.candidates.front().fits;
    return choice.candidates.front().fullness;
  }

  // It is planned only if that decides whether it meets the budget.
  SizedProfile sized(const Outline& outline, int64_t width) const {
    const int64_t layers =
        aspect_ ? std::max<int64_t>(1, std::llrint(static_cast<double>(width) / *aspect_)) : outline.layers;
    SizedProfile profile{outline.name, proportions_.at(layers, width).overrides, width};
    profile.overrides.push_back("model.widths=" + widths_of(outline, layers));
    const train::RunSettings run = read(profile);
    const ParameterCount count = count_parameters(run.model);
    profile.widths = run.model.widths;
    profile.parameters = count.total;
    profile.flops_per_token = flops_per_token(run);
    profile.kv_bytes = kv_cache_bytes(run);
    const auto hold = [&](auto cost, std::optional<double> budget) {
      if (budget) profile.budget_share = std::max(profile.budget_share, static_cast<double>(cost) / *budget);
    };
    hold(backbone_only_ ? count.backbone : count.total, parameters_);
    hold(profile.flops_per_token, request_.flops);
    hold(profile.kv_bytes, request_.kv_bytes);
    if (!request_.seconds || profile.budget_share > ceiling_) return profile;
    const double fullness = plan(run, profile);
    hold(profile.step_seconds, request_.seconds);
    if (!profile.fits) hold(fullness, 1);
    return profile;
  }

  const ShapeRequest& request_;
  const SettingsNode& tree_;
  Proportions proportions_;
  std::optional<double> parameters_;
  bool backbone_only_;
  std::optional<double> aspect_;
  int64_t quantum_;
  int64_t guess_;       // The last answer.
  double ceiling_ = 1;  // As a share of the budget.
};

// Defaults stay out, so that they follow each profile. A file's `output` is a run's, and no place for a sweep.
ResolvedSettings given_settings(const ShapeRequest& request, const SettingsNode& tree,
                                const ResolvedSettings& resolved) {
  const bool names_output = train::with({}, request.config.overrides).find("output") != nullptr;
  ResolvedSettings given;
  for (const auto& [key, value] : resolved.entries()) {
    const SettingsNode* node = tree.find(key.ends_with(".kind") ? key.substr(0, key.rfind('.')) : key);
    if (node == nullptr || (key == "output" && !names_output) || key.starts_with("model.widths")) continue;
    given.set(key, node->text == "auto" ? "auto" : value);
  }
  return given;
}

void mark_efficient(std::vector<SizedProfile>& profiles) {
  const auto is_as_good = [](const SizedProfile& one, const SizedProfile& other) {
    return one.parameters >= other.parameters && one.flops_per_token <= other.flops_per_token &&
           one.step_seconds <= other.step_seconds && one.kv_bytes <= other.kv_bytes;
  };
  for (SizedProfile& one : profiles) {
    one.is_efficient = std::ranges::none_of(
        profiles, [&](const SizedProfile& other) { return is_as_good(other, one) && !is_as_good(one, other); });
  }
}

void add_warnings(Frontier& frontier) {
  const std::vector<SizedProfile>& profiles = frontier.profiles;
  if (const auto over = std::ranges::find(profiles, false, &SizedProfile::fits); over != profiles.end()) {
    frontier.warnings.push_back(
        fmt::format("{} does not fit the memory of {} of {}, so its time is void; take more --ranks", over->name,
                    counted(frontier.ranks, "rank"), printable(frontier.machine)));
  }
  const SizedProfile least = std::ranges::min(profiles, {}, &SizedProfile::budget_share);
  if (least.budget_share >= kLeastShare) return;
  frontier.warnings.push_back(
      fmt::format("{} uses only {:.2g}% of the budget, as the next width is over it, over the memory or over a limit; "
                  "a smaller --quantum may get nearer",
                  least.name, 100 * least.budget_share));
}

}  // namespace

Frontier find_frontier(const ShapeRequest& request, SettingsNode tree) {
  const SettingsNode* quantum = tree.find("model.widths.quantum");
  if (quantum != nullptr && tree.find("shape.quantum") == nullptr)
    tree = train::with(tree, {"shape.quantum=" + quantum->text});
  ShapeWish wish(tree);
  const train::RunSettings given = read_for_plan(request, tree);
  if (request.kv_bytes && !given.model.has_attention()) {
    throw InputError("--kv-bytes: only model.kind = transformer has a KV cache; give another budget");
  }
  const parallel::Machine machine = given.workload().machine;
  Frontier frontier{.machine = machine.name,
                    .is_measured = machine.measured,
                    .ranks = given.request.ranks(),
                    .precision = device::precision_name(given.execution.dtype),
                    .settings = given_settings(request, tree, given.resolved),
                    .schedule = given.schedule,
                    .seed = given.loop.seed};
  Sizer sizer(request, tree, wish);
  const std::vector<Outline> outlines = list_outlines(request, tree);
  Clock::time_point shown = Clock::now();
  for (size_t i = 0; i < outlines.size(); ++i) {
    try {
      const SizedProfile profile = sizer.widest(outlines[i]);
      if (i == 0) sizer.match(profile);
      const auto same = std::ranges::find(frontier.profiles, profile.widths, &SizedProfile::widths);
      if (same != frontier.profiles.end())
        throw InputError("its layers round to those of {}; lower --quantum", same->name);
      frontier.profiles.push_back(profile);
    } catch (const InputError& error) {
      if (i == 0) throw InputError("no constant width meets the budget: {}", error.what());
      frontier.warnings.push_back(fmt::format("{} is left out: {}", outlines[i].name, error.what()));
    }
    if (seconds_since(shown) < 5) continue;
    fmt::print(stderr, "sized {} of {} profiles\n", i + 1, outlines.size());
    shown = Clock::now();
  }
  mark_efficient(frontier.profiles);
  add_warnings(frontier);
  return frontier;
}

}  // namespace cinch::tools
