"""A transformer whose layers differ in width, from the embedding to what the head reads, in PyTorch alone.

Every token has one stream, as wide as the widest layer. A layer reads and rewrites its first coordinates, and leaves
the rest to later layers. The residual designs other than Pre-LN vary this.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from .cinch_designs import DESIGNS, PreLN, Sublayer
from .cinch_layers import ACTIVATIONS, MLP, Attention, Context, MixtureOfExperts, Pair, RMSNorm, Route
from .cinch_settings import Settings

PROJECTING = ("project", "project_all")
PLAIN_PASS = Context()


class Expansion(nn.Linear):
    """Widens the stream: `project` computes the new coordinates, and `project_all` all of them."""

    def __init__(self, how: str, narrow: int, wide: int) -> None:
        super().__init__(narrow, wide - narrow if how == "project" else wide, bias=False)
        self.appends = how == "project"

    def forward(self, x: Tensor) -> Tensor:
        projected = super().forward(x.to(self.weight.dtype)).float()
        return torch.cat((x, projected), -1) if self.appends else projected


def expansion(settings: Settings, before: int, after: int) -> Expansion | None:
    return Expansion(settings.expand, before, after) if settings.expand in PROJECTING and after > before else None


def norm_if(wanted: bool, settings: Settings, width: int) -> nn.Module:
    return RMSNorm(width, settings.norm_eps) if wanted else nn.Identity()


class Layer(nn.Module):
    def __init__(self, settings: Settings, index: int) -> None:
        super().__init__()
        before, width = [settings.width, *settings.widths][index : index + 2]
        inner = settings.inners[index]
        self.index, self.width = index, width
        self.attends = settings.kind == "transformer"
        self.norms_after = settings.norm and settings.norm_position == "after"
        self.expand = expansion(settings, before, width)
        if self.attends:
            self.input_layernorm = norm_if(settings.norm and not self.norms_after, settings, width)
            self.self_attn = Attention(settings, index)
        self.post_attention_layernorm = norm_if(settings.norm and not self.norms_after, settings, width)
        if settings.moe:
            self.mlp: nn.Module = MixtureOfExperts(settings.moe, width, inner)
        else:
            self.mlp = MLP(width, inner, settings.activation, settings.bias)
        for sublayer in self.sublayers() if self.norms_after else []:
            sublayer.module.post_norm = RMSNorm(width, settings.norm_eps)

    def sublayers(
        self, context: Context = PLAIN_PASS, pairs: list[Pair] | None = None, routes: list[Route] | None = None
    ) -> list[Sublayer]:
        arguments = [routes] if isinstance(self.mlp, MixtureOfExperts) else []
        mlp = partial(self.run, self.mlp, context, arguments)
        last = Sublayer(2 * self.index + 1, self.width, self.post_attention_layernorm, self.mlp, mlp)
        if not self.attends:
            return [last]
        attend = partial(self.run, self.self_attn, context, [context, pairs])
        return [Sublayer(2 * self.index, self.width, self.input_layernorm, self.self_attn, attend), last]

    def run(self, branch: nn.Module, context: Context, arguments: list[Any], x: Tensor) -> Tensor:
        y = branch(x.to(context.dtype), *arguments)
        return branch.post_norm(y) if self.norms_after else y

    def forward(self, state: Any, design: PreLN, context: Context) -> tuple[Any, list[Route]]:
        """Returns the state, and the router's choices if there is one."""
        routes: list[Route] = []
        if self.expand is not None:
            state.x = self.expand(state.x)
        for sublayer in self.sublayers(context, state.pairs, routes):
            design.update(state, sublayer)
        return state, routes


class PlainLayer(nn.Module):
    """A layer of a plain MLP replaces the stream."""

    def __init__(self, settings: Settings, index: int) -> None:
        super().__init__()
        self.activation, self.skip, self.width = settings.activation, settings.skip, settings.widths[index]
        self.linear = nn.Linear(settings.inners[index], self.width, settings.bias)

    def forward(self, state: Any, design: PreLN, context: Context) -> tuple[Any, list[Route]]:
        new = self.linear(ACTIVATIONS[self.activation](state.x).to(context.dtype)).float()
        state.x = new + self.skip * state.x if self.skip else new
        return state, []


class Decoder(nn.Module):
    """A pass is `start`, `run_layers` and `finish`, which a pipeline takes apart."""

    def __init__(self, settings: Settings) -> None:
        super().__init__()
        self.settings = settings
        self.gradient_checkpointing = False
        is_plain, last = settings.kind == "plain_mlp", settings.widths[-1]
        self.head_width = last if is_plain else settings.width
        self.embed_tokens = nn.Embedding(settings.vocab, settings.width)
        kind = PlainLayer if is_plain else Layer
        self.layers = nn.ModuleList(kind(settings, index) for index in range(len(settings.widths)))
        self.norm = norm_if(settings.final_norm and not is_plain, settings, last)
        self.expand = expansion(settings, last, settings.width)
        self.design = DESIGNS[settings.residual.kind](settings, self)

    def start(self, embedding: Tensor) -> Any:
        return self.design.start(embedding.float() * self.settings.embedding_mult)

    def run_layers(self, state: Any, context: Context, hidden: list[Tensor] | None = None) -> tuple[Any, list[Route]]:
        """Returns the last state and the routers' choices. Appends each layer's output to `hidden`."""
        routes: list[Route] = []
        for layer in self.layers:
            if self.gradient_checkpointing and self.training:
                # Only this kind of checkpoint follows gradients into a state.
                state, own = checkpoint(self.run_on_copy, layer, state, context, use_reentrant=False)
            else:
                state, own = layer(state, self.design, context)
            routes += own
            if hidden is not None:
                hidden.append(self.design.hidden_state(state, layer.width))
        return state, routes

    def run_on_copy(self, layer: nn.Module, state: Any, context: Context) -> Any:
        return layer(state.to(), self.design, context)

    def finish(self, state: Any) -> Tensor:
        """Under `zero` too, the head finds the carried values."""
        stream = self.design.finish(state, self)
        return stream.resize(self.head_width) if self.expand is None else self.expand(stream.x)

    def forward(self, embedding: Tensor, context: Context, hidden: list[Tensor] | None = None) -> Tensor:
        return self.finish(self.run_layers(self.start(embedding), context, hidden)[0])
