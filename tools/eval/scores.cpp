#include "tools/eval/scores.h"

#include <fmt/core.h>

#include <algorithm>
#include <array>

#include "core/table.h"
#include "core/text.h"
#include "io/file/json.h"

namespace cinch::tools {
namespace {

using io::Json;
using Line = std::vector<std::string>;

constexpr std::array kAccuracies{std::pair{"acc", &ExampleScore::choice},
                                 std::pair{"acc_norm", &ExampleScore::choice_norm}};

struct Accuracy {
  double mean = 0;
  double error = 0;  // The standard error of the mean, from the sample's standard deviation.
};

Accuracy accuracy(const TaskScore& task, int64_t ExampleScore::*choice) {
  const auto count = static_cast<double>(task.examples.size());
  const auto is_right = [&](const ExampleScore& example) { return example.*choice == example.answer; };
  const double mean = static_cast<double>(std::count_if(task.examples.begin(), task.examples.end(), is_right)) / count;
  return {mean, std::sqrt(mean * (1 - mean) / (count - 1))};
}

int64_t truncated(const TaskScore& task) {
  return std::count_if(task.examples.begin(), task.examples.end(), [](const auto& one) { return one.truncated; });
}

LossSum sum_of(const TaskScore& task) {
  LossSum sum;
  for (const ExampleScore& example : task.examples) sum.add(example.endings.front());
  return sum;
}

// With `weighted`, each source that has a weight counts as that many tokens.
LossSum sum_of(const std::vector<SourceScore>& sources, bool weighted) {
  LossSum sum;
  for (const SourceScore& source : sources) {
    const bool scales = weighted && source.weight > 0 && source.sum.tokens > 0;
    sum.add(source.sum, scales ? source.weight / source.sum.tokens : 1);
  }
  return sum;
}

std::string figure(double value) {
  return std::isnan(value) ? "-" : fmt::format(fmt::runtime(value < 1e6 ? "{:.4f}" : "{:.4e}"), value);
}

Line loss_line(Line line, const LossSum& counts, const LossSum& sum) {
  line.insert(line.end(), {with_commas(std::llround(counts.tokens)), figure(sum.loss()), figure(std::exp(sum.loss())),
                           figure(sum.bits_per_byte())});
  return line;
}

// The first column is of names, which may be of any width on a terminal, so it is printed last.
std::string table(std::vector<Line> lines) {
  for (Line& line : lines) std::rotate(line.begin(), line.begin() + 1, line.end());
  return as_table(lines, {0, std::ssize(lines.front()) - 1});
}

void add_losses(const LossSum& counts, const LossSum& sum, Json& json) {
  json["tokens"] = std::llround(counts.tokens);
  json["bytes"] = counts.bytes > 0 ? Json(std::llround(counts.bytes)) : Json();
  json["loss"] = sum.loss();
  json["perplexity"] = std::exp(sum.loss());
  json["bits_per_byte"] = sum.bits_per_byte();
}

Json json_of(const std::vector<SourceScore>& sources) {
  Json json;
  if (sources.empty()) return json;
  add_losses(sum_of(sources, false), sum_of(sources, true), json);
  for (const SourceScore& source : sources) {
    Json entry = {{"name", source.name}, {"weight", source.weight > 0 ? Json(source.weight) : Json()}};
    add_losses(source.sum, source.sum, entry);
    json["sources"].push_back(std::move(entry));
  }
  return json;
}

Json json_of(const ExampleScore& example, bool is_multiple_choice) {
  Json json = {{"line", example.line}, {"truncated", example.truncated}};
  if (!is_multiple_choice) {
    json["tokens"] = std::llround(example.endings.front().tokens);
    json["log_likelihood"] = -example.endings.front().nats;
    return json;
  }
  json.update({{"answer", example.answer}, {"choice", example.choice}, {"choice_norm", example.choice_norm}});
  for (const LossSum& ending : example.endings) json["log_likelihoods"].push_back(-ending.nats);
  return json;
}

Json json_of(const TaskScore& task, bool with_examples) {
  Json json = {{"name", task.name},
               {"kind", task.is_multiple_choice ? "multiple_choice" : "nll"},
               {"examples", task.examples.size()},
               {"truncated", truncated(task)}};
  if (task.is_multiple_choice) {
    for (const auto& [name, choice] : kAccuracies) {
      json[name] = accuracy(task, choice).mean;
      json[name + std::string("_stderr")] = accuracy(task, choice).error;
    }
  } else {
    add_losses(sum_of(task), sum_of(task), json);
  }
  for (const ExampleScore& example : task.examples) {
    if (with_examples) json["per_example"].push_back(json_of(example, task.is_multiple_choice));
  }
  return json;
}

}  // namespace

std::string scores_text(const Scores& scores) {
  std::vector<Line> sources{{"data", "tokens", "loss", "perplexity", "bits/byte"}};
  std::vector<Line> choices{{"task", "examples", "truncated", "acc", "stderr", "acc_norm", "stderr"}};
  std::vector<Line> targets{{"task", "examples", "truncated", "tokens", "loss", "perplexity", "bits/byte"}};
  for (const SourceScore& source : scores.sources) sources.push_back(loss_line({source.name}, source.sum, source.sum));
  if (scores.sources.size() > 1) {
    sources.push_back(loss_line({scores.sources.front().weight > 0 ? "all, by weight" : "all"},
                                sum_of(scores.sources, false), sum_of(scores.sources, true)));
  }
  for (const TaskScore& task : scores.tasks) {
    Line line{task.name, with_commas(std::ssize(task.examples)), with_commas(truncated(task))};
    if (!task.is_multiple_choice) {
      targets.push_back(loss_line(line, sum_of(task), sum_of(task)));
      continue;
    }
    for (const auto& [name, choice] : kAccuracies) {
      line.insert(line.end(), {figure(accuracy(task, choice).mean), figure(accuracy(task, choice).error)});
    }
    choices.push_back(line);
  }
  std::string text;
  for (const std::vector<Line>* lines : {&sources, &choices, &targets}) {
    if (lines->size() > 1) text += (text.empty() ? "" : "\n") + table(*lines);
  }
  return text;
}

std::string scores_json(const Scores& scores, bool with_examples) {
  Json json = {{"format", 1},
               {"step", io::or_null(scores.step)},
               {"context", scores.context},
               {"data", json_of(scores.sources)},
               {"tasks", Json::array()}};
  for (const TaskScore& task : scores.tasks) json["tasks"].push_back(json_of(task, with_examples));
  return json.dump(2, ' ', false, Json::error_handler_t::replace) + "\n";
}

}  // namespace cinch::tools
