"""A layer's attention and MLP in PyTorch. A residual design joins them to the stream."""

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from benchmarks.pytorch.config import Model
from benchmarks.pytorch.mlp import Dense, Experts, Normal

PROJECTING = ("project", "project_all")

Pair = tuple[Tensor, Tensor]  # each token's keys and values: [sequences, positions, key heads, head size]


class Expansion(nn.Module):
    """A learned widening of the stream."""

    def __init__(self, mode: str, narrow: int, wide: int) -> None:
        super().__init__()
        self.appends = mode == "project"
        bound = narrow**-0.5
        self.weight = nn.Parameter(torch.empty(wide - narrow if self.appends else wide, narrow).uniform_(-bound, bound))

    def forward(self, x: Tensor) -> Tensor:
        projected = F.linear(x, self.weight).to(x.dtype)
        return torch.cat((x, projected), -1) if self.appends else projected


def make_expansion(config: Model, before: int, after: int) -> Expansion | None:
    return Expansion(config.expand, before, after) if config.expand in PROJECTING and after > before else None


def inits(config: Model, width: int) -> tuple[Normal, Normal]:
    """For the matrices that read a layer's input, and for those that write its output."""
    scaling = config.scaling
    in_std = out_std = scaling.init_std
    if scaling.kind == "mup":
        in_std *= math.sqrt(config.width / (width * scaling.width_mult))
        out_std = in_std / math.sqrt(2 * config.layers)
    return Normal(in_std, scaling.truncate), Normal(out_std, scaling.truncate)


def make_mlp(config: Model, width: int) -> Dense | Experts:
    if config.moe:
        return Experts(config.moe, width, round(width * config.moe.inner / config.width), *inits(config, width))
    inner = round(width * config.mlp_inner / config.width if config.mlp_inner else width * config.mlp_ratio)
    return Dense(width, inner, *inits(config, width))


def weighted_sum(weights: Tensor, terms: Sequence[Tensor]) -> Tensor:
    """`weights` has one row per term. Stacking the terms would copy them all, and keep the copy for backward."""
    first, *others = weights[..., None].unbind()
    total = first * terms[0]
    for weight, term in zip(others, terms[1:], strict=True):
        total = torch.addcmul(total, weight, term)
    return total


class Layer(nn.Module):
    """Attention and MLP on [sequences, positions, width], with q/k/v and gate/up as one matmul each."""

    def __init__(self, config: Model, previous_width: int, width: int, sequence: int) -> None:
        super().__init__()
        self.heads = config.heads
        self.kv_heads = config.kv_heads
        self.head_size = width // config.heads
        self.score_scale = 1 / self.head_size if config.scaling.kind == "mup" else self.head_size**-0.5
        kv_width = self.kv_heads * self.head_size
        self.qkv_rows = (width, kv_width, kv_width)

        draw_in, draw_out = inits(config, width)
        self.expansion = make_expansion(config, previous_width, width)
        self.attention_norm_weight = nn.Parameter(torch.ones(width))
        self.qkv = draw_in(sum(self.qkv_rows), width)
        self.out = draw_out(width, width)
        self.mlp_norm_weight = nn.Parameter(torch.ones(width))
        self.mlp = make_mlp(config, width)

        frequencies = config.rope_theta ** (-torch.arange(0, self.head_size, 2, dtype=torch.float64) / self.head_size)
        angles = torch.outer(torch.arange(sequence, dtype=torch.float64), frequencies)[:, None, :]
        self.cos = nn.Buffer(angles.cos().float(), persistent=False)  # [positions, 1, head_size / 2]
        self.sin = nn.Buffer(angles.sin().float(), persistent=False)

    def attention(self, x: Tensor, pairs: list[Pair] | None) -> Tensor:
        """With MoDA's list, attends to that too, and then appends to it."""
        qkv = F.linear(x, self.qkv).unflatten(-1, (-1, self.head_size))
        q, k, v = qkv.split((self.heads, self.kv_heads, self.kv_heads), 2)
        inputs = [self.rope(q), self.rope(k), v]
        mixed = self.attend_with_list(inputs, pairs) if pairs else self.attend(inputs)
        if pairs is not None:
            pairs.append((k, v))
        return F.linear(mixed.flatten(2), self.out)

    def attend(self, inputs: list[Tensor]) -> Tensor:
        # The fastest 16-bit GPU kernels refuse heads that are not a multiple of 8. Zeros change no result.
        padded = inputs[0].dtype == torch.bfloat16 and self.head_size % 8 != 0
        if padded:
            inputs = [F.pad(part, (0, -self.head_size % 8)) for part in inputs]
        mixed = F.scaled_dot_product_attention(
            *(part.transpose(1, 2) for part in inputs),
            is_causal=True,
            scale=self.score_scale,
            enable_gqa=self.kv_heads < self.heads,
        )
        if padded:
            mixed = mixed[..., : self.head_size]
        return mixed.transpose(1, 2)

    def attend_with_list(self, inputs: list[Tensor], pairs: list[Pair]) -> Tensor:
        """SDPA gives no log-sum-exp to merge by. On a CPU at 256 positions, plain matmuls are about as fast."""
        q, k, v = (part.unflatten(2, (self.kv_heads, -1)) for part in inputs)  # [..., key heads, group, head size]
        q, length = q * self.score_scale, q.shape[1]
        future = q.new_full((length, length), -math.inf).triu(1)
        listed = torch.stack([torch.linalg.vecdot(q, key[:, :, :, None]) for key, _ in pairs])
        scores = torch.einsum("btghc,bsgic->bghts", q, k) + future, listed.permute(1, 3, 4, 2, 0)
        on_sequence, on_list = torch.cat(scores, -1).softmax(-1).split((length, len(pairs)), -1)
        from_list = weighted_sum(on_list.permute(4, 0, 3, 1, 2), [value[:, :, :, None] for _, value in pairs])
        return from_list + torch.einsum("bghts,bsgic->btghc", on_sequence, v)

    def rope(self, x: Tensor) -> Tensor:
        low, high = x.chunk(2, -1)
        rotated = torch.addcmul(low * self.cos, high, -self.sin), torch.addcmul(high * self.cos, low, self.sin)
        return torch.cat(rotated, -1).to(x.dtype)

    @torch.no_grad()
    def scale_weights(self, projections: Sequence[str], factor: float) -> None:
        for name, weight in self.named_weights().items():
            if name.endswith(tuple(f".{kind}_proj" for kind in projections)):
                weight *= factor

    def matrices(self) -> list[Tensor]:
        return [self.qkv, self.out, *self.mlp.parameters()]

    def named_weights(self) -> dict[str, Tensor]:
        q, k, v = self.qkv.split(self.qkv_rows)
        weights = {
            "input_layernorm": self.attention_norm_weight,
            "self_attn.q_proj": q,
            "self_attn.k_proj": k,
            "self_attn.v_proj": v,
            "self_attn.o_proj": self.out,
            "post_attention_layernorm": self.mlp_norm_weight,
        }
        weights |= {f"mlp.{name}": weight for name, weight in self.mlp.named_weights().items()}
        if self.expansion is not None:
            weights["expand"] = self.expansion.weight
        return weights
