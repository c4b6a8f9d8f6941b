#include <fmt/core.h>

#include <algorithm>
#include <boost/algorithm/string/replace.hpp>
#include <set>
#include <utility>

#include "core/box.h"
#include "core/transformed.h"
#include "tools/charts/charts.h"
#include "tools/report/run.h"
#include "tools/report/sections.h"
#include "tools/sweep/sweep.h"

// No table has a column for each run, so any number of runs fits the page.
namespace cinch::tools {
namespace {

std::string tagged_name(const std::vector<Run>& runs, size_t index) {
  return fmt::format(R"(<span class="run" style="--color: {}">{}</span>)", color_of(index), escaped(runs[index].name));
}

std::string relations_of(const Run& run, const std::vector<Run>& runs) {
  std::string notes;
  if (run.first_step > 1 && !run.setting("train.resume_from").empty()) {
    notes = element("small", fmt::format("from step {} of {}", with_commas(run.first_step - 1),
                                         run.trunk ? runs[*run.trunk].name : "a run that is not shown"));
  }
  return run.twin ? notes + element("small", "twin: " + runs[*run.twin].name) : notes;
}

// The last value of each curve under a prefix, in as many tables as keep the columns few.
std::string latest_under(const std::vector<Run>& runs, std::string_view prefix, std::string_view heading) {
  constexpr int64_t kMostColumns = 6;
  std::set<std::string> found;
  for (const Run& run : runs) {
    for (const auto& [key, curve] : run.curves) {
      if (key.starts_with(prefix)) found.insert(key);
    }
  }
  if (found.empty()) return "";
  const Cells keys(found.begin(), found.end());
  const int64_t tables = ceil_div(std::ssize(keys), kMostColumns);
  std::string html = element("h3", heading);
  for (int64_t part = 0; part < tables; ++part) {
    const Range columns = shard(std::ssize(keys), tables, part);
    const Cells own(keys.begin() + columns.begin, keys.begin() + columns.end);
    std::vector<Cells> rows{{"Run"}};
    for (const std::string& key : own) {
      rows[0].push_back(boost::replace_all_copy(escaped(key.substr(prefix.size())), "/", "/<wbr>"));
    }
    for (size_t index = 0; index < runs.size(); ++index) {
      const Run& run = runs[index];
      if (std::ranges::none_of(own, [&](const std::string& key) { return run.curves.contains(key); })) continue;
      Cells& row = rows.emplace_back(Cells{tagged_name(runs, index)});
      for (const std::string& key : own) row.push_back(loss_cell(run.latest(key)));
    }
    html += html_table(rows, "runs");
  }
  return html;
}

// A row for each of the values, which are by run, with the runs that have it. The commonest comes last.
void add_groups(std::string_view key, const Cells& values, const std::vector<Run>& runs, std::vector<Cells>& rows) {
  constexpr size_t kMostOthersNamed = 3;
  std::vector<std::pair<std::string, Cells>> groups;
  for (size_t index = 0; index < runs.size(); ++index) {
    auto group = std::ranges::find_if(groups, [&](const auto& one) { return one.first == values[index]; });
    if (group == groups.end()) group = groups.insert(group, {values[index], {}});
    group->second.push_back(tagged_name(runs, index));
  }
  if (groups.size() == 1) return;
  std::ranges::stable_sort(groups, {}, [](const auto& group) { return group.second.size(); });
  Cells& commonest = groups.back().second;
  if (commonest.size() > std::max(kMostOthersNamed, groups[groups.size() - 2].second.size())) {
    commonest = {fmt::format("the other {}", commonest.size())};
  }
  for (const auto& [value, names] : groups) {
    rows.push_back({escaped(std::exchange(key, "")), value.empty() ? "–" : escaped(value), join(names, " ")});
  }
}

}  // namespace

std::string summary_table(const std::vector<Run>& runs) {
  std::vector<Cells> rows{{"Run", "Parameters", "FLOPs per token", "Step", "Tokens", "Loss", "Validation loss",
                           "Time in steps", "Peak memory"}};
  for (size_t index = 0; index < runs.size(); ++index) {
    const Run& run = runs[index];
    const bool has_begun = run.last_step > 0;
    rows.push_back({tagged_name(runs, index) + relations_of(run, runs), count_cell(run.parameters),
                    count_cell(run.flops_per_token), with_commas(run.last_step), count_cell(run.latest("tokens")),
                    loss_cell(run.latest("loss")), loss_cell(run.latest("valid_loss")),
                    duration_cell(run.latest("seconds")), bytes_cell(has_begun ? run.peak_memory_bytes : NAN)});
  }
  return html_table(rows, "runs");
}

std::string score_tables(const std::vector<Run>& runs) {
  return latest_under(runs, kSetPrefix, "Last loss on each validation set") +
         latest_under(runs, kTaskPrefix, "Last score on each task");
}

std::string settings_table(const std::vector<Run>& runs) {
  std::vector<Cells> rows{{"Setting", "Value", "Runs"}};
  for (const std::string& key : compared_keys()) {
    add_groups(key, transformed(runs, [&](const Run& run) { return run.setting(key); }), runs, rows);
  }
  // Equal paths may have held other tokens.
  const auto checksums = transformed(runs, [](const Run& run) { return data_in(run.folder); });
  for (const auto& [name, member] : {std::pair("checksum of data.train", &DataChecksums::train),
                                     std::pair("checksum of the held-out data", &DataChecksums::valid)}) {
    const Cells values = transformed(checksums, member);
    std::set<std::string> known(values.begin(), values.end());
    known.erase("");
    if (known.size() > 1) add_groups(name, values, runs, rows);
  }
  return rows.size() == 1 ? "" : element("h3", "Settings that differ") + html_table(rows, "settings");
}

}  // namespace cinch::tools
