// The outline is that of Roberts, Yaida and Hanin, and the estimators are ours.
#include "tools/analyze/criticality/tune.h"

#include <algorithm>

#include "core/yaml.h"
#include "model/scaling/critical_point.h"

namespace cinch::tools::criticality {
namespace {

// Mean squares over the draws.
struct RowMeans {
  Estimate input, output, added, perpendicular;
  std::map<Role, Estimate> outputs;
};

class Tuner {
 public:
  Tuner(Stack& stack, device::Backend& backend, const Trials& trials, double added)
      : stack_(stack), runner_(stack, backend), trials_(trials), added_(added), streams_(trials.count) {
    runner_.set_batch(trials.batch(0));
    if (stack.is_plain())
      kernel_ = model::critical_point(stack.model.activation).value_or(model::CriticalPoint{}).kernel;
  }

  Tuning run() {
    ProgressBar progress = progress_of("tuned", stack_, trials_);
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
        runner_.forward(row.unit);
        streams_[draw] = runner_.save_all();
        progress.add(1);
      }
    }
    return std::move(tuning_);
  }

 private:
  void start(int64_t draw) {
    runner_.set_weights(drawn_weights(Random(trials_.seed, "tuning").bits(draw)));
    runner_.clear_stream();
    runner_.restore(streams_[draw]);
  }

  RowMeans read(const Row& row) {
    RowMeans means;
    for (int64_t draw = 0; draw < trials_.count; ++draw) {
      start(draw);
      const RowValues values = run_row(stack_, row, runner_, [&](const Parameter& matrix, const Values& output) {
        means.outputs[matrix.role].add(mean_square(output));
      });
      means.output.add(mean_square(values.output));
      if (!values.input.empty()) means.input.add(mean_square(values.input));
      if (!values.added.empty()) means.added.add(mean_square(values.added));
      if (row.kind != Kind::Linear) continue;
      const Random random = Random(trials_.seed, row.unit.name).fork(draw);
      means.perpendicular.add(perpendicular_gain(row, runner_, stack_.placement.tokens, random));
    }
    return means;
  }

  // Gives each of the row's tensors of one role the scale that `change` returns for it.
  void set_scales(Row& row, Role role, const std::function<double(Parameter&)>& change) {
    for (model::Weight& weight : row.unit.weights) {
      for (auto& [parameter, box] : weight.parts) {
        if (parameter.role != role) continue;
        parameter.init_scale = change(parameter);
        tuning_.stds[parameter.shape.name] =
            parameter.init_scale / (parameter.init == Init::Uniform ? std::sqrt(3.0) : 1);
      }
    }
  }

  // Multiplies their variance.
  void multiply(Row& row, Role role, double factor) {
    set_scales(row, role, [&](const Parameter& parameter) {
      if (std::isnormal(factor) && factor > 0) return parameter.init_scale * std::sqrt(factor);
      throw InputError(
          "cannot tune {}: its output is zero or not finite; start it from a standard deviation such as 0.02",
          parameter.shape.name);
    });
  }

  // The embedding, or a projection that widens the stream.
  void tune_entry(Row& row) {
    if (row.last_matrix() == nullptr) return;
    const Role role = row.last_matrix()->role;
    RowMeans means = read(row);
    const double first = kernel_.value_or(0) > 0 ? *kernel_ : 1;
    multiply(row, role,
             row.kind == Kind::Embedding ? first / means.output.mean : means.input.mean / means.outputs[role].mean);
  }

  // A fresh last matrix has zero mean, so the mean of h R is zero, and taking it as measured would only add noise.
  double tune_branch(Row& row) {
    const Role last = row.last_matrix()->role;
    for (const auto& [role, square] : read(row).outputs) {
      if (role != last) multiply(row, role, 1 / square.mean);
    }
    RowMeans means = read(row);
    if (!row.probes.rule || row.probes.rule->output_norm) {
      multiply(row, last, 1 / means.outputs[last].mean);
      return NAN;
    }
    const double target = added_ * static_cast<double>(row.channels) / static_cast<double>(stack_.channels(row.kind));
    multiply(row, last, target / means.added.mean);
    return target;
  }

  // Where any mean square will do, the weights keep it. Otherwise they make the perpendicular gain 1, and the bias
  // restores K*.
  void tune_plain(Row& row) {
    const double kept = stack_.model.skip * stack_.model.skip;
    const Role weights = row.last_matrix()->role;
    const auto set_bias = [&](double variance) {
      set_scales(row, Role::PlainBias, [&](Parameter& parameter) {
        parameter.init = Init::Normal;
        return std::sqrt(variance);
      });
    };
    set_bias(0);
    const RowMeans means = read(row);
    const double input = means.input.mean;
    if (!kernel_) return multiply(row, weights, (1 - kept) * input / means.added.mean);
    const double factor = (1 - kept) / (means.perpendicular.mean - kept);
    multiply(row, weights, factor);
    if (*kernel_ == 0) return;
    const double bias = *kernel_ - kept * input - factor * means.added.mean;
    set_bias(std::max(bias, 0.0));
    if (is_warned_ || (bias >= 0 && stack_.model.bias)) return;
    is_warned_ = true;
    tuning_.warnings.push_back(fmt::format("{}: K* = {:.4g} takes a bias variance of {:.3g}, {}", row.unit.name,
                                           *kernel_, bias,
                                           bias < 0 ? "so it stays 0; more --draws lessen the noise in that"
                                                    : "but there is no bias; set model.bias=true"));
  }

  Stack& stack_;
  StackRunner runner_;
  const Trials& trials_;
  double added_;
  std::vector<StackRunner::Saved> streams_;  // Of each draw, before the row that is being tuned.
  std::optional<double> kernel_;
  bool is_warned_ = false;
  Tuning tuning_;
};

}  // namespace

Tuning tune(Stack stack, device::Backend& backend, const Trials& trials, double added) {
  Tuning tuning = Tuner(stack, backend, trials, added).run();
  const model::ModelSettings& model = stack.model;
  const double logits = model::variance_of(*stack.rows.front().last_matrix()) * static_cast<double>(model.width) /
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
  for (const auto& [name, value] : stds) {
    lines += fmt::format("\n      {}: {}", name, number_yaml(std::stod(fmt::format("{:.6g}", value))));
  }
  kept.set("model.scaling.tuned_for", std::to_string(model::shape_digest(run.model)));
  kept.set("model.scaling.stds", lines);
  std::string yaml = kept.yaml();
  yaml.erase(yaml.find(lines) - 1, 1);  // The space after the colon.
  return kTunedMark + yaml;
}

}  // namespace cinch::tools::criticality
