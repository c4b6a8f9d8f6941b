"""Attention, the MLP and the experts. Each maps [B, T, W] to the same, and knows nothing of the residual stream.

B sequences of T positions, layer width W. Modules have the names of cinch's tensors.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .cinch_settings import Moe, Settings, of_layer

Pair = tuple[Tensor, Tensor]  # Each token's keys and values: [B, T, key heads, head size]

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "relu": F.relu,
    "gelu": F.gelu,
    "tanh": torch.tanh,
    "silu": F.silu,
    "linear": torch.positive,
}


class Context(NamedTuple):
    """What a pass tells every layer. The keys are the cached tokens, and then the new ones."""

    dtype: torch.dtype = torch.float32  # Of the weights. The stream is always f32.
    positions: Tensor | None = None  # [B, T]; None counts from 0
    present: Tensor | None = None  # [B, keys], false at padding
    cache: Any = None  # As in `transformers`


class Route(NamedTuple):
    logits: Tensor  # [B, T, experts]
    chosen: Tensor  # [B, T, top k]


def weighted_sum(weights: Tensor, terms: Sequence[Tensor]) -> Tensor:
    """`weights` has one row per term. Stacking the terms would copy them all, and keep the copy for backward."""
    first, *others = weights[..., None].unbind()
    total = first * terms[0]
    for weight, term in zip(others, terms[1:], strict=True):
        total = torch.addcmul(total, weight, term)
    return total


class RMSNorm(nn.Module):
    """In f32. `gain` is a constant factor on the weight."""

    def __init__(self, width: int, eps: float) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(width))
        self.eps, self.gain = eps, 1.0

    def forward(self, x: Tensor) -> Tensor:
        weight = self.weight.float()
        return F.rms_norm(x.float(), weight.shape, weight if self.gain == 1 else self.gain * weight, self.eps)


class Branch(nn.Module):
    """Starts with several projections of one input, which a trainer may replace by one, in `fused`."""

    def __init__(self, width: int, sizes: dict[str, int], bias: bool) -> None:
        super().__init__()
        self.sizes = sizes
        self.fused: nn.Linear | None = None
        for name, size in sizes.items():
            self.add_module(name, nn.Linear(width, size, bias))

    def project(self, x: Tensor) -> list[Tensor]:
        if self.fused is None:
            return [getattr(self, name)(x) for name in self.sizes]
        return list(self.fused(x).split(list(self.sizes.values()), -1))


class Rotation(nn.Module):
    def __init__(self, angles: list[float], gain: float) -> None:
        super().__init__()
        self.angles, self.gain = angles, gain

    def forward(self, x: Tensor, positions: Tensor | None) -> tuple[Tensor, Tensor]:
        """RoPE's cosines and sines for `x`: [..., T, 1, head size / 2]."""
        if positions is None:
            positions = torch.arange(x.shape[1], device=x.device)
        angles = positions[..., None, None] * torch.tensor(self.angles, dtype=torch.float32, device=x.device)
        return self.gain * angles.cos(), self.gain * angles.sin()


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    low, high = x.chunk(2, -1)
    return torch.cat((torch.addcmul(low * cos, high, -sin), torch.addcmul(high * cos, low, sin)), -1)


class Attention(Branch):
    def __init__(self, settings: Settings, layer: int) -> None:
        width, (heads, kv_heads, size) = settings.widths[layer], settings.attention_shapes[layer]
        sizes = {"q_proj": heads * size, "k_proj": kv_heads * size, "v_proj": kv_heads * size}
        super().__init__(width, sizes, settings.attention_bias != "none")
        self.layer, self.head_size, self.scale = layer, size, settings.score_scale(size)
        self.window: int = of_layer(settings.window, layer)
        self.o_proj = nn.Linear(heads * size, width, settings.attention_bias == "qkvo")
        self.rotation = None if of_layer(settings.rope, layer) == "none" else Rotation(*settings.rope_of(layer))
        self.has_norms = settings.qk_norm != "none"
        if self.has_norms:
            self.q_norm = RMSNorm(size if settings.qk_norm == "head" else heads * size, settings.norm_eps)
            self.k_norm = RMSNorm(size if settings.qk_norm == "head" else kv_heads * size, settings.norm_eps)

    def forward(self, x: Tensor, context: Context, pairs: list[Pair] | None = None) -> Tensor:
        """Also reads and extends the list, if MoDA gives one. A token reads only its own, so it needs no cache."""
        q, k, v = (part.unflatten(-1, (-1, self.head_size)) for part in self.project(x))
        if self.has_norms:
            q, k = (
                norm(part.reshape(*x.shape[:2], -1, len(norm.weight))).view_as(part)
                for norm, part in ((self.q_norm, q), (self.k_norm, k))
            )
        own = k.to(v.dtype), v
        if self.rotation is not None:
            cos, sin = self.rotation(x, context.positions)
            q, k = rotate(q, cos, sin), rotate(k, cos, sin)
        q, k, v = (part.to(v.dtype).transpose(1, 2) for part in (q, k, v))  # [B, heads, T, head size]
        if context.cache is not None:
            k, v = context.cache.update(k, v, self.layer)
        if pairs:
            mixed = self.attend_with_list([q, k, v], self.visible(q, k, context.present), pairs)
        else:
            is_square = context.present is None and q.shape[2] == k.shape[2] and not 0 < self.window < k.shape[2]
            mixed = self.attend([q, k, v], None if is_square else self.visible(q, k, context.present))
        if pairs is not None:
            pairs.append(own)
        return self.o_proj(mixed.flatten(2))

    def visible(self, q: Tensor, k: Tensor, present: Tensor | None) -> Tensor:
        """[B or 1, 1, T, keys]. Padding sees itself, so that no softmax is empty."""
        past = k.shape[2] - q.shape[2]
        causal = q.new_ones(1, 1, q.shape[2], k.shape[2], dtype=torch.bool).tril(past)
        seen = causal.triu(past + 1 - self.window) if self.window else causal
        return seen if present is None else seen & present[:, None, None] | causal.triu(past)

    def attend(self, inputs: list[Tensor], visible: Tensor | None) -> Tensor:
        # The fastest 16-bit GPU kernels refuse heads that are not a multiple of 8. Zeros change no result.
        padded = inputs[0].dtype == torch.bfloat16 and self.head_size % 8 != 0
        q, k, v = (F.pad(part, (0, -self.head_size % 8)) for part in inputs) if padded else inputs
        mixed = F.scaled_dot_product_attention(
            q, k, v, visible, is_causal=visible is None, scale=self.scale, enable_gqa=k.shape[1] < q.shape[1]
        )
        return (mixed[..., : self.head_size] if padded else mixed).transpose(1, 2)

    def attend_with_list(self, inputs: list[Tensor], visible: Tensor, pairs: list[Pair]) -> Tensor:
        """One softmax over the sequence s and the list, for head h of each key head g. SDPA gives no log-sum-exp to
        merge by, and on a CPU at 256 positions plain matmuls are about as fast."""
        q, k, v = inputs
        q = self.scale * q.transpose(1, 2).unflatten(2, (k.shape[1], -1))
        hidden = torch.where(visible, q.new_zeros(()), -math.inf)[:, :, None]
        listed = torch.stack([torch.linalg.vecdot(q, key[:, :, :, None]) for key, _ in pairs])
        scores = torch.einsum("btghc,bgsc->bghts", q, k) + hidden, listed.permute(1, 3, 4, 2, 0)
        on_sequence, on_list = torch.cat(scores, -1).softmax(-1).split((k.shape[2], len(pairs)), -1)
        from_list = weighted_sum(on_list.permute(4, 0, 3, 1, 2), [value[:, :, :, None] for _, value in pairs])
        return from_list + torch.einsum("bghts,bgsc->btghc", on_sequence, v)


class MLP(Branch):
    def __init__(self, width: int, inner: int, activation: str = "swiglu", bias: bool = False) -> None:
        names = ("gate_proj", "up_proj") if activation == "swiglu" else ("up_proj",)
        super().__init__(width, dict.fromkeys(names, inner), bias)
        self.activation = activation
        self.down_proj = nn.Linear(inner, width, bias)

    def forward(self, x: Tensor) -> Tensor:
        first, *rest = self.project(x)
        return self.down_proj(F.silu(first) * rest[0] if rest else ACTIVATIONS[self.activation](first))


class Experts(nn.ModuleList):
    def forward(self, x: Tensor, counts: Tensor) -> Tensor:
        """Expert e takes the next counts[e] rows."""
        return torch.cat(
            [expert(rows) for expert, rows in zip(self, x.split(counts.tolist()), strict=True) if len(rows)]
        )


class Router(nn.Module):
    def __init__(self, moe: Moe, width: int) -> None:
        super().__init__()
        self.moe = moe
        self.weight = nn.Parameter(torch.zeros(moe.experts, width))
        self.register_buffer("bias", None if moe.bias_rate is None else torch.zeros(moe.experts))

    def forward(self, x: Tensor) -> tuple[Route, Tensor]:
        """Also gives the weights of the chosen experts."""
        logits = F.linear(x, self.weight).float()
        chosen = (logits if self.bias is None else logits.softmax(-1) + self.bias).topk(self.moe.top_k).indices
        weights = logits.gather(-1, chosen).softmax(-1) if self.moe.normalize else logits.softmax(-1).gather(-1, chosen)
        return Route(logits, chosen), weights


class MixtureOfExperts(nn.Module):
    """Dropless: the assignments are sorted by expert, and each expert multiplies its run of them."""

    def __init__(self, moe: Moe, width: int, inner: int) -> None:
        super().__init__()
        self.moe = moe
        self.gate = Router(moe, width)
        self.experts: nn.Module = Experts(MLP(width, inner) for _ in range(moe.experts))
        self.shared_experts = MLP(width, moe.shared * inner) if moe.shared else None

    def forward(self, x: Tensor, routes: list[Route]) -> Tensor:
        route, weights = self.gate(x)
        routes.append(route)
        flat, chosen = x.flatten(0, 1), route.chosen.flatten()
        counts = chosen.new_zeros(self.moe.experts).scatter_add(0, chosen, torch.ones_like(chosen))
        order = chosen.argsort(stable=True)
        tokens, weights = order // self.moe.top_k, weights.flatten().index_select(0, order)
        if torch.is_autocast_enabled(x.device.type):
            flat = flat.to(torch.get_autocast_dtype(x.device.type))
        outputs = self.experts(flat.index_select(0, tokens), counts.cpu())  # The layer's one wait for a GPU.
        mixed = torch.zeros_like(flat, dtype=torch.float32).index_add_(0, tokens, outputs * weights[:, None]).view_as(x)
        return mixed if self.shared_experts is None else mixed + self.shared_experts(x)
