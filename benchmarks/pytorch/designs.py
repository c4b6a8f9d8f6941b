"""The ten residual designs of docs/reference/designs.md in PyTorch: how a model's attentions and MLPs are joined.

B sequences of T positions, layer width W, N streams. Where two forms give one result, this has the one that is faster
in eager mode on a CPU.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from benchmarks.pytorch.config import Model
from benchmarks.pytorch.layer import Layer, Pair, inits, weighted_sum

N = 4
HC_EPS, MHC_EPS, MIXER_EPS = 1e-8, 1e-6, 1e-5
SINKHORN_ROUNDS = 20


@dataclass
class Stream:
    """The live coordinates of the stream, apart from the rest, so that no layer copies those that it skips."""

    x: Tensor  # [B, T, W], or [B, T, N, W]
    tails: list[Tensor] = field(default_factory=list)  # a stack of the coordinates beyond `x`, lowest on top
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
    number: int  # twice the layer for attention, and one more for the MLP
    norm_weight: Tensor
    branch: Callable[[Tensor], Tensor]  # without norm, multiplier or addition


def prefix(number: int) -> str:
    return f"model.layers.{number // 2}.{'mlp' if number % 2 else 'self_attn'}."


def inverse_rms(x: Tensor, width: int, eps: float) -> Tensor:
    """Scaling a few products by this is cheaper than normalising `x` before them."""
    return (torch.linalg.vecdot(x, x) / width + eps).rsqrt()


class PreLN(nn.Module):
    """A design takes a state from the embedding, through each sublayer, to the head."""

    def __init__(self, config: Model, layers: Sequence[Layer]) -> None:
        super().__init__()
        self.config = config
        self.mult = config.scaling.residual_mult
        self.widths = [width for width in config.widths for _ in range(2)]  # by sublayer
        self.owned = nn.ParameterList()
        self.roles: dict[str, str] = {}  # of `owned`, by cinch's names; see Transformer.roles
        self.build(layers)

    def build(self, layers: Sequence[Layer]) -> None:
        """Adds the design's own parameters, and makes its changes to the layers' initial values."""

    def add(self, name: str, role: str, values: Tensor) -> nn.Parameter:
        self.owned.append(nn.Parameter(values))
        self.roles[name] = role
        return self.owned[-1]

    def norm(self, x: Tensor, norm_weight: Tensor, eps: float | None = None) -> Tensor:
        return F.rms_norm(x, norm_weight.shape, norm_weight, self.config.norm_eps if eps is None else eps)

    def start(self, embedding: Tensor) -> Any:
        return Stream(embedding)

    def update(self, state: Any, sublayer: Sublayer) -> None:
        x = state.resize(len(sublayer.norm_weight), carry=self.config.expand == "carry")
        state.x = self.step(x, sublayer)

    def step(self, x: Tensor, sublayer: Sublayer) -> Tensor:
        return x.add(sublayer.branch(self.norm(x, sublayer.norm_weight)), alpha=self.mult)

    def finish(self, state: Any, norm_weight: Tensor) -> Stream:
        """Returns one stream, after the final norm."""
        return Stream(self.norm(state.x, norm_weight), state.tails)


class Sandwich(PreLN):
    FIRST_POST_NORM = 0

    def build(self, layers: Sequence[Layer]) -> None:
        self.post_gains = {
            number: self.add(f"{prefix(number)}post_norm.weight", "norm_weight", torch.ones(width))
            for number, width in enumerate(self.widths)
            if number >= self.FIRST_POST_NORM
        }

    def step(self, x: Tensor, sublayer: Sublayer) -> Tensor:
        y = sublayer.branch(self.norm(x, sublayer.norm_weight)).to(x.dtype)
        return x + self.norm(y, self.post_gains[sublayer.number], self.config.norm_eps / self.mult**2)


class Keel(Sandwich):
    FIRST_POST_NORM = 1

    def step(self, x: Tensor, sublayer: Sublayer) -> Tensor:
        skip = 1 if sublayer.number < 2 else len(self.widths)
        x = x.add(sublayer.branch(self.norm(x, sublayer.norm_weight)), alpha=self.mult / skip)
        return self.norm(x, self.post_gains[sublayer.number], self.config.norm_eps / skip**2) if sublayer.number else x


class Lns(PreLN):
    def step(self, x: Tensor, sublayer: Sublayer) -> Tensor:
        norm_weight = sublayer.norm_weight / math.sqrt(sublayer.number // 2 + 1)
        return x.add(sublayer.branch(self.norm(x, norm_weight)), alpha=self.mult)


class DeepNorm(PreLN):
    def build(self, layers: Sequence[Layer]) -> None:
        for layer in layers:
            layer.scale_weights(("v", "o", "gate", "up", "down"), (8 * len(layers)) ** -0.25)

    def step(self, x: Tensor, sublayer: Sublayer) -> Tensor:
        skip = len(self.widths) ** 0.25
        y = x.add(sublayer.branch(x), alpha=self.mult / skip)
        return F.layer_norm(y, sublayer.norm_weight.shape, sublayer.norm_weight, None, self.config.norm_eps / skip**2)


class Moda(PreLN):
    """Attention reads the list and appends to it; this appends for the MLPs."""

    def build(self, layers: Sequence[Layer]) -> None:
        width = self.widths[0]
        draw, _ = inits(self.config, width)
        rows = 2 * self.config.kv_heads * width // self.config.heads
        self.projections = {
            number: self.add(f"{prefix(number)}depth_kv.weight", "hidden", draw(rows, width).data)
            for number in range(1, len(self.widths) - 1, 2)
        }

    def start(self, embedding: Tensor) -> Stream:
        return Stream(embedding, pairs=[])

    def update(self, state: Any, sublayer: Sublayer) -> None:
        x = state.resize(len(sublayer.norm_weight))
        normed = self.norm(x, sublayer.norm_weight)
        if sublayer.number in self.projections:
            both = F.linear(normed, self.projections[sublayer.number])
            state.pairs.append(both.unflatten(-1, (2, self.config.kv_heads, -1)).unbind(2))
        state.x = x.add(sublayer.branch(normed), alpha=self.mult)


class HyperConnections(PreLN):
    def build(self, layers: Sequence[Layer]) -> None:
        self.routers = [self.add_router(number, width) for number, width in enumerate(self.widths)]
        for layer in layers:
            layer.scale_weights(("o", "down"), N**-0.5)

    def add_router(self, number: int, width: int) -> list[Tensor]:
        name, eye = f"{prefix(number)}hc.", torch.eye(N)
        return [
            self.add(f"{name}mix_proj.weight", "decayed", torch.zeros(N + 1, width)),
            self.add(f"{name}write_proj.weight", "decayed", torch.zeros(1, width)),
            self.add(f"{name}mix_static", "undecayed", torch.cat((eye[:, number % N, None], eye), 1)),
            self.add(f"{name}write_static", "undecayed", torch.ones(N)),
            self.add(f"{name}mix_scale", "decayed", torch.full((1,), 0.01)),
            self.add(f"{name}write_scale", "decayed", torch.full((1,), 0.01)),
        ]

    def route(self, x: Tensor, router: list[Tensor]) -> tuple[Tensor, Tensor]:
        """[B, T, 1 + N, N] weights that give the branch's input and then the streams, and [B, T, N] for its output."""
        mix_proj, write_proj, mix_static, write_static, mix_scale, write_scale = router
        products = F.linear(x, torch.cat((mix_proj, write_proj))) * inverse_rms(x, x.shape[-1], HC_EPS)[..., None]
        mix, write = products.tanh().split((N + 1, 1), -1)
        return (mix_static + mix_scale * mix).mT, write_static + write_scale * write.squeeze(-1)

    def start(self, embedding: Tensor) -> Stream:
        return Stream(embedding[:, :, None].repeat(1, 1, N, 1))

    def step(self, x: Tensor, sublayer: Sublayer) -> Tensor:
        with torch.autocast(x.device.type, enabled=False):
            mix, write = self.route(x, self.routers[sublayer.number])
            read, kept = (mix @ x).split((1, N), 2)
        y = sublayer.branch(self.norm(read.squeeze(2), sublayer.norm_weight))
        return torch.addcmul(kept, self.mult * write[..., None], y[:, :, None])

    def finish(self, state: Any, norm_weight: Tensor) -> Stream:
        x = (
            self.norm(state.x.sum(2), norm_weight)
            if self.config.residual.sum_before_norm
            else self.norm(state.x, norm_weight).sum(2)
        )
        return Stream(x, [tail.sum(2) for tail in state.tails])


def sinkhorn(logits: Tensor) -> Tensor:
    """For [row, column, ...]: with the tokens last, every step is vectorised over them."""
    matrix = logits.softmax(1) + MHC_EPS
    for step in range(2 * SINKHORN_ROUNDS - 1):
        matrix = matrix / (matrix.sum(step % 2, keepdim=True) + MHC_EPS)
    return matrix


class ConstrainedConnections(HyperConnections):
    def add_router(self, number: int, width: int) -> list[Tensor]:
        name, eye = f"{prefix(number)}mhc.", torch.eye(N)
        bias = torch.cat((16 * eye[number % N] - 8, torch.zeros(N), 8 * eye.flatten() - 8))
        return [
            self.add(f"{name}proj.weight", "decayed", torch.zeros(len(bias), N * width)),
            self.add(f"{name}bias", "undecayed", bias),
            self.add(f"{name}scale", "undecayed", torch.full((3,), 0.01)),
        ]

    def route(self, x: Tensor, router: list[Tensor]) -> tuple[Tensor, Tensor]:
        proj, bias, scale = router
        flat, sizes = x.flatten(2), (N, N, N * N)
        products = F.linear(flat, proj) * inverse_rms(flat, flat.shape[-1], MHC_EPS)[..., None]
        scales = torch.cat([one.expand(size) for one, size in zip(scale.unbind(), sizes, strict=True)])
        read, write, mix = torch.addcmul(bias, scales, products).split(sizes, -1)
        mix = sinkhorn(mix.permute(2, 0, 1).contiguous().unflatten(0, (N, N))).permute(2, 3, 0, 1)
        return torch.cat((read.sigmoid()[:, :, None], mix), 2), 2 * write.sigmoid()

    def finish(self, state: Any, norm_weight: Tensor) -> Stream:
        return Stream(self.norm(state.x.mean(2), norm_weight), [tail.mean(2) for tail in state.tails])


def fit(x: Tensor, width: int) -> Tensor:
    """Cuts `x`, or pads it with zeros."""
    if x.shape[-1] == width:
        return x
    return x[..., :width] if x.shape[-1] > width else F.pad(x, (0, width - x.shape[-1]))


class Source:
    """Its products with every mixer that will see it are one multiplication, and its norm is found once per width."""

    def __init__(self, value: Tensor, directions: Tensor, mixers: range) -> None:
        self.value = value
        products = F.linear(value, directions[mixers.start - 1 : mixers.stop - 1, : value.shape[-1]])
        self.products = dict(zip(mixers, products.unbind(-1), strict=True))
        self.scales: dict[int, Tensor] = {}

    def scale(self, width: int) -> Tensor:
        if width not in self.scales:
            self.scales[width] = inverse_rms(fit(self.value, min(width, self.value.shape[-1])), width, MIXER_EPS)
        return self.scales[width]


@dataclass
class Sources:
    directions: Tensor  # each mixer's query times its key norm weight, padded with zeros; mixer 1 is the first
    sources: list[Source]
    pairs: None = None


class AttentionResiduals(PreLN):
    def build(self, layers: Sequence[Layer]) -> None:
        self.block = 1
        if self.config.residual.kind == "block_attnres":
            self.block = self.config.residual.block or max(1, round(len(self.widths) / 8))
        self.mixers = []
        for number, width in enumerate([*self.widths[1:], self.widths[-1]], 1):
            name = (prefix(number) if number < len(self.widths) else "model.") + "depth."
            query = self.add(f"{name}query", "decayed", torch.zeros(width))
            self.mixers.append((query, self.add(f"{name}key_gain", "norm_weight", torch.ones(width))))

    def start(self, embedding: Tensor) -> Sources:
        widest = max(self.config.width, *self.widths)
        directions = torch.stack([fit(query * norm_weight, widest) for query, norm_weight in self.mixers])
        with torch.autocast(embedding.device.type, enabled=False):
            return Sources(directions, [Source(embedding, directions, range(1, len(self.widths) + 1))])

    def mix(self, sources: list[Source], number: int, scored: int, width: int) -> Tensor:
        products = torch.stack([source.products[number] for source in sources])
        weights = (products * torch.stack([source.scale(scored) for source in sources])).softmax(0)
        return weighted_sum(weights, [fit(source.value, width) for source in sources])

    def update(self, state: Any, sublayer: Sublayer) -> None:
        number, width, sources = sublayer.number, len(sublayer.norm_weight), state.sources
        if number == 0:
            x = self.norm(fit(sources[0].value, width), sublayer.norm_weight)
        else:
            x = self.norm(self.mix(sources, number, width, width), sublayer.norm_weight, MIXER_EPS)
        y = sublayer.branch(x).to(x.dtype)
        if number % self.block:
            total = sources.pop().value
            widest = max(width, total.shape[-1])
            y = fit(total, widest).add(fit(y, widest), alpha=self.mult)
        elif self.mult != 1:
            y = self.mult * y
        last_mixer = number + 1 if (number + 1) % self.block else len(self.widths)
        with torch.autocast(y.device.type, enabled=False):
            sources.append(Source(y, state.directions, range(number + 1, last_mixer + 1)))

    def finish(self, state: Any, norm_weight: Tensor) -> Stream:
        mixed = Stream(
            self.mix(state.sources, len(self.widths), len(norm_weight), max(len(norm_weight), self.config.width))
        )
        return Stream(self.norm(mixed.resize(len(norm_weight)), norm_weight, MIXER_EPS), mixed.tails)


DESIGNS: dict[str, type[PreLN]] = {
    "pre_ln": PreLN,
    "sandwich": Sandwich,
    "lns": Lns,
    "deepnorm": DeepNorm,
    "keel": Keel,
    "moda": Moda,
    "hc": HyperConnections,
    "mhc": ConstrainedConnections,
    "block_attnres": AttentionResiduals,
    "full_attnres": AttentionResiduals,
}
