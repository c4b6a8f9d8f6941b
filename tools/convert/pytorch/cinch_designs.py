"""cinch's ten residual designs: how a model's attentions and MLPs are joined.

B sequences of T positions, layer width W, N streams. Where two forms give one result, this has the one that is faster
in eager mode on a CPU.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .cinch_layers import Pair, RMSNorm, weighted_sum
from .cinch_settings import Settings

N = 4
HC_EPS, MHC_EPS, MIXER_EPS = 1e-8, 1e-6, 1e-5
SINKHORN_ROUNDS = 20


class State:
    """What a design carries from layer to layer. A layer changes it in place."""

    def to(self, device: torch.device | None = None, **_: Any) -> Any:
        """A copy, which shares the tensors that are on that device."""

        def moved(value: Any) -> Any:
            if isinstance(value, dict):
                return {key: moved(item) for key, item in value.items()}
            if isinstance(value, list | tuple):
                return type(value)(map(moved, value))
            return value.to(device) if isinstance(value, Tensor | State) else value

        return type(self)(**moved(vars(self)))


@dataclass
class Stream(State):
    """The live coordinates of the stream, apart from the rest, so that no layer copies those that it skips."""

    x: Tensor  # [B, T, W], or [B, T, N, W]
    tails: list[Tensor] = field(default_factory=list)  # A stack of the coordinates beyond `x`, lowest on top
    pairs: list[Pair] | None = None  # MoDA's list

    def resize(self, width: int, carry: bool = True) -> Tensor:
        """Narrowing pushes a view. Widening pops what it covers, and takes those values if `carry`, else zeros."""
        missing = width - self.x.shape[-1]
        if missing < 0:
            self.x, tail = self.x.split((width, -missing), -1)
            self.tails.append(tail)
        if missing <= 0:
            return self.x
        parts = [self.x]
        while missing and self.tails:
            tail = self.tails.pop()
            if tail.shape[-1] > missing:
                tail, rest = tail.split((missing, tail.shape[-1] - missing), -1)
                self.tails.append(rest)
            parts.append(tail if carry else torch.zeros_like(tail))
            missing -= tail.shape[-1]
        if missing:
            parts.append(self.x.new_zeros(*self.x.shape[:-1], missing))
        self.x = torch.cat(parts, -1)
        return self.x


class Sublayer(NamedTuple):
    number: int  # Twice the layer for attention, and one more for the MLP.
    width: int
    norm: nn.Module  # The one before the branch, or else an identity.
    module: nn.Module  # Holds the branch's tensors, and those that the design gave it.
    branch: Callable[[Tensor], Tensor]  # Without that norm, the multiplier or the addition.


def sublayers_of(model: nn.Module) -> Iterator[Sublayer]:
    for layer in model.layers:
        yield from layer.sublayers()


def inverse_rms(x: Tensor, width: int, eps: float) -> Tensor:
    """Scaling a few products by this is cheaper than normalising `x` before them."""
    return (torch.linalg.vecdot(x, x) / width + eps).rsqrt()


def zero_matrix(inputs: int, outputs: int) -> nn.Module:
    return nn.ParameterDict({"weight": nn.Parameter(torch.zeros(outputs, inputs))})


class PreLN:
    """A design takes a state from the embedding, through each sublayer, to the head."""

    def __init__(self, settings: Settings, model: nn.Module) -> None:
        self.settings = settings
        self.mult = settings.residual_mult
        self.sublayers = 2 * len(settings.widths)
        self.build(model)

    def build(self, model: nn.Module) -> None:
        """Adds the design's own tensors to the model, and sets its norms."""

    def initial_gains(self) -> dict[str, float]:
        """Factors on the initial values of projections, by their names."""
        return {}

    def start(self, embedding: Tensor) -> Any:
        return Stream(embedding)

    def update(self, state: Any, sublayer: Sublayer) -> None:
        state.x = self.step(state.resize(sublayer.width, carry=self.settings.expand == "carry"), sublayer)

    def step(self, x: Tensor, sublayer: Sublayer) -> Tensor:
        return x.add(sublayer.branch(sublayer.norm(x)), alpha=self.mult)

    def hidden_state(self, state: Any, width: int) -> Tensor:
        """[B, T, W], after a layer of this width."""
        return state.x

    def finish(self, state: Any, model: nn.Module) -> Stream:
        """Returns one stream, after the final norm."""
        return Stream(model.norm(state.x), state.tails)


class Sandwich(PreLN):
    def build(self, model: nn.Module) -> None:
        for sublayer in sublayers_of(model):
            sublayer.module.post_norm = RMSNorm(sublayer.width, self.settings.norm_eps / self.mult**2)

    def step(self, x: Tensor, sublayer: Sublayer) -> Tensor:
        return x + sublayer.module.post_norm(sublayer.branch(sublayer.norm(x)))


class Keel(PreLN):
    def build(self, model: nn.Module) -> None:
        for sublayer in list(sublayers_of(model))[1:]:
            sublayer.module.post_norm = RMSNorm(sublayer.width, self.settings.norm_eps / self.skip(sublayer) ** 2)

    def skip(self, sublayer: Sublayer) -> int:
        return 1 if sublayer.number < 2 else self.sublayers

    def step(self, x: Tensor, sublayer: Sublayer) -> Tensor:
        x = x.add(sublayer.branch(sublayer.norm(x)), alpha=self.mult / self.skip(sublayer))
        return sublayer.module.post_norm(x) if sublayer.number else x


class Lns(PreLN):
    def build(self, model: nn.Module) -> None:
        for sublayer in sublayers_of(model):
            getattr(sublayer.module, "post_norm", sublayer.norm).gain = 1 / math.sqrt(sublayer.number // 2 + 1)


class DeepNorm(PreLN):
    def initial_gains(self) -> dict[str, float]:
        return dict.fromkeys(("v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"), (4 * self.sublayers) ** -0.25)

    def step(self, x: Tensor, sublayer: Sublayer) -> Tensor:
        skip = self.sublayers**0.25
        y = x.add(sublayer.branch(x), alpha=self.mult / skip)
        return F.layer_norm(y, (sublayer.width,), sublayer.norm.weight.float(), None, self.settings.norm_eps / skip**2)


class Moda(PreLN):
    """Attention reads the list and appends to it; this appends for the MLPs."""

    def build(self, model: nn.Module) -> None:
        _, self.kv_heads, size = self.settings.attention_shapes[0]
        for sublayer in list(sublayers_of(model))[1:-1:2]:
            sublayer.module.depth_kv = nn.Linear(sublayer.width, 2 * self.kv_heads * size, bias=False)

    def start(self, embedding: Tensor) -> Stream:
        return Stream(embedding, pairs=[])

    def update(self, state: Any, sublayer: Sublayer) -> None:
        x = state.resize(sublayer.width)
        normed = sublayer.norm(x)
        if hasattr(sublayer.module, "depth_kv"):
            both = sublayer.module.depth_kv(normed.to(sublayer.module.depth_kv.weight.dtype))
            state.pairs.append(both.unflatten(-1, (2, self.kv_heads, -1)).unbind(2))
        state.x = x.add(sublayer.branch(normed), alpha=self.mult)


class StreamRouter(nn.Module):
    """Gives [B, T, 1 + N, N] weights for the branch's input and then the streams, and [B, T, N] for its output."""

    def __init__(self, number: int, width: int) -> None:
        super().__init__()
        self.mix_proj, self.write_proj = zero_matrix(width, N + 1), zero_matrix(width, 1)
        self.mix_static = nn.Parameter(torch.cat((torch.eye(N)[:, number % N, None], torch.eye(N)), 1))
        self.write_static = nn.Parameter(torch.ones(N))
        self.mix_scale = nn.Parameter(torch.full((1,), 0.01))
        self.write_scale = nn.Parameter(torch.full((1,), 0.01))

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        matrix = torch.cat((self.mix_proj.weight, self.write_proj.weight)).float()
        mix, write = (F.linear(x, matrix) * inverse_rms(x, x.shape[-1], HC_EPS)[..., None]).tanh().split((N + 1, 1), -1)
        return (self.mix_static + self.mix_scale * mix).mT, self.write_static + self.write_scale * write.squeeze(-1)


def sinkhorn(logits: Tensor) -> Tensor:
    """For [row, column, ...]: with the tokens last, every step is vectorised over them."""
    matrix = logits.softmax(1) + MHC_EPS
    for step in range(2 * SINKHORN_ROUNDS - 1):
        matrix = matrix / (matrix.sum(step % 2, keepdim=True) + MHC_EPS)
    return matrix


class ConstrainedRouter(nn.Module):
    """As StreamRouter, with a mix that Sinkhorn's rounds make doubly stochastic."""

    def __init__(self, number: int, width: int) -> None:
        super().__init__()
        eye = torch.eye(N)
        self.bias = nn.Parameter(torch.cat((16 * eye[number % N] - 8, torch.zeros(N), 8 * eye.flatten() - 8)))
        self.proj = zero_matrix(N * width, len(self.bias))
        self.scale = nn.Parameter(torch.full((3,), 0.01))

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        flat, sizes = x.flatten(2), (N, N, N * N)
        products = F.linear(flat, self.proj.weight.float()) * inverse_rms(flat, flat.shape[-1], MHC_EPS)[..., None]
        scales = torch.cat([one.expand(size) for one, size in zip(self.scale.unbind(), sizes, strict=True)])
        read, write, mix = torch.addcmul(self.bias, scales, products).split(sizes, -1)
        mix = sinkhorn(mix.permute(2, 0, 1).contiguous().unflatten(0, (N, N))).permute(2, 3, 0, 1)
        return torch.cat((read.sigmoid()[:, :, None], mix), 2), 2 * write.sigmoid()


class HyperConnections(PreLN):
    """HC and mHC."""

    def build(self, model: nn.Module) -> None:
        self.kind = self.settings.residual.kind
        router = StreamRouter if self.kind == "hc" else ConstrainedRouter
        for sublayer in sublayers_of(model):
            sublayer.module.add_module(self.kind, router(sublayer.number, sublayer.width))

    def initial_gains(self) -> dict[str, float]:
        return dict.fromkeys(("o_proj", "down_proj"), N**-0.5)

    def start(self, embedding: Tensor) -> Stream:
        return Stream(embedding[:, :, None].repeat(1, 1, N, 1))

    def step(self, x: Tensor, sublayer: Sublayer) -> Tensor:
        with torch.autocast(x.device.type, enabled=False):
            mix, write = getattr(sublayer.module, self.kind)(x)
            read, kept = (mix @ x).split((1, N), 2)
        y = sublayer.branch(sublayer.norm(read.squeeze(2)))
        return torch.addcmul(kept, self.mult * write[..., None], y[:, :, None])

    def hidden_state(self, state: Any, width: int) -> Tensor:
        return state.x.mean(2)

    def finish(self, state: Any, model: nn.Module) -> Stream:
        if self.kind == "mhc":
            return Stream(model.norm(state.x.mean(2)), [tail.mean(2) for tail in state.tails])
        x = model.norm(state.x.sum(2)) if self.settings.residual.sum_before_norm else model.norm(state.x).sum(2)
        return Stream(x, [tail.sum(2) for tail in state.tails])


def fit(x: Tensor, width: int) -> Tensor:
    """Cuts `x`, or pads it with zeros."""
    if x.shape[-1] == width:
        return x
    return x[..., :width] if x.shape[-1] > width else F.pad(x, (0, width - x.shape[-1]))


@dataclass
class Source(State):
    value: Tensor
    products: dict[int, Tensor]  # With each mixer that will see it.
    scales: dict[int, Tensor]  # Its inverse norm, which is found once for each width.

    def scale(self, width: int) -> Tensor:
        if width not in self.scales:
            self.scales[width] = inverse_rms(fit(self.value, min(width, self.value.shape[-1])), width, MIXER_EPS)
        return self.scales[width]


@dataclass
class Sources(State):
    directions: Tensor  # Each mixer's query times its key norm weight, padded with zeros. Mixer 1 is the first.
    sources: list[Source]
    pairs: None = None

    def add(self, value: Tensor, mixers: range) -> None:
        with torch.autocast(value.device.type, enabled=False):
            products = F.linear(value, self.directions[mixers.start - 1 : mixers.stop - 1, : value.shape[-1]])
        self.sources.append(Source(value, dict(zip(mixers, products.unbind(-1), strict=True)), {}))

    def mix(self, mixer: int, scored: int, width: int) -> Tensor:
        products = torch.stack([source.products[mixer] for source in self.sources])
        weights = (products * torch.stack([source.scale(scored) for source in self.sources])).softmax(0)
        return weighted_sum(weights, [fit(source.value, width) for source in self.sources])


class AttentionResiduals(PreLN):
    def build(self, model: nn.Module) -> None:
        residual = self.settings.residual
        self.block = (residual.block or max(1, round(self.sublayers / 8))) if residual.kind == "block_attnres" else 1
        places = [(sublayer.width, sublayer.module, sublayer.norm) for sublayer in sublayers_of(model)]
        self.mixers = []
        for width, module, norm in [*places[1:], (self.settings.widths[-1], model, model.norm)]:
            query, key_gain = nn.Parameter(torch.zeros(width)), nn.Parameter(torch.ones(width))
            module.depth = nn.ParameterDict({"query": query, "key_gain": key_gain})
            norm.eps = MIXER_EPS
            self.mixers.append(module.depth)

    def start(self, embedding: Tensor) -> Sources:
        widest = max(self.settings.width, *self.settings.widths)
        directions = [fit(mixer.query.float() * mixer.key_gain, widest).to(embedding.device) for mixer in self.mixers]
        state = Sources(torch.stack(directions), [])
        state.add(embedding, range(1, self.sublayers + 1))
        return state

    def update(self, state: Any, sublayer: Sublayer) -> None:
        number, width = sublayer.number, sublayer.width
        x = state.mix(number, width, width) if number else fit(state.sources[0].value, width)
        y = sublayer.branch(sublayer.norm(x)).float()
        if number % self.block:
            total = state.sources.pop().value
            widest = max(width, total.shape[-1])
            y = fit(total, widest).add(fit(y, widest), alpha=self.mult)
        elif self.mult != 1:
            y = self.mult * y
        last_mixer = number + 1 if (number + 1) % self.block else self.sublayers
        state.add(y, range(number + 1, last_mixer + 1))

    def hidden_state(self, state: Any, width: int) -> Tensor:
        return torch.stack([fit(source.value, width) for source in state.sources]).sum(0)

    def finish(self, state: Any, model: nn.Module) -> Stream:
        last = self.settings.widths[-1]
        mixed = Stream(state.mix(self.sublayers, last, max(last, self.settings.width)))
        return Stream(model.norm(mixed.resize(last)), mixed.tails)


DESIGNS: dict[str, type[PreLN]] = {
    "pre_ln": PreLN,
    "sandwich": Sandwich,
    "lns": Lns,
    "deepnorm": DeepNorm,
    "keel": Keel,
    "moda": Moda,
    "hc": HyperConnections,
    "mhc": HyperConnections,
    "block_attnres": AttentionResiduals,
    "full_attnres": AttentionResiduals,
}
