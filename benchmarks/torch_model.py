"""The variable-width transformer in PyTorch: the yardstick for cinch's speed and a check on its results."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch_config import Model
from torch_mlp import Dense, Experts, normal

PROJECTING = ("project", "project_all")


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


def make_mlp(config: Model, width: int, in_std: float, out_std: float) -> Dense | Experts:
    if config.moe:
        return Experts(config.moe, width, round(width * config.moe.inner / config.width), in_std, out_std)
    inner = round(width * config.mlp_inner / config.width if config.mlp_inner else width * config.mlp_ratio)
    return Dense(width, inner, in_std, out_std)


class Layer(nn.Module):
    """Attention and MLP on [sequences, positions, width], with q/k/v and gate/up as one product each."""

    def __init__(self, config: Model, previous_width: int, width: int, sequence: int) -> None:
        super().__init__()
        scaling = config.scaling
        self.width = width
        self.heads = config.heads
        self.kv_heads = config.kv_heads
        self.head_size = width // config.heads
        self.eps = config.norm_eps
        self.residual_mult = scaling.residual_mult
        self.score_scale = 1 / self.head_size if scaling.kind == "mup" else self.head_size**-0.5
        kv_width = self.kv_heads * self.head_size
        self.qkv_rows = (width, kv_width, kv_width)

        in_std = out_std = scaling.init_std
        if scaling.kind == "mup":
            in_std *= math.sqrt(config.width / (width * scaling.width_mult))
            out_std = in_std / math.sqrt(2 * config.layers)
        self.expansion = make_expansion(config, previous_width, width)
        self.attention_gain = nn.Parameter(torch.ones(width))
        self.qkv = normal(sum(self.qkv_rows), width, std=in_std)
        self.out = normal(width, width, std=out_std)
        self.mlp_gain = nn.Parameter(torch.ones(width))
        self.mlp = make_mlp(config, width, in_std, out_std)

        frequencies = config.rope_theta ** (-torch.arange(0, self.head_size, 2, dtype=torch.float64) / self.head_size)
        angles = torch.outer(torch.arange(sequence, dtype=torch.float64), frequencies)[:, None, :]
        self.cos = nn.Buffer(angles.cos().float(), persistent=False)  # [positions, 1, head_size / 2]
        self.sin = nn.Buffer(angles.sin().float(), persistent=False)

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor | None]:
        x = x.add(self.attention(self.norm(x, self.attention_gain)), alpha=self.residual_mult)
        update, router_loss = self.mlp(self.norm(x, self.mlp_gain))
        return x.add(update, alpha=self.residual_mult), router_loss

    def norm(self, x: Tensor, gain: Tensor) -> Tensor:
        return F.rms_norm(x, (self.width,), gain, self.eps)

    def attention(self, x: Tensor) -> Tensor:
        qkv = F.linear(x, self.qkv).unflatten(-1, (-1, self.head_size))
        q, k, v = qkv.split((self.heads, self.kv_heads, self.kv_heads), 2)
        inputs = [self.rotate(q), self.rotate(k), v]
        # The fastest 16-bit GPU kernels refuse heads that are not a multiple of 8. Zeros change no result.
        padded = qkv.dtype == torch.bfloat16 and self.head_size % 8 != 0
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
        return F.linear(mixed.transpose(1, 2).flatten(2), self.out)

    def rotate(self, x: Tensor) -> Tensor:
        low, high = x.chunk(2, -1)
        turned = torch.addcmul(low * self.cos, high, -self.sin), torch.addcmul(high * self.cos, low, self.sin)
        return torch.cat(turned, -1).to(x.dtype)

    def matrices(self) -> list[Tensor]:
        return [self.qkv, self.out, *self.mlp.parameters()]

    def named_weights(self) -> dict[str, Tensor]:
        q, k, v = self.qkv.split(self.qkv_rows)
        weights = {
            "input_layernorm": self.attention_gain,
            "self_attn.q_proj": q,
            "self_attn.k_proj": k,
            "self_attn.v_proj": v,
            "self_attn.o_proj": self.out,
            "post_attention_layernorm": self.mlp_gain,
        }
        weights |= {f"mlp.{name}": weight for name, weight in self.mlp.named_weights().items()}
        if self.expansion is not None:
            weights["expand"] = self.expansion.weight
        return weights


def resize(x: Tensor, width: int, tails: list[Tensor], carry: bool) -> Tensor:
    """Narrows or widens the live part of the stream, so that no layer copies coordinates that it skips.

    `tails` is a stack of the coordinates beyond `x`, lowest on top. Narrowing pushes a view. Widening pops what it
    covers, and takes those values if `carry`, else zeros.
    """
    missing = width - x.shape[-1]
    if missing == 0:
        return x
    if missing < 0:
        x, tail = x.split((width, -missing), -1)
        tails.append(tail)
        return x
    parts = [x]
    while missing and tails:
        tail = tails.pop()
        if tail.shape[-1] > missing:
            tail, rest = tail.split((missing, tail.shape[-1] - missing), -1)
            tails.append(rest)
        parts.append(tail if carry else torch.zeros_like(tail))
        missing -= tail.shape[-1]
    if missing:
        parts.append(x.new_zeros(*x.shape[:-1], missing))
    return torch.cat(parts, -1)


def cross_entropy(logits: Tensor, targets: Tensor) -> Tensor:
    return F.cross_entropy(logits.flatten(0, 1), targets.flatten())


class Transformer(nn.Module):
    def __init__(self, config: Model, sequence: int) -> None:
        super().__init__()
        self.config = config
        std = config.scaling.init_std
        self.embedding = normal(config.vocab, config.width, std=std)
        previous_widths = [config.width, *config.widths[:-1]]
        self.layers = nn.ModuleList(
            Layer(config, previous, width, sequence)
            for previous, width in zip(previous_widths, config.widths, strict=True)
        )
        self.final_gain = nn.Parameter(torch.ones(config.widths[-1]))
        self.expansion = make_expansion(config, config.widths[-1], config.width)
        self.head = self.embedding if config.tie_embeddings else normal(config.vocab, config.width, std=std)

    def forward(self, tokens: Tensor) -> dict[str, Tensor]:
        """For [sequences, positions + 1] tokens: `loss`, the mean cross-entropy, and with experts `aux_loss`."""
        tails: list[Tensor] = []
        x, router_losses = self.run_layers(self.embed(tokens[:, :-1]), tails)
        losses = {"loss": cross_entropy(self.logits(x, tails), tokens[:, 1:])}
        if router_losses:
            losses["aux_loss"] = torch.stack(router_losses).sum()
        return losses

    def embed(self, tokens: Tensor) -> Tensor:
        return F.embedding(tokens, self.embedding) * self.config.scaling.embedding_mult

    def run_layers(self, x: Tensor, tails: list[Tensor]) -> tuple[Tensor, list[Tensor]]:
        """Returns the live part of the stream, and the routers' losses."""
        router_losses = []
        for layer in self.layers:
            if layer.expansion is not None:
                x = layer.expansion(x)
            x, router_loss = layer(resize(x, layer.width, tails, carry=self.config.expand == "carry"))
            if router_loss is not None:
                router_losses.append(router_loss)
        return x, router_losses

    def logits(self, x: Tensor, tails: list[Tensor]) -> Tensor:
        config = self.config
        x = F.rms_norm(x, (config.widths[-1],), self.final_gain, config.norm_eps)
        x = resize(x, config.width, tails, carry=True) if self.expansion is None else self.expansion(x)
        return F.linear(x / config.scaling.width_mult, self.head)  # x is far smaller than the logits

    @torch.no_grad()
    def named_weights(self) -> dict[str, Tensor]:
        """Views of the parameters under cinch's tensor names."""
        weights = {"model.embed_tokens": self.embedding, "model.norm": self.final_gain}
        if not self.config.tie_embeddings:
            weights["lm_head"] = self.head
        if self.expansion is not None:
            weights["model.expand"] = self.expansion.weight
        for index, layer in enumerate(self.layers):
            weights |= {f"model.layers.{index}.{name}": weight for name, weight in layer.named_weights().items()}
        return {f"{name}.weight": weight.detach() for name, weight in weights.items()}
