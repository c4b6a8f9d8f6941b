#include "tools/grow/loss.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <set>

#include "core/progress_bar.h"
#include "device/cpu/backend.h"
#include "io/checkpoint/checkpoint.h"
#include "model/steps.h"
#include "parallel/runtime/weight_loader.h"
#include "tools/eval/token_sources.h"
#include "train/setup/run_data.h"

namespace cinch::tools::grow {
namespace {

// The weights are read once for each batch.
constexpr int64_t kBatchTokens = 8192;
// The logits that exist at a time.
constexpr int64_t kMostLogits = 1 << 22;

// A softmax that meets its logits a few at a time.
struct Softmax {
  double most = -HUGE_VAL;
  double sum = 0;
  double target = 0;

  void add(std::span<const float> logits, int64_t target_index) {
    const float greatest = std::ranges::max(logits);
    if (greatest > most) sum *= std::exp(std::exchange(most, greatest) - greatest);
    for (const float logit : logits) sum += std::exp(static_cast<float>(logit - most));
    if (Range{0, std::ssize(logits)}.contains(target_index)) target = logits[target_index];
  }
  double loss() const { return most + std::log(sum) - target; }
};

// Takes a batch through the model's own units, each unit over all sequences before the next one is read. The two ends
// are those of a model with a small vocabulary, which stands for some rows of the real one.
class LayerwisePass {
 public:
  LayerwisePass(const SourceModel& source, const io::Samples& samples, int64_t length)
      : source_(source),
        model_(source.architecture.model()),
        runner_(*backend_, {{.documents = !samples.positions().empty()}, length, length}),
        slices_(samples.tokens().size() / length) {
    const std::set<int32_t> used(samples.tokens().begin(), samples.tokens().end());
    used_tokens_.assign(used.begin(), used.end());
    for (int64_t row = 0; row < std::ssize(slices_); ++row) {
      const auto own = [&](std::span<const int32_t> all) {
        return all.empty() ? std::vector<int32_t>() : std::vector(&all[row * length], &all[row * length] + length);
      };
      sequences_.push_back({own(samples.tokens()), own(samples.targets()), own(samples.positions())});
      for (int32_t& id : sequences_.back().tokens) {
        id = static_cast<int32_t>(std::ranges::lower_bound(used_tokens_, id) - used_tokens_.begin());
      }
    }
  }

  // Returns one for each token. `progress` counts layers.
  std::vector<Softmax> run(ProgressBar& progress) {
    const model::ModelSettings small = with_vocabulary(std::ssize(used_tokens_));
    loader_.set_source([this](const Parameter& embedding, const Box& box, std::span<float> values) {
      for (const int32_t id : std::span(used_tokens_).subspan(box.rows.begin, box.rows.size())) {
        source_.read(io::kWeightsState, embedding.shape.name, {{id, id + 1}, box.cols}, values.first(box.cols.size()));
        values = values.subspan(box.cols.size());
      }
    });
    run_all(model::UnitBuilder(small, runner_.placement()).embedding());
    read_from_row(0);
    const model::UnitBuilder builder(model_, runner_.placement());
    for (int64_t layer = 0; layer < model_.layers(); ++layer) {
      run_all(builder.layer(layer));
      progress.add(1);
    }
    run_all(builder.ending());
    return read_out();
  }

 private:
  model::ModelSettings with_vocabulary(int64_t rows) const {
    model::ModelSettings small = model_;
    small.vocab = rows;
    return small;
  }

  void read_from_row(int64_t first) {
    loader_.set_source([this, first](const Parameter& parameter, const Box& box, std::span<float> values) {
      source_.read(io::kWeightsState, parameter.shape.name, {box.rows.shifted(first), box.cols}, values);
    });
  }

  void run_all(const std::vector<model::ProbedUnit>& units,
               const std::function<void(int64_t row, const model::Probes&)>& visit = {}) {
    for (const auto& [unit, probes] : units) {
      for (int64_t row = 0; row < std::ssize(sequences_); ++row) {
        runner_.set_batch(sequences_[row]);
        runner_.forward(unit, loader_.load(unit), slices_[row]);
        if (visit) visit(row, probes);
      }
    }
  }

  std::vector<Softmax> read_out() {
    const int64_t length = runner_.placement().tokens;
    std::vector<Softmax> softmaxes(sequences_.size() * length);
    const int64_t most = std::max<int64_t>(1, kMostLogits / std::max(length, model_.head_width()));
    for (int64_t first = 0; first < model_.vocab; first += most) {
      const model::ModelSettings small = with_vocabulary(std::min(most, model_.vocab - first));
      read_from_row(first);
      run_all(model::UnitBuilder(small, runner_.placement()).logits(), [&](int64_t row, const model::Probes& probes) {
        const parallel::HostMatrix logits = runner_.read(*probes.logits);
#pragma omp parallel for
        for (int64_t t = 0; t < length; ++t) {
          softmaxes[row * length + t].add(logits.row(t), sequences_[row].targets[t] - first);
        }
      });
    }
    return softmaxes;
  }

  const SourceModel& source_;
  const model::ModelSettings& model_;
  std::unique_ptr<device::Backend> backend_ = device::cpu::make_backend();
  parallel::EagerRunner runner_;
  parallel::WeightLoader loader_{*backend_, false};
  std::vector<int32_t> used_tokens_;  // Sorted. In the sequences, a token is its index here.
  std::vector<parallel::TokenBatch> sequences_;
  std::vector<parallel::EagerRunner::Slices> slices_;  // Of each sequence.
};

}  // namespace

LossCheck::LossCheck(const train::RunSettings& run, const std::vector<std::string>& files, int64_t tokens,
                     const io::Manifest& manifest)
    : settings_(run.data), position_(manifest.position.sequences), sequences_(ceil_div(tokens, run.data.sequence)) {
  if (files.empty()) train::keep_data_rules(settings_, manifest);
  if (!files.empty()) settings_.valid.clear();
  for (const std::string& file : files) settings_.valid.push_back({.paths = {expand_home(file)}});
  if (settings_.valid.empty()) {
    training_.emplace(settings_, run.model.vocab, run.loop.seed, sequences_);
    train::check_same_training(*training_, manifest);
    train::resume_order(*training_, manifest);
    name_ = (settings_.split > 0 ? "the held-out end of " : "the next batches of ") + names_of(settings_.train);
  } else {
    own_ = io::HeldOut(io::find_valid_files(settings_), settings_, run.model.vocab, sequences_);
    name_ = names_of(settings_.valid);
  }
  if (files.empty()) train::check_same_held_out(held_out().parts(), manifest);
  settings_.packs_records = training_ ? training_->packs_records() : own_.packs_records();
  if (!held_out().parts().empty()) sequences_ = held_out().count();
}

double LossCheck::loss(const SourceModel& source) const {
  const io::HeldOut& valid = held_out();
  const bool is_held_out = !valid.parts().empty();
  const int64_t length = settings_.sequence;
  const int64_t batch = std::max<int64_t>(1, kBatchTokens / length);
  std::vector<double> losses(std::max<size_t>(1, valid.parts().size()));
  std::vector<double> targets(losses.size());
  ProgressBar progress(stderr, "evaluated", ceil_div(sequences_, batch) * source.architecture.model().layers(),
                       [](int64_t count) { return counted(count, "layer"); });
  io::Samples samples(settings_);
  for (int64_t first = 0; first < sequences_; first += batch) {
    const int64_t rows = std::min(batch, sequences_ - first);
    samples.reset(rows);
    for (int64_t row = 0; row < rows; ++row) {
      is_held_out ? valid.read(first + row, samples, row) : training_->read(position_ + first + row, samples, row);
    }
    const std::vector<Softmax> softmaxes = LayerwisePass(source, samples, length).run(progress);
    for (int64_t i = 0; i < rows * length; ++i) {
      if (samples.targets()[i] == io::Samples::kMasked) continue;
      const size_t part = is_held_out ? valid.part_of(first + i / length) : 0;
      losses[part] += softmaxes[i].loss();
      ++targets[part];
    }
  }
  if (std::accumulate(targets.begin(), targets.end(), 0.0) == 0) {
    throw InputError("every target in {} of {} is masked", counted(sequences_, "sequence"), name_);
  }
  return is_held_out ? valid.mean(losses, targets) : losses[0] / targets[0];
}

}  // namespace cinch::tools::grow
