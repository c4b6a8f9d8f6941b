#include <algorithm>
#include <map>
#include <sstream>

#include "core/error.h"
#include "core/text.h"
#include "core/yaml.h"
#include "io/file/files.h"
#include "tools/convert/foreign_config.h"

// Every fallback here is lm-engine's own default, which is seldom ours.
namespace cinch::tools::convert {
namespace {

namespace fs = std::filesystem;
using std::to_string;

std::string in_model(const std::string& name) { return "model_args.pretrained_config." + name; }
std::string in_attention(const std::string& name) { return in_model("sequence_mixer_blocks.0." + name); }
std::string in_mlp(const std::string& name) { return in_model("mlp_blocks.0." + name); }
std::string in_data(const std::string& name) { return "datasets.0.class_args." + name; }

void check_layers(ForeignConfig& config) {
  for (const char* list : {"sequence_mixer_blocks", "mlp_blocks"}) {
    const int64_t blocks = std::ssize(config.keys_under(in_model(list)));
    if (blocks != config.integer(in_model("num_layers"), 12)) {
      config.refuse(in_model("num_layers"), fmt::format("{} holds {}", list, counted(blocks, "block")));
    }
    config.collapse(in_model(list), "layers may differ only in width");
  }
  config.require(in_model("normalization_function"), "rmsnorm", "cinch has only rmsnorm", "layernorm");
  config.require(in_model("position_embedding_type"), "rope", "cinch has only rope", "learned_absolute");
  config.require(in_model("init_method"), "mup", "only mup goes with this model's score scale", "normal");
  config.require(in_attention("sequence_mixer_type"), "softmax_attention", "cinch has only softmax_attention");
  config.require(in_mlp("activation_function"), "swiglu", "only swiglu is imported", "gelu_pytorch_tanh");
  config.require(in_mlp("normalized_topk"), "true", "it is not imported; remove it, and set model.moe.normalize");
  for (const std::string& key :
       {in_attention("add_bias"), in_attention("qkv_bias"), in_mlp("add_bias"), in_model("expand_linear_bias")}) {
    config.require(key, "false", "no biases are imported");
  }
  for (const std::string& key : {in_mlp("shared_intermediate_size"), in_model("moe_shared_intermediate_size")}) {
    config.require(key, "-1", "shared experts are not imported; set model.moe.shared");
  }
  if (config.has(in_model("rope_scaling")))
    config.refuse(in_model("rope_scaling"), "it is not imported; remove it, and set model.rope");
  if (config.has(in_attention("sliding_window")))
    config.refuse(in_attention("sliding_window"), "it is not imported; remove it, and set model.window");
  for (const std::string& key :
       {in_model("embedding_dropout"), in_attention("softmax_dropout"), in_attention("dropout"), in_mlp("dropout")}) {
    if (config.real(key, 0) != 0) config.note(key, "cinch has no dropout");
  }
  // The paper's code overwrites the first two, from each layer's width.
  config.ignore("", {in_attention("attention_multiplier"), in_mlp("intermediate_size"), in_model("use_cache"),
                     in_model("max_position_embeddings"), in_model("pad_token_id"), in_model("bos_token_id")});
}

void check_widths(ForeignConfig& config) {
  const std::string only_bowties = "only a bowtie by bottleneck_ratio is imported; list other widths in model.widths";
  for (const char* name :
       {"base_width", "expansion_factor", "reduction_factor", "delta", "delta_neg", "permute_widths_seed"}) {
    if (config.has(in_model(name))) config.refuse(in_model(name), only_bowties);
  }
  config.require(in_model("symmetric_widths"), "true", only_bowties, "false");
  config.require(in_model("duplicate_max_layer"), "false", only_bowties);
  for (const char* name : {"original_input_width", "original_output_width"}) {
    config.require(in_model(name), "true", "cinch's embedding and head have the reference width");
  }
  config.require(in_model("fixed_residual_width"), "false",
                 "cinch's layers read as much of the stream as they are wide");
  config.require(in_model("sinkhorn_iters"), "0", "cinch's projections are unconstrained");
  config.require(in_model("variable_initialization"), "true", "cinch scales initial values by each layer's width");
  config.ignore_if(in_model("wide_unembedding"), "false");
}

void read_model(ForeignConfig& config, ResolvedSettings& out) {
  const int64_t width = config.integer(in_model("hidden_size"), 768);
  out.set("model.vocab", to_string(config.integer(in_model("vocab_size"), 50304)));
  out.set("model.width", to_string(width));
  out.set("model.layers", to_string(config.integer(in_model("num_layers"), 12)));
  out.set("model.heads", to_string(config.integer(in_attention("num_attention_heads"), 12)));
  out.set("model.kv_heads", to_string(config.integer(in_attention("num_key_value_heads"), 1)));
  const double ratio = config.real(in_model("bottleneck_ratio"), 1);
  const int64_t waist = config.integer(in_model("max_layer"), 1);
  const int64_t quantum = config.integer(in_model("quantize_to"), 1);
  if (ratio != 1 || quantum == 0 || width % quantum != 0) {
    out.set("model.widths", fmt::format("{{shape: bowtie, bottleneck_layer: {}, bottleneck_ratio: {}, quantum: {}}}",
                                        waist, number_yaml(ratio), quantum));
  }
  const std::map<std::string, std::string> ways{
      {"move_up", "carry"}, {"zero", "zero"}, {"linear_diff", "project"}, {"linear", "project_all"}};
  if (const auto way = ways.find(config.text(in_model("expand_method"), "zero")); way != ways.end()) {
    out.set("model.expand", way->second);
  } else {
    config.refuse(in_model("expand_method"), "cinch has move_up, zero, linear_diff and linear");
  }
  if (config.text(in_mlp("mlp_type"), "MLP") == "MoE") {
    out.set("model.moe.experts", to_string(config.integer(in_mlp("num_experts"), 8)));
    out.set("model.moe.top_k", to_string(config.integer(in_mlp("num_experts_per_tok"), 2)));
    out.set("model.moe.inner", to_string(config.integer(in_model("moe_intermediate_size"))));
    out.set("model.moe.aux_weight", number_yaml(config.real(in_model("router_aux_loss_coef"), 0.001)));
  } else {
    config.require(in_mlp("mlp_type"), "MLP", "cinch has MLP and MoE");
    config.ignore("", {in_model("router_aux_loss_coef")});
  }
  out.set("model.norm_eps", number_yaml(config.real(in_model("layer_norm_epsilon"), 1e-5)));
  out.set("model.rope_theta", number_yaml(config.real(in_model("rope_theta"), 10000)));
  out.set("model.tie_embeddings", config.flag(in_model("tie_word_embeddings"), true) ? "true" : "false");
  out.set("model.scaling.kind", "mup");
  out.set("model.scaling.init_std", number_yaml(config.real(in_model("initializer_range"), 0.02)));
  out.set("model.scaling.width_mult", number_yaml(config.real(in_model("m_width"), 1)));
  out.set("model.scaling.embedding_mult", number_yaml(config.real(in_model("m_emb"), 1)));
  out.set("model.scaling.residual_mult", number_yaml(config.real(in_model("m_residual"), 1)));
  config.ignore("model_args.", {"model_class", "efficient_initialization", "use_padding_free_transformer"});
}

// The paper's solver budgets as if every head had its own keys and values, and ours does not.
void settle_widths(const ForeignConfig& config, ResolvedSettings& out) {
  if (!out.find("model.widths") || out.find("model.kv_heads") == out.find("model.heads")) return;
  ResolvedSettings ungrouped = out;
  ungrouped.set("model.kv_heads", *out.find("model.heads"));
  out.set("model.widths", as_list(checked_model(ungrouped, config).widths));
}

// lm-engine runs in its repository's root, which is usually above the file.
fs::path locate(const ForeignConfig& config, const std::string& name, const std::string& suffix) {
  const fs::path folder = fs::absolute(config.file()).parent_path();
  for (const fs::path& base : {fs::current_path(), folder, folder.parent_path()}) {
    if (io::is_present(base / (name + suffix))) return base / name;
  }
  return fs::current_path() / name;
}

// One prefix, or Megatron's weight, prefix, weight, prefix, ...
std::string read_paths(ForeignConfig& config, const std::string& key) {
  Keys keys = config.keys_under(key);
  if (keys.empty()) keys.push_back(key);
  std::vector<std::string> words;
  for (size_t index = 0; index < keys.size(); ++index) {
    if (keys.size() > 1 && index % 2 == 0) {
      words.push_back(number_yaml(config.real(keys[index])));
      continue;
    }
    const std::string prefix = locate(config, config.text(keys[index]), ".idx");
    if (!io::is_present(prefix + ".idx")) config.note(keys[index], "is not on this machine; pass data.train=PREFIX");
    words.push_back(quote_yaml(prefix));
  }
  return words.size() <= 2 ? words.back() : "[" + join(words, ", ") + "]";
}

void read_split(ForeignConfig& config, ResolvedSettings& out) {
  std::string text = config.text(in_data("split"), "100");
  std::ranges::replace(text, ',', ' ');
  std::istringstream stream(text);
  std::vector<double> shares;
  for (double part = 0; stream >> part;) shares.push_back(part);
  if (!stream.eof() || shares.empty() || shares.size() > 3 || shares[0] <= 0) {
    return config.refuse(in_data("split"), "expected the shares of training, validation and test, such as 99,1,0");
  }
  shares.resize(3);
  const double held_out = shares[1] + shares[2];
  if (held_out != 0) out.set("data.split", number_yaml(held_out / (shares[0] + held_out)));
  if (shares[2] != 0) config.note(in_data("split"), "the test share joins the validation share");
}

void read_data(ForeignConfig& config, ResolvedSettings& out) {
  config.require("datasets.0.class_name", "MegatronDataset", "cinch pretrains on Megatron files");
  if (config.has(in_data("data_path"))) out.set("data.train", read_paths(config, in_data("data_path")));
  read_split(config, out);
  out.set("data.sequence", to_string(config.integer(in_data("sequence_length"))));
  if (const std::string key = "tokenizer_args.tokenizer_name"; config.has(key)) {
    const fs::path path = locate(config, config.text(key), "");
    if (io::is_present(path)) {
      out.set("data.tokenizer", quote_yaml(path));
    } else {
      config.note(key, "is not on this machine; pass data.tokenizer=PATH, which token files need only for export");
    }
  }
  if (const std::string key = in_model("eos_token_id"); config.has(key)) {
    out.set("data.eos", to_string(config.integer(key)));
  }
  const bool documents = config.flag("model_args.reset_attention_mask", false);
  if (documents) out.set("data.documents", "true");
  // With attention kept within documents, RoPE gives the same whether or not their positions restart.
  if (config.flag("model_args.reset_position_ids", false) && !documents) {
    config.refuse("model_args.reset_position_ids", "cinch restarts positions only where it also stops attention");
  }
  if (config.real(in_data("fim_rate"), 0) != 0) config.note(in_data("fim_rate"), "cinch does not fill in the middle");
  config.ignore("datasets.0.", {"data_name", "data_sampling_ratio", "class_args.data_cache_path", "class_args.tokens"});
}

void read_training(ForeignConfig& config, int gpus, ResolvedSettings& out) {
  const int64_t tensor = config.integer("distributed_args.tensor_parallel_world_size", 1);
  const int64_t replica = tensor * config.integer("distributed_args.pipeline_parallel_world_size", 1);
  if (replica == 0 || gpus % replica != 0) {
    throw InputError("--gpus {}: one replica of {} takes {}; give a multiple of that", gpus, config.file().string(),
                     counted(replica, "GPU"));
  }
  const int64_t micro_batch = config.integer("training_parameters.micro_batch_size");
  const int64_t per_replica = micro_batch * config.integer("training_parameters.gradient_accumulation_steps", 1);
  out.set("train.steps", to_string(config.integer("training_parameters.num_training_steps")));
  out.set("train.batch", to_string(std::min<int64_t>(per_replica, INT32_MAX) * (gpus / replica)));
  if (out.find("model.moe.experts")) {
    out.set("train.micro_batch", to_string(micro_batch));
    if (gpus > replica) {
      config.note(in_mlp("mlp_type"),
                  "lm-engine counts loads over all GPUs; for that, pass model.moe.balance=replicas");
    }
  }
  if (config.has("random_args.seed")) out.set("train.seed", to_string(config.integer("random_args.seed")));
  // `auto` is bf16 on a GPU.
  const std::string dtype = config.text("mixed_precision_args.dtype", "fp32");
  if (dtype == "fp32") out.set("train.precision", dtype);
  if (dtype != "fp32" && dtype != "bf16") config.note("mixed_precision_args.dtype", "cinch uses bf16 instead");
  if (config.flag("training_parameters.eval_during_training", true)) {
    out.set("train.valid_every", to_string(config.integer("training_parameters.eval_interval", 0)));
  } else {
    config.ignore("", {"training_parameters.eval_interval", in_data("eval_steps")});
  }
  config.require("tuning_args.tuning_method", "pretraining", "only pretraining is imported");
}

void read_optimizer(ForeignConfig& config, ResolvedSettings& out) {
  if (const std::string key = "optimizer_args.class_name"; !config.text(key, "TorchAdamW").ends_with("AdamW")) {
    config.refuse(key, "only AdamW is imported");
  }
  if (config.real(in_model("m_width"), 1) != 1) {
    config.require("optimizer_args.params_group_method", "mup", "cinch's mup divides the learning rates too", "null");
  }
  config.ignore_if("optimizer_args.params_group_method", "mup");
  // Where class_args is given, PyTorch's defaults fill it.
  const bool given = config.has("optimizer_args.class_args");
  const auto argument = [&](const std::string& name, double pytorch, double lm_engine) {
    return number_yaml(config.real("optimizer_args.class_args." + name, given ? pytorch : lm_engine));
  };
  out.set("optimizer.kind", "adamw");
  out.set("optimizer.lr", argument("lr", 1e-3, 1e-5));
  out.set("optimizer.betas", fmt::format("[{}, {}]", argument("betas.0", 0.9, 0.9), argument("betas.1", 0.999, 0.95)));
  out.set("optimizer.eps", argument("eps", 1e-8, 1e-10));
  out.set("optimizer.weight_decay", argument("weight_decay", 0.01, 0.1));
  const std::string clipping = "training_parameters.gradient_clipping";
  out.set("optimizer.clip", number_yaml(config.real(clipping, config.is_null(clipping) ? 0 : 1)));
}

void read_schedule(ForeignConfig& config, ResolvedSettings& out) {
  const std::string section = "lr_scheduler_args.";
  const std::string style = config.text(section + "lr_decay_style", "cosine");
  const int64_t warmup = config.integer(section + "num_warmup_steps", 200);
  const int64_t flat = config.integer(section + "num_constant_steps", 0);
  const int64_t rest = config.integer("training_parameters.num_training_steps") - warmup - flat;
  const int64_t decay = config.integer(section + "num_decay_steps", rest);
  const double final_ratio = config.real(section + "lr_decay_factor", 0.1);
  out.set("optimizer.schedule.kind", style == "linear" ? "wsd" : style);
  out.set("optimizer.schedule.warmup", to_string(warmup));
  if (style == "power") {
    for (const std::string name : {"a", "b", "c"}) {
      out.set("optimizer.schedule." + name, number_yaml(config.real(section + "extra_lr_scheduler_args." + name)));
    }
  } else if (style == "cosine" || style == "linear") {
    if (decay != rest) config.refuse(section + "num_decay_steps", "cinch's decay ends with the last step");
    if (style == "cosine" && flat != 0) config.refuse(section + "num_constant_steps", "cinch's cosine has no plateau");
    if (style == "linear") out.set("optimizer.schedule.decay", to_string(decay));
    out.set("optimizer.schedule.final_ratio", number_yaml(final_ratio));
  } else if (style != "constant") {
    config.refuse(section + "lr_decay_style", "cinch has constant, cosine, linear and power");
  }
}

void read_job(ForeignConfig& config, ResolvedSettings& out) {
  for (const auto& [ours, theirs] :
       {std::pair{"checkpoint.every", "save_args.save_interval"}, {"log.every", "logging_args.log_interval"}}) {
    if (config.has(theirs)) out.set(ours, to_string(config.integer(theirs)));
  }
  // Both resume from where they save.
  config.ignore_if("load_args.load_path", config.text("save_args.save_path", ""));
  const auto note_if_given = [&](const std::string& key, const std::string& remark) {
    if (config.has(key)) config.note(key, remark);
  };
  note_if_given("save_args.save_path", "lm-engine's checkpoints are not read; pass output=FOLDER for a new run");
  note_if_given("kernel_args.kernels", "cinch has its own");
  note_if_given("distributed_args", "cinch plans its own layout");
  note_if_given("logging_args.wandb_args", "cinch writes TensorBoard's files, which `wandb sync` uploads");
  config.ignore_if("logging_args.experiments_tracker_name", "wandb");
}

}  // namespace

ResolvedSettings from_lm_engine(ForeignConfig& config, int gpus) {
  if (!config.has("model_args.pretrained_config")) {
    throw InputError("{} has no model_args.pretrained_config; name an lm-engine pretraining file, or a model's folder",
                     config.file().string());
  }
  if (gpus == 0) {
    throw InputError("{} gives its batch per GPU; say how many it was written for, such as the paper's --gpus 8",
                     config.file().string());
  }
  config.substitute("global_args");
  config.require(in_model("model_type"), "width_varying", "only width_varying is imported", "none");
  config.check();
  check_layers(config);
  check_widths(config);
  ResolvedSettings out;
  read_model(config, out);
  read_data(config, out);
  read_training(config, gpus, out);
  read_optimizer(config, out);
  read_schedule(config, out);
  read_job(config, out);
  config.check();
  settle_widths(config, out);
  checked_model(out, config);
  return out;
}

}  // namespace cinch::tools::convert
