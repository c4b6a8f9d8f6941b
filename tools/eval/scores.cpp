#include "tools/eval/scores.h"

#include <fmt/core.h>

#include <algorithm>

#include "core/table.h"
#include "core/text.h"
#include "core/transformed.h"
#include "io/file/json.h"

namespace cinch::tools {
namespace {

using io::Json;
using train::EndingScore;
using train::ExampleScore;
using train::TaskScore;
using Line = std::vector<std::string>;

// With the standard error of the mean, from the sample's standard deviation.
void add_accuracy(const TaskScore& task, const std::string& key, bool per_character, Json& json) {
  const auto count = static_cast<double>(task.examples.size());
  const double mean = task.accuracy(per_character);
  json[key] = mean;
  json[key + "_stderr"] = std::sqrt(mean * (1 - mean) / (count - 1));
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
    json["tokens"] = std::llround(example.endings.front().sum.tokens);
    json["log_likelihood"] = -example.endings.front().sum.nats;
    return json;
  }
  json["answer"] = example.answer;
  json["choice"] = example.likeliest(false);
  json["choice_norm"] = example.likeliest(true);
  for (const EndingScore& ending : example.endings) json["log_likelihoods"].push_back(-ending.sum.nats);
  return json;
}

Json json_of(const TaskScore& task, bool with_examples) {
  Json json = {{"name", task.name},
               {"kind", task.is_multiple_choice ? "multiple_choice" : "nll"},
               {"examples", task.examples.size()},
               {"truncated", std::ranges::count(task.examples, true, &ExampleScore::truncated)}};
  if (task.is_multiple_choice) {
    add_accuracy(task, "acc", false, json);
    add_accuracy(task, "acc_norm", true, json);
  } else {
    add_losses(task.total(), task.total(), json);
  }
  for (const ExampleScore& example : task.examples) {
    if (with_examples) json["per_example"].push_back(json_of(example, task.is_multiple_choice));
  }
  return json;
}

std::string figure(const Json& number) {
  if (number.is_number_integer()) return with_commas(number.get<int64_t>());
  const auto value = number.get<double>();
  return std::isnan(value) ? "-" : fmt::format(fmt::runtime(value < 1e6 ? "{:.4f}" : "{:.4e}"), value);
}

std::string heading_of(const std::string& key) {
  return key == "bits_per_byte" ? "bits/byte" : key.ends_with("_stderr") ? "stderr" : key;
}

// These keys of each entry of the JSON. Its name may be of any width on a terminal, so that is printed last.
std::string table(const Json& entries, const std::string& subject, const Line& keys) {
  std::vector<Line> lines{transformed(keys, heading_of)};
  lines.back().push_back(subject);
  for (const Json& entry : entries) {
    lines.push_back(transformed(keys, [&](const std::string& key) { return figure(entry.at(key)); }));
    lines.back().push_back(entry.at("name"));
  }
  return entries.empty() ? "" : as_table(lines, {0, std::ssize(keys)});
}

}  // namespace

std::string scores_text(const Scores& scores) {
  Json all = json_of(scores.sources);
  Json sources = all["sources"];
  if (sources.size() > 1) {
    all["name"] = scores.sources.front().weight > 0 ? "all, by weight" : "all";
    sources.push_back(all);
  }
  Json choices, targets;
  for (const TaskScore& task : scores.tasks) {
    (task.is_multiple_choice ? choices : targets).push_back(json_of(task, false));
  }
  std::vector<std::string> tables{
      table(sources, "data", {"tokens", "loss", "perplexity", "bits_per_byte"}),
      table(choices, "task", {"examples", "truncated", "acc", "acc_stderr", "acc_norm", "acc_norm_stderr"}),
      table(targets, "task", {"examples", "truncated", "tokens", "loss", "perplexity", "bits_per_byte"})};
  std::erase(tables, "");
  return join(tables, "\n");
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
