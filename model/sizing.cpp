#include "model/sizing.h"

#include <algorithm>
#include <cmath>

#include "core/error.h"
#include "core/text.h"

namespace cinch::model {
namespace {

constexpr RealLimits kAlphas{.min = 1e-6, .max = 1e6};

void read_inners(Settings& settings, const ModelSettings& model, int64_t layers, bool by_sde, Sizing& sizing) {
  for (const char* key : {"model.mlp_ratio", "model.mlp_inner"}) {
    if (!settings.has(key)) continue;
    if (model.experts > 0) settings.refuse(key, "experts replace the MLP; set model.moe.inner instead");
    if (by_sde) settings.refuse(key, fmt::format("model.recipe = sde sets the inner sizes; set {}=null", key));
  }
  if (settings.has("model.mlp_inner") && settings.has("model.mlp_ratio")) {
    settings.refuse("model.mlp_inner", "model.mlp_ratio is given too; keep one of them, and set the other to null");
  }
  if (by_sde) {
    if (model.experts > 0) settings.refuse("model.recipe", "model.moe.inner sets the experts' size; remove the recipe");
    sizing.inner_key = "model.recipe.alpha";
    sizing.size = 1;
    sizing.per_width = settings.real(sizing.inner_key, kAlphas, 1);
    sizing.over_depth = true;
  } else if (model.experts == 0 && !settings.has("model.mlp_inner")) {
    sizing.inner_key = "model.mlp_ratio";
    sizing.size = settings.real(sizing.inner_key, kPositive, 4);
  } else if (const char* key = model.experts > 0 ? "model.moe.inner" : "model.mlp_inner"; settings.is_list(key)) {
    sizing.listed_key = sizing.inner_key = key;
    sizing.inners = read_per_layer(settings, sizing.inner_key, "size", kMaxInner, layers);
  } else {
    sizing.inner_key = key;
    sizing.size = static_cast<double>(settings.integer(sizing.inner_key, {.max = kMaxInner}));
    sizing.per_width = static_cast<double>(model.width);
  }
}

void read_head_size(Settings& settings, int64_t layers, Sizing& sizing) {
  const std::string key = "model.head_size";
  if (settings.is_list(key)) {
    if (!settings.has("model.heads")) settings.refuse(key, "a list needs model.heads; give that too");
    sizing.listed_key = key;
    sizing.head_sizes = read_per_layer(settings, key, "size", kMaxWidth, layers);
  }
  sizing.head_size =
      sizing.head_sizes.empty() ? settings.integer(key, {.min = 2, .max = kMaxWidth}) : sizing.head_sizes.front();
  const auto is_odd = [](int64_t size) { return size % 2 != 0; };
  if (is_odd(sizing.head_size) || std::ranges::any_of(sizing.head_sizes, is_odd)) {
    settings.refuse(key, "must be even, since RoPE rotates pairs");
  }
}

// Heads that follow from other settings are not recorded, so that they follow them in a changed copy too.
void read_heads(Settings& settings, int64_t layers, bool by_sde, Sizing& sizing) {
  const auto counts = [&](const std::string& key, std::optional<int64_t> usual) {
    if (!settings.is_list(key))
      return std::vector<int64_t>(layers, settings.integer(key, {.max = kMaxWidth / 2}, usual));
    sizing.listed_key = key;
    return read_per_layer(settings, key, "count", kMaxWidth / 2, layers);
  };
  if (settings.has("model.head_size")) read_head_size(settings, layers, sizing);
  if (const char* key = "model.recipe.attention_alpha"; by_sde && settings.has(key)) {
    if (sizing.head_size == 0 || settings.has("model.heads")) {
      settings.refuse(key, "sets the number of heads, so give model.head_size, and set model.heads=null");
    }
    sizing.attention_alpha = settings.real(key, kAlphas);
  }
  if (sizing.head_size == 0 || settings.has("model.heads")) sizing.heads = counts("model.heads", std::nullopt);
  if (const char* key = "model.kv_group"; settings.has(key)) {
    if (settings.has("model.kv_heads")) {
      settings.refuse(key, "model.kv_heads is given too; keep one of them, and set the other to null");
    }
    sizing.kv_group = settings.integer(key, {.max = kMaxWidth / 2});
  } else if (settings.has("model.kv_heads")) {
    sizing.kv_heads = counts("model.kv_heads", std::nullopt);
  } else if (!sizing.heads.empty() && !settings.is_list("model.heads")) {
    sizing.kv_heads = counts("model.kv_heads", sizing.heads.front());
  }
}

void check_heads(const Settings& settings, const Sizing& sizing, int64_t layer, const Sizing::Heads& heads) {
  if (heads.queries < 1 || heads.queries * heads.size > kMaxInner) {
    settings.refuse(
        sizing.attention_alpha > 0 ? "model.recipe.attention_alpha" : "model.head_size",
        fmt::format("gives layer {} {} of size {}; attention takes 2 to {} channels, so {}", layer,
                    counted(heads.queries, "head"), heads.size, kMaxInner,
                    heads.queries < 1 ? "lower it, or raise model.width" : "change it, or lower model.width"));
  }
  if (heads.queries % sizing.kv_group == 0 && heads.queries % heads.keys == 0) return;
  settings.refuse(sizing.kv_heads.empty() ? "model.kv_group" : "model.kv_heads",
                  sizing.listed_key.empty() && !sizing.heads.empty()
                      ? fmt::format("must divide model.heads = {}", heads.queries)
                      : fmt::format("must divide the {} heads of layer {}", heads.queries, layer));
}

}  // namespace

std::vector<int64_t> read_per_layer(Settings& settings, const std::string& key, const char* noun, int64_t most,
                                    int64_t layers) {
  std::vector<int64_t> values = settings.integers(key, {.max = most});
  if (std::ssize(values) != layers) {
    settings.refuse(key, fmt::format("holds {}, but model.layers is {}; give one per layer",
                                     counted(std::ssize(values), noun), layers));
  }
  return values;
}

Sizing Sizing::read(Settings& settings, const ModelSettings& model, int64_t layers) {
  Sizing sizing{.attends = model.has_attention()};
  if (model.kind == Kind::PlainMlp) return sizing;
  const bool by_sde = settings.has("model.recipe") && settings.kind("model.recipe", {"ode", "sde"}, {"sde"}) == "sde";
  if (!sizing.attends && settings.has("model.recipe.attention_alpha")) {
    settings.refuse("model.recipe.attention_alpha", "model.kind = residual_mlp has no attention; remove it");
  }
  if (sizing.attends) read_heads(settings, layers, by_sde, sizing);
  read_inners(settings, model, layers, by_sde, sizing);
  return sizing;
}

double Sizing::inner_at(double width, int64_t layers) const {
  return width * size / (over_depth ? per_width * static_cast<double>(layers) : per_width);
}

double Sizing::attention_at(double width, int64_t layers) const {
  if (!attends) return 0;
  if (fixes_attention()) return static_cast<double>(heads.front() * head_size);
  return attention_alpha > 0 ? width / (attention_alpha * static_cast<double>(layers)) : width;
}

Sizing::Heads Sizing::heads_at(int64_t layer, int64_t width, int64_t layers) const {
  if (!attends) return {};
  const int64_t queries =
      heads.empty() ? std::llrint(attention_at(static_cast<double>(width), layers) / static_cast<double>(head_size))
                    : heads[layer];
  const int64_t given = head_sizes.empty() ? head_size : head_sizes[layer];
  return {queries, kv_heads.empty() ? queries / kv_group : kv_heads[layer], given > 0 ? given : width / queries};
}

double Sizing::kv_ratio() const {
  return heads.empty() || kv_heads.empty() ? 1 / static_cast<double>(kv_group)
                                           : static_cast<double>(kv_heads[0]) / static_cast<double>(heads[0]);
}

std::string Sizing::key_out_of_proportion() const {
  if (!listed_key.empty()) return listed_key;
  if (fixes_attention()) return "model.head_size";
  return heads.empty() && !kv_heads.empty() ? "model.kv_heads" : "";
}

int64_t Sizing::width_multiple(int64_t layer) const {
  if (!attends || fixes_attention() || attention_alpha > 0) return 1;
  return head_size > 0 ? head_size * kv_group : 2 * heads[layer];
}

std::string Sizing::head_rule(int64_t layer) const {
  if (head_size > 0 && kv_group > 1) {
    return fmt::format("model.head_size = {} and model.kv_group = {} need a multiple of {}", head_size, kv_group,
                       width_multiple(layer));
  }
  return head_size > 0 ? fmt::format("model.head_size = {0} needs a multiple of {0}, or model.heads", head_size)
                       : fmt::format("model.heads = {} needs a multiple of {}, for an even head size", heads[layer],
                                     2 * heads[layer]);
}

void Sizing::size_layers(const Settings& settings, ModelSettings& model) const {
  model.fixes_attention = fixes_attention();
  for (int64_t layer = 0; layer < model.layers(); ++layer) {
    const int64_t width = model.widths[layer];
    const Heads own = heads_at(layer, width, model.layers());
    if (attends) check_heads(settings, *this, layer, own);
    model.heads.push_back(own.queries);
    model.kv_heads.push_back(own.keys);
    model.head_sizes.push_back(own.size);
    if (model.kind == Kind::PlainMlp) {
      model.inners.push_back(layer == 0 ? model.width : model.widths[layer - 1]);
      continue;
    }
    const double inner = inners.empty() ? std::nearbyint(inner_at(static_cast<double>(width), model.layers()))
                                        : static_cast<double>(inners[layer]);
    if (inner < 1 || inner > kMaxInner) {
      settings.refuse(inner_key, fmt::format("gives a layer of width {} the inner size {}, outside 1 to {}", width,
                                             inner, kMaxInner));
    }
    model.inners.push_back(static_cast<int64_t>(inner));
  }
}

}  // namespace cinch::model
