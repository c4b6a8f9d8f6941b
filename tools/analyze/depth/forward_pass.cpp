#include "tools/analyze/depth/forward_pass.h"

#include <algorithm>

namespace cinch::tools::depth {

void Walk::run(const std::vector<model::ProbedUnit>& some, const Runner::Visit& visit) {
  runner_.run(some, slices_, names_, visit);
}

void Walk::start(const Passage& passage) {
  runner_.set_passage(passage);
  runner_.clear(slices_);
  surgery_ = {};
  names_.clear();
  cut_ = 0;
  run(steps().start());
}

void Walk::follow(const Walk& other, const model::Intervention& surgery) {
  const Subject& subject = runner_.subject();
  runner_.copy(slices_, other.slices_);
  surgery_ = surgery;
  names_ = surgery.first < 0 ? Runner::Names() : model::swapped_names(subject.model, subject.tensors, surgery);
  cut_ = other.cut_;
}

void Walk::pass_layer(const Runner::Visit& visit) { run(steps().layer(cut_++), visit); }

void Walk::pass_rest(const Runner::Visit& visit) {
  while (!is_at_end()) pass_layer(visit);
}

Values Walk::state() {
  Values whole;
  run(steps().state(cut_), [&](const model::Probes& shown) {
    const int64_t width = shown.state.front().width();
    whole.rows = runner_.placement().tokens;
    whole.cols = width * std::ssize(shown.state);
    whole.all.resize(whole.rows * whole.cols);
    for (int64_t index = 0; index < std::ssize(shown.state); ++index) {
      const Values piece = runner_.read(shown.state[index]);
      for (int64_t t = 0; t < whole.rows; ++t) {
        std::copy_n(piece.row(t).begin(), width, whole.all.begin() + t * whole.cols + index * width);
      }
    }
  });
  return whole;
}

void Walk::read_out(const Runner::Visit& visit) { run(steps().read_out(cut_), visit); }

Values Walk::logits() {
  Values values;
  read_out();
  run(steps().logits(), [&](const model::Probes& shown) { values = runner_.read(*shown.logits); });
  return values;
}

double Walk::summed_loss() {
  read_out();
  run(steps().head());
  return runner_.summed_loss();
}

}  // namespace cinch::tools::depth
