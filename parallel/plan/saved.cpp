#include "parallel/plan/saved.h"

#include <algorithm>
#include <nlohmann/json.hpp>
#include <numeric>

namespace cinch::parallel {
namespace {

using Json = nlohmann::ordered_json;

bool are_cuts(const std::vector<int>& cuts, const Layout& shape, int chunks, int64_t layers) {
  return std::ssize(cuts) + 1 == shape.pipeline() * chunks && !cuts.empty() && cuts.front() >= 0 &&
         cuts.back() <= 2 * layers && std::ranges::adjacent_find(cuts, std::greater_equal()) == cuts.end();
}

bool are_rows(const std::vector<int64_t>& rows, const Layout& shape, int64_t vocab) {
  return std::equal(rows.begin(), rows.end(), shape.tensor.begin(), shape.tensor.end(),
                    [&](int64_t count, int64_t degree) { return count == 0 || (count >= degree && count <= vocab); }) &&
         std::accumulate(rows.begin(), rows.end(), int64_t{0}) == vocab;
}

}  // namespace

void keep_saved_plan(const std::string& json, const model::ModelSettings& model, Request& request) {
  std::vector<int> cuts;
  std::vector<int64_t> rows;
  try {
    const Json saved = Json::parse(json);
    for (const Json& stage : saved.at("stages")) {
      cuts.push_back(static_cast<int>(2 * std::clamp(stage.at("from").get<double>(), -1.0, 1e6)));
    }
    rows = saved.value("vocab_rows", rows);
    if (!request.in_flight && request.orders.front().schedule != Schedule::GPipe) {
      request.in_flight = std::max(1, saved.value("in_flight", saved.at("pipeline").get<int>()));
    }
  } catch (const Json::exception&) {
    return;  // Any plan can carry on the run.
  }
  if (!cuts.empty()) cuts.erase(cuts.begin());
  for (Layout& shape : request.shapes) {
    if (request.orders.size() != 1 || !are_cuts(cuts, shape, request.orders[0].chunks, model.layers())) continue;
    shape.cuts = cuts;
    if (are_rows(rows, shape, model.vocab)) shape.vocab_rows = rows;
  }
}

}  // namespace cinch::parallel
