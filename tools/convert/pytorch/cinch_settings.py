"""cinch's `model` section, with its names and defaults. This file does not import PyTorch."""

import math
from dataclasses import dataclass, fields
from typing import Any, TypeVar

Value = TypeVar("Value")


def of_layer(values: Value | list[Value], layer: int) -> Value:
    """A setting by layer is one value, or a list that repeats."""
    return values[layer % len(values)] if isinstance(values, list) else values


# The kinds whose branches are divided by this power of the depth over the base's.
DEPTH_EXPONENTS = {"depth_mup": 0.5, "completep": 1.0}


@dataclass(frozen=True)
class Scaling:
    kind: str = "standard"
    init_std: float = 0.02
    truncate: float | None = None
    width_mult: float = 1.0
    embedding_mult: float = 1.0
    residual_mult: float = 1.0
    base: dict[str, float] | None = None


@dataclass(frozen=True)
class Multipliers:
    embedding: float = 1.0
    residual: float = 1.0
    attention: float = 1.0
    logits: float = 1.0


@dataclass(frozen=True)
class Residual:
    kind: str = "pre_ln"
    block: int | None = None
    sum_before_norm: bool = False


@dataclass(frozen=True)
class Moe:
    experts: int
    top_k: int
    inner: int = 0
    normalize: bool = True
    shared: int = 0
    bias_rate: float | None = None
    aux_weight: float = 0.01
    balance: str = "micro_batch"


@dataclass(frozen=True)
class RopeScaling:
    factor: float = 1.0
    original_length: int = 0
    low_freq_factor: float = 1.0
    high_freq_factor: float = 4.0
    beta_fast: float = 32.0
    beta_slow: float = 1.0
    attention_factor: float | None = None
    truncate: bool = True


SECTIONS: dict[str, Any] = {
    "scaling": Scaling,
    "multipliers": Multipliers,
    "residual": Residual,
    "moe": Moe,
    "rope_scaling": RopeScaling,
}


@dataclass(frozen=True, kw_only=True)
class Settings:
    vocab: int
    width: int
    # These three are worked out for each layer.
    widths: list[int]
    inners: list[int]  # Of the MLP or an expert; in a plain MLP, the width before.
    attention_shapes: list[list[int]]  # Heads, key/value heads and head size.
    kind: str = "transformer"
    expand: str = "carry"
    activation: str = "swiglu"
    bias: bool = False
    skip: float = 0.0
    norm: bool = True
    final_norm: bool = True
    norm_position: str = "before"
    norm_eps: float = 1e-5
    qk_norm: str = "none"
    attention_bias: str = "none"
    window: int | list[int] = 0
    rope: str | list[str] = "plain"
    rope_theta: float | list[float] = 10000.0
    rope_scaling: RopeScaling = RopeScaling()
    tie_embeddings: bool = False
    scaling: Scaling = Scaling()
    multipliers: Multipliers = Multipliers()
    residual: Residual = Residual()
    moe: Moe | None = None

    @property
    def embedding_mult(self) -> float:
        return self.scaling.embedding_mult * self.multipliers.embedding

    @property
    def residual_mult(self) -> float:
        if self.scaling.base and self.scaling.kind in DEPTH_EXPONENTS:
            depth = len(self.widths) / self.scaling.base["layers"]
            return self.multipliers.residual / math.pow(depth, DEPTH_EXPONENTS[self.scaling.kind])
        return self.scaling.residual_mult * self.multipliers.residual

    @property
    def logit_divisor(self) -> float:
        if self.tie_embeddings and self.scaling.kind == "sliding":
            return self.width
        if self.scaling.base and self.scaling.kind in DEPTH_EXPONENTS:
            return self.width / self.scaling.base["width"] / self.multipliers.logits
        return self.scaling.width_mult / self.multipliers.logits

    def score_scale(self, head_size: int) -> float:
        is_mup = self.scaling.kind == "mup" or self.scaling.kind in DEPTH_EXPONENTS
        return self.multipliers.attention / (head_size if is_mup else math.sqrt(head_size))

    def rope_of(self, layer: int) -> tuple[list[float], float]:
        """The angle by which each pair of a head turns per position, and the factor on the turned pair."""
        size, scaling = self.attention_shapes[layer][2], self.rope_scaling
        kind: str = of_layer(self.rope, layer)
        theta: float = of_layer(self.rope_theta, layer)
        plain = [theta ** (-2 * pair / size) for pair in range(size // 2)]
        # How far each pair is slowed by the scaling's factor, before it is held to between 0 and 1.
        slowed, gain = [float(kind == "linear")] * len(plain), 1.0
        if kind == "llama3":
            turns = [scaling.original_length * angle / math.tau for angle in plain]
            span = scaling.high_freq_factor - scaling.low_freq_factor
            slowed = [(scaling.high_freq_factor - count) / span for count in turns]
        if kind == "yarn":
            fast, slow = (
                size / 2 * math.log(scaling.original_length / (math.tau * count), theta)
                for count in (scaling.beta_fast, scaling.beta_slow)
            )
            if scaling.truncate:
                fast, slow = math.floor(fast), math.ceil(slow)
            fast, slow = max(fast, 0), min(slow, size - 1)
            slowed = [(pair - fast) / (slow - fast or 0.001) for pair in range(len(plain))]
            gain = scaling.attention_factor or 0.1 * math.log(scaling.factor) + 1
        shares = (min(max(share, 0), 1) for share in slowed)
        return [angle * (1 - share + share / scaling.factor) for angle, share in zip(plain, shares, strict=True)], gain


def with_kind(section: dict[str, Any] | str) -> dict[str, Any]:
    return {"kind": section} if isinstance(section, str) else section


def read_settings(values: dict[str, Any]) -> Settings:
    """Passes over the keys that bear only on sizes and on training."""

    def known(section: Any, given: dict[str, Any]) -> Any:
        return section(**{field.name: given[field.name] for field in fields(section) if field.name in given})

    sections = {name: known(SECTIONS[name], with_kind(values[name])) for name in SECTIONS.keys() & values.keys()}
    settings: Settings = known(Settings, values | sections)
    return settings
