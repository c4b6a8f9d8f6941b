// The outline is that of Roberts, Yaida and Hanin, and the estimators are ours.
#include "tools/analyze/criticality/tune.h"

#include <algorithm>

#include "core/text.h"
#include "core/yaml.h"
#include "model/scaling/critical_point.h"
#include "model/scaling/tuned_shape.h"

namespace cinch::tools::criticality {
namespace {

// Mean squares over the draws.
struct Reading {
  Mean input, output, added, perpendicular;
  std::map<std::string, Mean> outputs;
};

double mean_of(const Mean& mean) { return mean.estimate().mean; }

class Tuner {
 public:
  Tuner(Stack& stack, device::Backend& backend, const Trials& trials, double added)
      : stack_(stack),
        bench_(stack, backend),
        trials_(trials),
        added_(added),
        streams_(trials.count, bench_.save_all()) {
    bench_.set_batch(trials.batch(0));
    if (stack.is_plain())
      kernel_ = model::critical_point(stack.model.activation).value_or(model::CriticalPoint{}).kernel;
  }

  Tuning run() {
    for (Row& row : stack_.rows) {
      double target = NAN;
      if (row.kind == Kind::Linear) {
        tune_plain(row);
      } else if (row.is_branch()) {
        target = tune_branch(row);
      } else {
        tune_entry(row);
      }
      tuning_.targets.push_back(target);
      for (int64_t draw = 0; draw < trials_.count; ++draw) {
        start(draw);
        bench_.forward(row.unit);
        streams_[draw] = bench_.save_all();
        trials_.progress();
      }
    }
    return std::move(tuning_);
  }

 private:
  void start(int64_t draw) {
    bench_.set_weights(drawn_weights(Random(trials_.seed, "tuning").bits(draw)));
    bench_.restore(streams_[draw]);
  }

  Reading read(const Row& row) {
    Reading reading;
    for (int64_t draw = 0; draw < trials_.count; ++draw) {
      start(draw);
      const Passed passed = pass(stack_, row, bench_, [&](const std::string& group, const Values& output) {
        reading.outputs[group].add(mean_square(output));
      });
      reading.output.add(mean_square(passed.output));
      if (!passed.input.empty()) reading.input.add(mean_square(passed.input));
      if (!passed.added.empty()) reading.added.add(mean_square(passed.added));
      if (row.kind != Kind::Linear) continue;
      const Random random = Random(trials_.seed, row.unit.name).fork(draw);
      reading.perpendicular.add(perpendicular_gain(row, bench_, stack_.placement.tokens, random));
    }
    return reading;
  }

  void set(Parameter& parameter, double scale) {
    parameter.init_scale = scale;
    tuning_.stds[parameter.shape.name] = scale / (parameter.init == Init::Uniform ? std::sqrt(3.0) : 1);
  }

  static void for_group(Row& row, const std::string& group, const std::function<void(Parameter&)>& visit) {
    for (model::Weight& weight : row.unit.weights) {
      for (model::WeightPart& part : weight.parts) {
        if (group_of(part.parameter.shape.name) == group) visit(part.parameter);
      }
    }
  }

  // Multiplies the variance of the row's tensors of one group.
  void multiply(Row& row, const std::string& group, double factor) {
    for_group(row, group, [&](Parameter& parameter) {
      if (!std::isnormal(factor) || factor < 0) {
        throw InputError("cannot tune {}: its output is zero or not finite; start it from a deviation such as 0.02",
                         parameter.shape.name);
      }
      set(parameter, parameter.init_scale * std::sqrt(factor));
    });
  }

  // The embedding, or a projection that widens the stream.
  void tune_entry(Row& row) {
    if (row.last_matrix() == nullptr) return;
    const std::string group = group_of(row.last_matrix()->shape.name);
    Reading reading = read(row);
    const double first = kernel_.value_or(0) > 0 ? *kernel_ : 1;
    multiply(row, group,
             row.kind == Kind::Embedding ? first / mean_of(reading.output)
                                         : mean_of(reading.input) / mean_of(reading.outputs[group]));
  }

  // A fresh last matrix has zero mean, so the mean of h R is zero, and taking it as measured would only add noise.
  double tune_branch(Row& row) {
    const std::string last = group_of(row.last_matrix()->shape.name);
    for (const auto& [group, square] : read(row).outputs) {
      if (group != last) multiply(row, group, 1 / mean_of(square));
    }
    Reading reading = read(row);
    if (!row.probes.rule || row.probes.rule->output_norm) {
      multiply(row, last, 1 / mean_of(reading.outputs[last]));
      return NAN;
    }
    const double target = added_ * static_cast<double>(row.channels) / static_cast<double>(stack_.channels(row.kind));
    multiply(row, last, target / mean_of(reading.added));
    return target;
  }

  // Where any mean square will do, the weights keep it. Otherwise they make the perpendicular gain 1, and the bias
  // restores K*.
  void tune_plain(Row& row) {
    const double kept = stack_.model.skip * stack_.model.skip;
    const std::string weights = group_of(row.last_matrix()->shape.name);
    const auto set_bias = [&](double variance) {
      for_group(row, group_of(row.unit.name + ".bias"), [&](Parameter& parameter) {
        parameter.init = Init::Normal;
        set(parameter, std::sqrt(variance));
      });
    };
    set_bias(0);
    const Reading reading = read(row);
    const double input = mean_of(reading.input);
    if (!kernel_) return multiply(row, weights, (1 - kept) * input / mean_of(reading.added));
    const double factor = (1 - kept) / (mean_of(reading.perpendicular) - kept);
    multiply(row, weights, factor);
    if (*kernel_ == 0) return;
    const double bias = *kernel_ - kept * input - factor * mean_of(reading.added);
    set_bias(std::max(bias, 0.0));
    if (is_warned_ || (bias >= 0 && stack_.model.bias)) return;
    is_warned_ = true;
    tuning_.warnings.push_back(fmt::format("{}: K* = {:.4g} takes a bias variance of {:.3g}, {}", row.unit.name,
                                           *kernel_, bias,
                                           bias < 0 ? "so it stays 0; more --draws lessen the noise in that"
                                                    : "but there is no bias; set model.bias=true"));
  }

  Stack& stack_;
  Bench bench_;
  const Trials& trials_;
  double added_;
  std::vector<Bench::Saved> streams_;  // Of each draw, before the row that is being tuned.
  std::optional<double> kernel_;
  bool is_warned_ = false;
  Tuning tuning_;
};

}  // namespace

Tuning tune(Stack stack, device::Backend& backend, const Trials& trials, double added) {
  Tuning tuning = Tuner(stack, backend, trials, added).run();
  const model::ModelSettings& model = stack.model;
  const double logits = variance_of(*stack.rows.front().last_matrix()) * static_cast<double>(model.width) /
                        std::pow(model.scaling.width_mult, 2);
  if (model.tie_embeddings && logits > 10) {
    tuning.warnings.push_back(
        fmt::format("head: it shares the tuned embedding, which gives logits an RMS of about {:.3g}; set "
                    "model.tie_embeddings=false",
                    std::sqrt(logits)));
  }
  return tuning;
}

std::string tuned_settings(const SettingsNode& given, const train::RunSettings& run, const Tuning& tuning) {
  ResolvedSettings kept;
  for (const auto& [key, value] : run.resolved.entries()) {
    const SettingsNode* node = given.find(key);
    if (key == "output" || key == train::kPlannedKey || (node == nullptr && !key.starts_with("model."))) continue;
    // These two were resolved for this machine.
    kept.set(key, key == "device" || key == "train.precision" ? node->text : value);
  }
  std::map<std::string, double> stds = tuning.stds;
  stds.insert(run.model.scaling.stds.begin(), run.model.scaling.stds.end());
  std::string lines;
  for (const auto& [name, deviation] : stds) {
    lines += fmt::format("\n      {}: {}", name, number_yaml(std::stod(fmt::format("{:.6g}", deviation))));
  }
  kept.set("model.scaling.tuned_for", std::to_string(model::shape_digest(run.model)));
  kept.set("model.scaling.stds", lines);
  std::string yaml = kept.yaml();
  yaml.erase(yaml.find(lines) - 1, 1);  // The space after the colon.
  return kTunedMark + yaml;
}

}  // namespace cinch::tools::criticality
