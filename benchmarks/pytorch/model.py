"""The variable-width transformer in PyTorch: the baseline for cinch's speed and a check on its results."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from benchmarks.pytorch.config import Model
from benchmarks.pytorch.designs import DESIGNS, PreLN, Sublayer
from benchmarks.pytorch.layer import Layer, make_expansion
from benchmarks.pytorch.mlp import Normal


def run_mlp(mlp: Callable[[Tensor], tuple[Tensor, Tensor | None]], router_losses: list[Tensor], x: Tensor) -> Tensor:
    y, router_loss = mlp(x)
    if router_loss is not None:
        router_losses.append(router_loss)
    return y


def cross_entropy(logits: Tensor, targets: Tensor) -> Tensor:
    return F.cross_entropy(logits.flatten(0, 1), targets.flatten())


class Block(Layer):
    """A layer as one call, which is the unit that FSDP gathers."""

    def forward(self, state: Any, design: PreLN, index: int) -> tuple[Any, list[Tensor]]:
        """Returns the state, and the router's loss if there is one."""
        router_losses: list[Tensor] = []
        if self.expansion is not None:
            state.x = self.expansion(state.x)
        attention, mlp = partial(self.attention, pairs=state.pairs), partial(run_mlp, self.mlp, router_losses)
        design.update(state, Sublayer(2 * index, self.attention_norm_weight, attention))
        design.update(state, Sublayer(2 * index + 1, self.mlp_norm_weight, mlp))
        return state, router_losses


class Transformer(nn.Module):
    def __init__(self, config: Model, sequence: int) -> None:
        super().__init__()
        self.config = config
        draw = Normal(config.scaling.init_std, config.scaling.truncate)
        self.embedding = draw(config.vocab, config.width)
        previous_widths = [config.width, *config.widths[:-1]]
        self.layers = nn.ModuleList(
            Block(config, previous, width, sequence)
            for previous, width in zip(previous_widths, config.widths, strict=True)
        )
        self.final_norm_weight = nn.Parameter(torch.ones(config.widths[-1]))
        self.expansion = make_expansion(config, config.widths[-1], config.width)
        self.head = self.embedding if config.tie_embeddings else draw(config.vocab, config.width)
        self.design = DESIGNS[config.residual.kind](config, self.layers)

    def forward(self, tokens: Tensor) -> dict[str, Tensor]:
        """For [sequences, positions + 1] tokens: `loss`, the mean cross-entropy, and with experts `aux_loss`."""
        state, router_losses = self.run_layers(self.embed(tokens[:, :-1]))
        losses = {"loss": self.loss(state, tokens[:, 1:])}
        if router_losses:
            losses["aux_loss"] = torch.stack(router_losses).sum()
        return losses

    def embed(self, tokens: Tensor) -> Any:
        """Returns the design's state."""
        return self.design.start(F.embedding(tokens, self.embedding) * self.config.scaling.embedding_mult)

    def run_layers(self, state: Any) -> tuple[Any, list[Tensor]]:
        """Returns the last state, and the routers' losses."""
        router_losses: list[Tensor] = []
        for index, layer in enumerate(self.layers):
            state, own = layer(state, self.design, index)
            router_losses += own
        return state, router_losses

    def loss(self, state: Any, targets: Tensor) -> Tensor:
        return cross_entropy(self.logits(state), targets)

    def logits(self, state: Any) -> Tensor:
        stream = self.design.finish(state, self.final_norm_weight)
        x = stream.resize(self.config.width) if self.expansion is None else self.expansion(stream.x)
        return F.linear(x / self.config.scaling.width_mult, self.head)  # x is far smaller than the logits

    def roles(self) -> dict[Tensor, str]:
        """`hidden` takes muP's lower learning rate, and a `norm_weight` is decayed on request; the others are plain."""
        roles = {parameter: "decayed" if parameter.ndim > 1 else "norm_weight" for parameter in self.parameters()}
        roles |= {matrix: "hidden" for layer in self.layers for matrix in layer.matrices()}
        return roles | dict(zip(self.design.owned, self.design.roles.values(), strict=True))

    @torch.no_grad()
    def named_weights(self) -> dict[str, Tensor]:
        """Views of the parameters under cinch's tensor names."""
        weights = {"model.embed_tokens": self.embedding, "model.norm": self.final_norm_weight}
        if not self.config.tie_embeddings:
            weights["lm_head"] = self.head
        if self.expansion is not None:
            weights["model.expand"] = self.expansion.weight
        for index, layer in enumerate(self.layers):
            weights |= {f"model.layers.{index}.{name}": weight for name, weight in layer.named_weights().items()}
        weights = {f"{name}.weight": weight for name, weight in weights.items()}
        weights |= zip(self.design.roles, self.design.owned, strict=True)
        return {name: weight.detach() for name, weight in weights.items()}
