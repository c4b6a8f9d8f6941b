#include "tools/grow/loss.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "core/progress_bar.h"
#include "device/cpu/backend.h"
#include "io/checkpoint/checkpoint.h"
#include "tools/analyze/depth/runner.h"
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
    const float greatest = *std::max_element(logits.begin(), logits.end());
    if (greatest > most) sum *= std::exp(std::exchange(most, greatest) - greatest);
    for (const float logit : logits) sum += std::exp(static_cast<float>(logit - most));
    if (Range{0, std::ssize(logits)}.contains(target_index)) target = logits[target_index];
  }
  double loss() const { return most + std::log(sum) - target; }
};

// Takes a batch through the model's own units, each unit over all sequences before the next one is read. The two ends
// are those of a model with a small vocabulary, which stands for some rows of the real one.
class Pass {
 public:
  Pass(const Source& source, const io::Samples& samples, int64_t length)
      : source_(source),
        model_(source.blueprint.model()),
        samples_(samples),
        length_(length),
        backend_(device::cpu::make_backend()),
        subject_{model_, {}, {.documents = !samples.positions().empty()}, *backend_},
        runner_(subject_, length, [](double /*flops*/) {}),
        slices_(samples.tokens().size() / length),
        places_(samples.tokens().size()) {
    std::iota(places_.begin(), places_.end(), 0);
  }

  // Returns one for each token. The meter counts layers.
  std::vector<Softmax> run(ProgressBar& progress) {
    embed();
    const model::UnitBuilder steps(model_, runner_.placement());
    for (int64_t layer = 0; layer <= model_.layers(); ++layer) {
      for (model::ProbedUnit& step : layer < model_.layers() ? steps.layer(layer) : steps.ending()) {
        load(step.unit, 0);
        run_all({std::move(step)});
      }
      if (layer < model_.layers()) progress.add(1);
    }
    return read_out();
  }

 private:
  model::ModelSettings with_vocabulary(int64_t rows) const {
    model::ModelSettings small = model_;
    small.vocab = rows;
    return small;
  }

  float* make_room(const model::Weight& weight) {
    const int64_t bytes = weight.rows() * weight.cols() * device::kF32Bytes;
    std::byte* const data = weights_.emplace_back(backend_->allocate(bytes, "a layer's weights")).get();
    subject_.weights[weight.parts.front().parameter.shape.name] = data;
    return reinterpret_cast<float*>(data);
  }

  // In f32 no weight is padded.
  void load(const model::Unit& unit, int64_t first_row) {
    weights_.clear();
    for (const model::Weight& weight : unit.weights) {
      float* next = make_room(weight);
      for (const model::WeightPart& part : weight.parts) {
        for (const Box& box : row_blocks(part.box)) {
          const std::span<float> values(std::exchange(next, next + box.size()), box.size());
          source_.read(io::kWeightsState, part.parameter.shape.name, {box.rows.shifted(first_row), box.cols}, values);
        }
      }
    }
  }

  void run_all(const std::vector<model::ProbedUnit>& steps,
               const std::function<void(int64_t, const model::Probes&)>& visit = {}) {
    for (int64_t row = 0; row < std::ssize(slices_); ++row) {
      const auto own = [&](std::span<const int32_t> all) {
        return all.empty() ? all : all.subspan(row * length_, length_);
      };
      runner_.set_passage({own(places_), own(samples_.targets()), own(samples_.positions())});
      runner_.run(steps, slices_[row], {}, [&](const model::Probes& shown) {
        if (visit) visit(row, shown);
      });
    }
  }

  // From a table with a row for each token of the batch.
  void embed() {
    const std::span<const int32_t> tokens = samples_.tokens();
    const model::ModelSettings small = with_vocabulary(std::ssize(tokens));
    const std::vector<model::ProbedUnit> steps = model::UnitBuilder(small, runner_.placement()).embedding();
    const model::Weight& weight = steps.front().unit.weights.front();
    const std::string& name = weight.parts.front().parameter.shape.name;
    float* const table = make_room(weight);
    std::vector<float> values;
    for (const Box& box : row_blocks(source_.blueprint.whole(name))) {
      values.resize(box.size());
      source_.read(io::kWeightsState, name, box, values);
      for (int64_t i = 0; i < std::ssize(tokens); ++i) {
        if (!box.rows.contains(tokens[i])) continue;
        std::copy_n(&values[(tokens[i] - box.rows.begin) * box.cols.end], box.cols.end, &table[i * box.cols.end]);
      }
    }
    run_all(steps);
  }

  std::vector<Softmax> read_out() {
    std::vector<Softmax> softmaxes(places_.size());
    const int64_t most = std::max<int64_t>(1, kMostLogits / std::max(length_, model_.head_width()));
    for (int64_t first = 0; first < model_.vocab; first += most) {
      const model::ModelSettings small = with_vocabulary(std::min(most, model_.vocab - first));
      const std::vector<model::ProbedUnit> steps = model::UnitBuilder(small, runner_.placement()).logits();
      load(steps.front().unit, first);
      run_all(steps, [&](int64_t row, const model::Probes& shown) {
        const depth::Values logits = runner_.read(*shown.logits);
#pragma omp parallel for
        for (int64_t t = 0; t < length_; ++t) {
          softmaxes[row * length_ + t].add(logits.row(t), samples_.targets()[row * length_ + t] - first);
        }
      });
    }
    return softmaxes;
  }

  const Source& source_;
  const model::ModelSettings& model_;
  const io::Samples& samples_;
  int64_t length_;
  std::unique_ptr<device::Backend> backend_;
  depth::Subject subject_;
  depth::Runner runner_;
  std::vector<depth::Runner::Slices> slices_;  // Of each sequence.
  std::vector<int32_t> places_;                // Each token's own number, which the embedding takes for its id.
  std::vector<device::Memory> weights_;
};

}  // namespace

Probe::Probe(const train::RunSettings& run, const std::vector<std::string>& files, int64_t tokens,
             const io::Manifest& manifest)
    : settings_(run.data), position_(manifest.position.sequences), sequences_(ceil_div(tokens, run.data.sequence)) {
  settings_.is_unscreened = files.empty() && train::is_unscreened(manifest);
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
  if (!held_out().parts().empty()) sequences_ = held_out().count();
}

double Probe::loss(const Source& source, std::FILE* log) const {
  const io::HeldOut& valid = held_out();
  const bool is_held_out = !valid.parts().empty();
  const int64_t length = settings_.sequence;
  const int64_t batch = std::max<int64_t>(1, kBatchTokens / length);
  std::vector<double> losses(std::max<size_t>(1, valid.parts().size()));
  std::vector<double> targets(losses.size());
  ProgressBar progress(log, "evaluated", ceil_div(sequences_, batch) * source.blueprint.model().layers(),
                       [](int64_t count) { return counted(count, "layer"); });
  io::Samples samples(settings_);
  for (int64_t first = 0; first < sequences_; first += batch) {
    const int64_t rows = std::min(batch, sequences_ - first);
    samples.reset(rows);
    for (int64_t row = 0; row < rows; ++row) {
      is_held_out ? valid.read(first + row, samples, row) : training_->read(position_ + first + row, samples, row);
    }
    const std::vector<Softmax> softmaxes = Pass(source, samples, length).run(progress);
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
