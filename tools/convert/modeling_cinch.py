"""A transformer whose layers differ in width, as trained by cinch, for `transformers`.

Every token has one stream, as wide as the widest layer. A layer reads and rewrites its first coordinates, and leaves
the rest to later layers. The residual designs other than Pre-LN vary this; some keep several streams, or a list of
sources. `config.cinch` holds the settings of cinch's `model` section that have no usual name.
"""

import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import Cache, DynamicCache, GenerationMixin, PretrainedConfig, PreTrainedModel
from transformers.modeling_outputs import CausalLMOutputWithPast

# Its name changed within transformers 5.
CACHE = "cache" if "cache" in CausalLMOutputWithPast.__dataclass_fields__ else "past_key_values"
STREAMS = 4  # Of HC and mHC.


class CinchConfig(PretrainedConfig):
    model_type = "cinch"
    keys_to_ignore_at_inference = [CACHE]

    def multiplier(self, name: str) -> float:
        return float(self.cinch["scaling"].get(name, 1))

    def logit_divisor(self) -> float:
        tied = self.tie_word_embeddings
        return (
            self.hidden_size if tied and self.cinch["scaling"]["kind"] == "sliding" else self.multiplier("width_mult")
        )

    def model_kind(self) -> str:
        return str(self.cinch["kind"])

    def residual_settings(self) -> dict[str, Any]:
        """`model.residual` as a map, also where it is only a name."""
        residual = self.cinch["residual"]
        return residual if isinstance(residual, dict) else {"kind": residual}


class RMSNorm(nn.Module):
    def __init__(self, width: int, eps: float) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(width))
        self.eps = eps

    def forward(self, x: Tensor) -> Tensor:
        return F.rms_norm(x.float(), self.weight.shape, self.weight.float(), self.eps).to(x.dtype)


def norm_if(config: CinchConfig, key: str, width: int) -> nn.Module:
    return RMSNorm(width, config.rms_norm_eps) if config.cinch[key] else nn.Identity()


ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "relu": F.relu,
    "gelu": F.gelu,
    "tanh": torch.tanh,
    "silu": F.silu,
    "linear": torch.positive,
}


# Branches map [batch, tokens, width] to the same, and know nothing of the stream.


class Context(NamedTuple):
    positions: Tensor  # [batch, tokens]
    visible: Tensor | None  # [batch, 1, tokens, keys]; None for a plain causal square
    cache: Cache | None


Pair = tuple[Tensor, Tensor]  # Each token's keys and values: [batch, key heads, tokens, head size]


class Attention(nn.Module):
    def __init__(self, config: CinchConfig, layer: int) -> None:
        super().__init__()
        width = config.cinch["widths"][layer]
        self.layer = layer
        heads, kv_heads, self.head_size = config.attention_shapes[layer]
        self.scale = config.score_scales[layer]
        self.theta = config.rope_theta
        self.q_proj = nn.Linear(width, heads * self.head_size, bias=False)
        self.k_proj = nn.Linear(width, kv_heads * self.head_size, bias=False)
        self.v_proj = nn.Linear(width, kv_heads * self.head_size, bias=False)
        self.o_proj = nn.Linear(heads * self.head_size, width, bias=False)

    def forward(self, x: Tensor, context: Context, listed: list[Pair] | None = None) -> Tensor:
        """Also reads and extends the list, if MoDA gives one. A token reads only its own, so it needs no cache."""
        q, plain_k, own_v = (self.heads(project(x)) for project in (self.q_proj, self.k_proj, self.v_proj))
        q, k, v = self.rotate(q, context.positions), self.rotate(plain_k, context.positions), own_v
        if context.cache is not None:
            k, v = context.cache.update(k, v, self.layer)
        if listed:
            mixed = self.attend_with_list(q, (k, v), listed, context.visible)
        else:
            mixed = F.scaled_dot_product_attention(
                q, k, v, context.visible, is_causal=context.visible is None, scale=self.scale, enable_gqa=True
            )
        if listed is not None:
            listed.append((plain_k, own_v))
        return self.o_proj(mixed.transpose(1, 2).flatten(2))

    def attend_with_list(self, q: Tensor, sequence: Pair, listed: list[Pair], visible: Tensor | None) -> Tensor:
        """One softmax over the sequence s and the list j, for head h of each key head g."""
        k, v = (part.float() for part in sequence)
        keys, values = (torch.stack(parts, -2).float() for parts in zip(*listed, strict=True))
        grouped = self.scale * q.float().unflatten(1, (k.shape[1], -1))
        if visible is None:
            visible = q.new_ones(1, 1, q.shape[2], q.shape[2], dtype=torch.bool).tril()
        along = torch.einsum("bghtc,bgsc->bghts", grouped, k).masked_fill(~visible[:, :, None], -math.inf)
        down = torch.einsum("bghtc,bgtjc->bghtj", grouped, keys)
        along, down = torch.cat((along, down), -1).softmax(-1).split((k.shape[2], len(listed)), -1)
        mixed = torch.einsum("bghts,bgsc->bghtc", along, v) + torch.einsum("bghtj,bgtjc->bghtc", down, values)
        return mixed.flatten(1, 2).to(q.dtype)

    def heads(self, x: Tensor) -> Tensor:
        """To [batch, heads, tokens, head size]."""
        return x.unflatten(-1, (-1, self.head_size)).transpose(1, 2)

    def rotate(self, x: Tensor, positions: Tensor) -> Tensor:
        steps = torch.arange(0, self.head_size, 2, dtype=torch.float32, device=x.device)
        angles = positions[:, None, :, None] * self.theta ** (-steps / self.head_size)
        low, high = x.chunk(2, -1)
        cos, sin = angles.cos(), angles.sin()
        return torch.cat((low * cos - high * sin, high * cos + low * sin), -1).to(x.dtype)


class MLP(nn.Module):
    def __init__(self, width: int, inner: int, activation: str = "swiglu", bias: bool = False) -> None:
        super().__init__()
        self.activation = activation
        if activation == "swiglu":
            self.gate_proj = nn.Linear(width, inner, bias=bias)
        self.up_proj = nn.Linear(width, inner, bias=bias)
        self.down_proj = nn.Linear(inner, width, bias=bias)

    def forward(self, x: Tensor) -> Tensor:
        if self.activation != "swiglu":
            return self.down_proj(ACTIVATIONS[self.activation](self.up_proj(x)))
        return self.down_proj(F.silu(self.gate_proj(x)) * self.up_proj(x))


class Experts(nn.Module):
    def __init__(self, width: int, inner: int, experts: int, top_k: int) -> None:
        super().__init__()
        self.top_k = top_k
        self.gate = nn.Linear(width, experts, bias=False)
        self.experts = nn.ModuleList(MLP(width, inner) for _ in range(experts))

    def forward(self, x: Tensor) -> Tensor:
        tokens = x.flatten(0, 1)
        scores, chosen = self.gate(tokens).float().topk(self.top_k)
        shares = scores.softmax(-1)
        mixed = torch.zeros_like(tokens, dtype=torch.float32)
        for expert in chosen.unique().tolist():
            rows, choices = torch.where(chosen == expert)
            mixed.index_add_(0, rows, self.experts[expert](tokens[rows]) * shares[rows, choices, None])
        return mixed.to(x.dtype).view_as(x)


# A residual design joins the branches, and knows nothing of what they compute.


class Sublayer(NamedTuple):
    number: int  # 2 * layer for attention, and one more for the MLP
    width: int
    norm: nn.Module
    module: nn.Module  # Holds the branch's tensors, and those that the design gave it.
    branch: Callable[..., Tensor]  # With the residual multiplier.


def replace(stream: Tensor, values: Tensor, start: int = 0) -> Tensor:
    """The stream with these values in its coordinates from `start`."""
    return torch.cat((stream[..., :start], values, stream[..., start + values.shape[-1] :]), -1)


def fit(x: Tensor, width: int) -> Tensor:
    """Cut, or padded with zeros."""
    return F.pad(x, (0, width - x.shape[-1]))


def rms(x: Tensor, eps: float) -> Tensor:
    return F.rms_norm(x.float(), x.shape[-1:], eps=eps)


def branches(model: "CinchModel") -> Iterator[tuple[int, nn.Module, RMSNorm]]:
    """Each sublayer's width, module and norm."""
    for layer in model.layers:
        yield layer.width, layer.self_attn, layer.input_layernorm
        yield layer.width, layer.mlp, layer.post_attention_layernorm


class PreLN:
    """A design takes a state from the embedding, through each sublayer, to the stream that the head reads."""

    def __init__(self, config: CinchConfig, model: "CinchModel") -> None:
        self.width = max(config.hidden_size, *config.cinch["widths"])
        self.sublayers = 2 * config.num_hidden_layers
        self.build(config, model)

    def build(self, config: CinchConfig, model: "CinchModel") -> None:
        """A design with tensors of its own adds them to `model` here."""

    def start(self, embedding: Tensor) -> Any:
        return fit(embedding, self.width)

    def update(self, state: Any, sublayer: Sublayer) -> Any:
        return replace(state, self.step(state[..., : sublayer.width], sublayer))

    def step(self, x: Tensor, sublayer: Sublayer) -> Tensor:
        """The new values of the sublayer's own coordinates."""
        return x + sublayer.branch(sublayer.norm(x))

    def finish(self, state: Any, model: "CinchModel") -> Tensor:
        return replace(state, model.norm(state[..., : model.layers[-1].width]))


class Sandwich(PreLN):
    def build(self, config: CinchConfig, model: "CinchModel") -> None:
        for width, module, _ in branches(model):
            module.post_norm = RMSNorm(width, config.rms_norm_eps)

    def step(self, x: Tensor, sublayer: Sublayer) -> Tensor:
        return x + sublayer.module.post_norm(sublayer.branch(sublayer.norm(x)))


class LNS(PreLN):
    def step(self, x: Tensor, sublayer: Sublayer) -> Tensor:
        return x + sublayer.branch(sublayer.norm(x) / math.sqrt(sublayer.number // 2 + 1))


class DeepNorm(PreLN):
    def step(self, x: Tensor, sublayer: Sublayer) -> Tensor:
        y = self.sublayers**0.25 * x.float() + sublayer.branch(x)
        return sublayer.norm(y - y.mean(-1, keepdim=True)).to(x.dtype)


class KEEL(Sandwich):
    def build(self, config: CinchConfig, model: "CinchModel") -> None:
        super().build(config, model)
        del model.layers[0].self_attn.post_norm

    def step(self, x: Tensor, sublayer: Sublayer) -> Tensor:
        y = (1 if sublayer.number < 2 else self.sublayers) * x.float() + sublayer.branch(sublayer.norm(x))
        return (sublayer.module.post_norm(y) if sublayer.number > 0 else y).to(x.dtype)


class MoDA(PreLN):
    """The state is the stream, and a list of the keys and values of earlier sublayers."""

    def build(self, config: CinchConfig, model: "CinchModel") -> None:
        self.kv_heads = config.num_key_value_heads
        for layer in model.layers[:-1]:
            layer.mlp.depth_kv = nn.Linear(layer.width, 2 * layer.self_attn.k_proj.out_features, bias=False)

    def start(self, embedding: Tensor) -> Any:
        return super().start(embedding), []

    def update(self, state: Any, sublayer: Sublayer) -> Any:
        stream, listed = state
        x = stream[..., : sublayer.width]
        normed = sublayer.norm(x)
        if hasattr(sublayer.module, "depth_kv"):
            both = sublayer.module.depth_kv(normed).unflatten(-1, (2, self.kv_heads, -1))
            listed.append(both.transpose(1, 3).unbind(2))
        y = sublayer.branch(normed) if sublayer.number % 2 else sublayer.branch(normed, listed=listed)
        return replace(stream, x + y), listed

    def finish(self, state: Any, model: "CinchModel") -> Tensor:
        return super().finish(state[0], model)


class HCRouter(nn.Module):
    """Gives each token's weights, in f32: to read [stream], to mix [written, read], and to write [stream]."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.mix_proj = nn.Linear(width, STREAMS + 1, bias=False)
        self.write_proj = nn.Linear(width, 1, bias=False)
        self.mix_static = nn.Parameter(torch.ones(STREAMS, STREAMS + 1))
        self.write_static = nn.Parameter(torch.ones(STREAMS))
        self.mix_scale = nn.Parameter(torch.zeros(1))
        self.write_scale = nn.Parameter(torch.zeros(1))

    def forward(self, streams: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        normed = rms(streams, 1e-8).to(streams.dtype)
        mix = self.mix_static + self.mix_scale * self.mix_proj(normed).float().tanh()
        write = self.write_static + self.write_scale * self.write_proj(normed).float().tanh()[..., 0]
        return mix[..., 0], mix[..., 1:].mT, write


class MHCRouter(nn.Module):
    """As HCRouter, with a mix that Sinkhorn's rounds make doubly stochastic."""

    SIZES = (STREAMS, STREAMS, STREAMS**2)
    ROUNDS, EPS = 20, 1e-6

    def __init__(self, width: int) -> None:
        super().__init__()
        self.proj = nn.Linear(STREAMS * width, sum(self.SIZES), bias=False)
        self.bias = nn.Parameter(torch.zeros(sum(self.SIZES)))
        self.scale = nn.Parameter(torch.zeros(len(self.SIZES)))

    def forward(self, streams: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        products = self.proj(rms(streams.flatten(-2), self.EPS).to(streams.dtype)).float()
        parts = zip(self.scale, products.split(self.SIZES, -1), self.bias.split(self.SIZES), strict=True)
        read, write, mix = (scale * product + bias for scale, product, bias in parts)
        mix = mix.unflatten(-1, (STREAMS, STREAMS)).softmax(-1) + self.EPS
        for axis in (-2, *(-1, -2) * (self.ROUNDS - 1)):
            mix = mix / (mix.sum(axis, keepdim=True) + self.EPS)
        return read.sigmoid(), mix, 2 * write.sigmoid()


class HC(PreLN):
    """The state is [batch, tokens, stream, width]."""

    def build(self, config: CinchConfig, model: "CinchModel") -> None:
        self.kind = config.residual_settings()["kind"]
        self.sum_before_norm = config.residual_settings().get("sum_before_norm", False)
        for width, module, _ in branches(model):
            module.add_module(self.kind, HCRouter(width) if self.kind == "hc" else MHCRouter(width))

    def start(self, embedding: Tensor) -> Any:
        return torch.stack([super().start(embedding)] * STREAMS, -2)

    def step(self, x: Tensor, sublayer: Sublayer) -> Tensor:
        read, mix, write = sublayer.module.get_submodule(self.kind)(x)
        y = sublayer.branch(sublayer.norm((read[..., None] * x).sum(-2)).to(x.dtype))
        return (mix @ x.float() + write[..., None] * y[..., None, :]).to(x.dtype)

    def finish(self, state: Any, model: "CinchModel") -> Tensor:
        if self.kind == "mhc":
            return super().finish(state.mean(-2), model)
        return super().finish(state.sum(-2), model) if self.sum_before_norm else super().finish(state, model).sum(-2)


class Mixer(nn.Module):
    EPS = 1e-5  # Also of the norm after it.

    def __init__(self, width: int) -> None:
        super().__init__()
        self.query = nn.Parameter(torch.zeros(width))
        self.key_gain = nn.Parameter(torch.ones(width))

    def forward(self, sources: list[Tensor]) -> Tensor:
        """Mixes whole sources, scored by their first coordinates."""
        stacked = torch.stack(sources)
        scores = rms(stacked[..., : len(self.query)], self.EPS) @ (self.query.float() * self.key_gain)
        return (scores.softmax(0)[..., None] * stacked).sum(0).to(stacked.dtype)


class AttnRes(PreLN):
    """The state lists the embedding and the sum of each block of outputs, padded with zeros to the stream's width."""

    def build(self, config: CinchConfig, model: "CinchModel") -> None:
        self.block = config.residual_settings().get("block", 1)
        for width, module, norm in [*branches(model), (model.layers[-1].width, model, model.norm)][1:]:
            module.depth = Mixer(width)
            norm.eps = Mixer.EPS

    def start(self, embedding: Tensor) -> Any:
        return [super().start(embedding)]

    def update(self, state: Any, sublayer: Sublayer) -> Any:
        x = sublayer.module.depth(state) if sublayer.number > 0 else state[0]
        y = fit(sublayer.branch(sublayer.norm(x[..., : sublayer.width])), self.width)
        return [*state[:-1], state[-1] + y] if sublayer.number % self.block else [*state, y]

    def finish(self, state: Any, model: "CinchModel") -> Tensor:
        return super().finish(model.depth(state), model)


DESIGNS = {
    "pre_ln": PreLN,
    "sandwich": Sandwich,
    "lns": LNS,
    "deepnorm": DeepNorm,
    "keel": KEEL,
    "moda": MoDA,
    "hc": HC,
    "mhc": HC,
    "block_attnres": AttnRes,
    "full_attnres": AttnRes,
}


class Projection(nn.Linear):
    """Widens the stream: `project` computes the new coordinates, and `project_all` all of them."""

    def __init__(self, how: str, narrow: int, wide: int) -> None:
        start = narrow if how == "project" else 0
        super().__init__(narrow, wide - start, bias=False)
        self.start = start

    def forward(self, stream: Tensor) -> Tensor:
        return replace(stream, super().forward(stream[..., : self.in_features]), self.start)


class Zeros(nn.Module):
    """Widens the stream, and forgets what was carried there."""

    def __init__(self, narrow: int, wide: int) -> None:
        super().__init__()
        self.narrow, self.wide = narrow, wide

    def forward(self, stream: Tensor) -> Tensor:
        return replace(stream, torch.zeros_like(stream[..., self.narrow : self.wide]), self.narrow)


def expansion(how: str, narrow: int, wide: int) -> nn.Module:
    if how == "carry" or wide <= narrow:
        return nn.Identity()
    return Zeros(narrow, wide) if how == "zero" else Projection(how, narrow, wide)


class Layer(nn.Module):
    def __init__(self, config: CinchConfig, layer: int) -> None:
        super().__init__()
        before, width = [config.hidden_size, *config.cinch["widths"]][layer : layer + 2]
        inner, moe = config.intermediate_sizes[layer], config.cinch.get("moe")
        self.layer, self.width = layer, width
        self.residual_mult = config.multiplier("residual_mult")
        self.expand = expansion(config.cinch["expand"], before, width)
        self.attends = config.model_kind() == "transformer"
        if self.attends:
            self.input_layernorm = norm_if(config, "norm", width)
            self.self_attn = Attention(config, layer)
        self.post_attention_layernorm = norm_if(config, "norm", width)
        activation, bias = config.cinch["activation"], config.cinch["bias"]
        self.mlp = Experts(width, inner, moe["experts"], moe["top_k"]) if moe else MLP(width, inner, activation, bias)

    def forward(self, state: Any, design: PreLN, context: Context) -> Any:
        transform = partial(self.scaled, self.mlp)
        first = 2 * self.layer
        state = self.expand(state)
        if self.attends:
            attend = partial(self.scaled, self.self_attn, context=context)
            state = design.update(state, Sublayer(first, self.width, self.input_layernorm, self.self_attn, attend))
        return design.update(state, Sublayer(first + 1, self.width, self.post_attention_layernorm, self.mlp, transform))

    def scaled(self, branch: nn.Module, x: Tensor, **arguments: Any) -> Tensor:
        return self.residual_mult * branch(x, **arguments)


class PlainLayer(nn.Module):
    """A layer of a plain MLP replaces the stream."""

    def __init__(self, config: CinchConfig, layer: int) -> None:
        super().__init__()
        self.activation, self.skip = config.cinch["activation"], config.cinch["skip"]
        self.linear = nn.Linear(config.intermediate_sizes[layer], config.cinch["widths"][layer], config.cinch["bias"])

    def forward(self, z: Tensor) -> Tensor:
        new = self.linear(ACTIVATIONS[self.activation](z))
        return new + self.skip * z if self.skip else new


class PlainModel(nn.Module):
    def __init__(self, config: CinchConfig) -> None:
        super().__init__()
        self.embed_tokens = nn.Embedding(config.vocab_size, config.hidden_size)
        self.layers = nn.Sequential(*(PlainLayer(config, layer) for layer in range(config.num_hidden_layers)))

    def forward(self, embedding: Tensor, context: Context) -> Tensor:
        return self.layers(embedding)


class CinchModel(nn.Module):
    def __init__(self, config: CinchConfig) -> None:
        super().__init__()
        how, last = config.cinch["expand"], config.cinch["widths"][-1]
        self.embedding_mult = config.multiplier("embedding_mult")
        self.embed_tokens = nn.Embedding(config.vocab_size, config.hidden_size)
        self.layers = nn.ModuleList(Layer(config, layer) for layer in range(config.num_hidden_layers))
        self.norm = norm_if(config, "final_norm", last)
        # Under `zero` the head still finds the carried values.
        self.expand = expansion("carry" if how == "zero" else how, last, config.hidden_size)
        self.design = DESIGNS[config.residual_settings()["kind"]](config, self)

    def forward(self, embedding: Tensor, context: Context) -> Tensor:
        state = self.design.start(embedding * self.embedding_mult)
        for layer in self.layers:
            state = layer(state, self.design, context)
        return self.expand(self.design.finish(state, self))[..., : embedding.shape[-1]]


def make_context(embedding: Tensor, mask: Tensor | None, positions: Tensor | None, cache: Cache | None) -> Context:
    """`mask` is [batch, keys] and zero at padding, where the keys are the cached tokens and then the new ones."""
    past = 0 if cache is None else cache.get_seq_length()
    keys = torch.arange(past + embedding.shape[1], device=embedding.device)
    present = torch.ones_like(keys[None], dtype=torch.bool) if mask is None else mask.bool()
    if positions is None:
        positions = (present.cumsum(-1) - 1)[:, past:]
    if past == 0 and mask is None:
        return Context(positions, None, cache)
    # Padding sees itself, so that no softmax is empty.
    queries = keys[past:, None]
    return Context(positions, ((keys < queries) & present[:, None, None]) | (keys == queries), cache)


class CinchForCausalLM(PreTrainedModel, GenerationMixin):
    config_class = CinchConfig
    base_model_prefix = "model"
    _no_split_modules = ["Layer"]
    _supports_sdpa = True
    _tied_weights_keys = {"lm_head.weight": "model.embed_tokens.weight"}

    def __init__(self, config: CinchConfig) -> None:
        super().__init__(config)
        plain = config.model_kind() == "plain_mlp"
        self.model = PlainModel(config) if plain else CinchModel(config)
        self.lm_head = nn.Linear(
            config.cinch["widths"][-1] if plain else config.hidden_size, config.vocab_size, bias=False
        )
        self.post_init()

    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        cache: Cache | None = None,
        inputs_embeds: Tensor | None = None,
        labels: Tensor | None = None,
        use_cache: bool | None = None,
        logits_to_keep: int = 0,
        past_key_values: Cache | None = None,
        **others: Any,
    ) -> CausalLMOutputWithPast:
        """The loss is the cross-entropy alone, without the routers' own."""
        cache = past_key_values if cache is None else cache
        if use_cache and cache is None:
            cache = DynamicCache()
        embedding = self.model.embed_tokens(input_ids) if inputs_embeds is None else inputs_embeds
        # Without attention no token sees another, and the cache stays empty.
        mask = attention_mask if self.config.model_kind() == "transformer" else None
        hidden = self.model(embedding, make_context(embedding, mask, position_ids, cache))
        logits = self.lm_head(hidden[:, -logits_to_keep:] / self.config.logit_divisor())
        loss = None if labels is None else self.loss_function(logits, labels, self.config.vocab_size, **others)
        return CausalLMOutputWithPast(loss=loss, logits=logits, **{CACHE: cache})
