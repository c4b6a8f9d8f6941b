"""The model that `cinch export` ships, with cinch's initial values and losses, and fused for speed."""

import math
import re
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from benchmarks.pytorch.config import Model
from benchmarks.pytorch.experts import GroupedExperts, loads_of, router_loss
from tools.convert.pytorch.cinch_layers import Attention, Branch, Context, MixtureOfExperts, Rotation
from tools.convert.pytorch.cinch_model import Decoder

# The first that matches a parameter's name. `hidden` takes muP's lower learning rate, and `on_request` is decayed
# only with the norm weights.
ROLES = {
    r"hc\.(mix_static|write_static|bias|scale)$": "undecayed",
    r"hc\.|\.query$|expand\.|embed_tokens\.|lm_head\.": "decayed",
    r"norm\.weight$|\.key_gain$|\.bias$": "on_request",
    r"": "hidden",
}


def role_of(name: str) -> str:
    return next(role for pattern, role in ROLES.items() if re.search(pattern, name))


def cross_entropy(logits: Tensor, targets: Tensor) -> Tensor:
    return F.cross_entropy(logits.flatten(0, 1), targets.flatten())


class RotationTable(nn.Module):
    """Else torch.compile would work out the cosines again for every head."""

    def __init__(self, rotation: Rotation, sequence: int) -> None:
        super().__init__()
        angles = torch.arange(sequence)[:, None, None] * torch.tensor(rotation.angles, dtype=torch.float64)
        self.cos = nn.Buffer((rotation.gain * angles.cos()).float(), persistent=False)
        self.sin = nn.Buffer((rotation.gain * angles.sin()).float(), persistent=False)

    def forward(self, x: Tensor, positions: None) -> tuple[Tensor, Tensor]:
        return self.cos, self.sin


def fuse_projections(branch: Branch) -> None:
    parts = [getattr(branch, name) for name in branch.sizes]
    branch.fused = nn.Linear(parts[0].in_features, sum(branch.sizes.values()), parts[0].bias is not None)
    for kind, tensor in branch.fused.named_parameters():
        torch.cat([getattr(part, kind) for part in parts], out=tensor)
    for name in branch.sizes:
        delattr(branch, name)


class Transformer(nn.Module):
    def __init__(self, config: Model, sequence: int) -> None:
        super().__init__()
        self.config = config
        self.model = Decoder(config)
        self.lm_head = nn.Linear(config.width, config.vocab, bias=False)
        if config.tie_embeddings:
            self.lm_head.weight = self.model.embed_tokens.weight
        self.loads: Tensor | None  # [layers, experts], in this step
        self.register_buffer("loads", None, persistent=False)
        if config.moe and config.moe.bias_rate is not None:
            self.loads = nn.Buffer(torch.zeros(config.layers, config.moe.experts), persistent=False)
        with torch.no_grad():
            self.draw_weights()
            self.fuse(sequence)

    def draw_weights(self) -> None:
        """The others start as they were built."""
        scaling, gains = self.config.scaling, self.model.design.initial_gains()
        for name, weight in self.named_parameters():
            *path, kind, _ = name.split(".")
            if name.endswith("_proj.bias"):
                weight.zero_()
            if role_of(name) != "hidden" and kind not in ("embed_tokens", "lm_head"):
                continue
            std = scaling.init_std * gains.get(kind, 1)
            if scaling.kind == "mup" and "layers" in path:
                std *= math.sqrt(self.config.width / (self.config.widths[int(path[2])] * scaling.width_mult))
                std /= math.sqrt(2 * self.config.layers) if kind in ("o_proj", "down_proj") else 1
            if scaling.truncate is None:
                weight.normal_(std=std)
            else:
                nn.init.trunc_normal_(weight, a=-scaling.truncate, b=scaling.truncate).mul_(std)

    def fuse(self, sequence: int) -> None:
        for module in list(self.modules()):
            if isinstance(module, Branch):
                fuse_projections(module)
            if isinstance(module, Attention) and module.rotation is not None:
                module.rotation = RotationTable(module.rotation, sequence)
        for module in list(self.modules()):
            if isinstance(module, MixtureOfExperts):
                module.experts = GroupedExperts(module.experts)

    def forward(self, tokens: Tensor) -> dict[str, Tensor]:
        """For [sequences, positions + 1] tokens: `loss`, the mean cross-entropy, and any `aux_loss` and `z_loss`."""
        state, routes = self.model.run_layers(self.embed(tokens[:, :-1]), Context())
        losses = self.losses(state, tokens[:, 1:])
        if self.config.moe:
            losses["aux_loss"] = torch.stack([router_loss(self.config.moe, route) for route in routes]).sum()
        if self.loads is not None:
            self.loads.add_(torch.cat([loads_of(route, 1) for route in routes]))
        return losses

    def embed(self, tokens: Tensor) -> Any:
        return self.model.start(self.model.embed_tokens(tokens))

    def losses(self, state: Any, targets: Tensor) -> dict[str, Tensor]:
        logits = self.logits(state)
        losses = {"loss": cross_entropy(logits, targets)}
        return losses | {"z_loss": logits.float().logsumexp(-1).square().mean()} if self.config.z_loss else losses

    def logits(self, state: Any) -> Tensor:
        return self.lm_head(self.model.finish(state) / self.config.logit_divisor)  # far smaller than the logits

    def balance_experts(self) -> None:
        """After a step."""
        if self.loads is None or self.config.moe is None:
            return
        for layer, loads in zip(self.model.layers, self.loads, strict=True):
            layer.mlp.gate.bias += self.config.moe.bias_rate * (loads.mean() - loads).sign()
        self.loads.zero_()

    def named_weights(self) -> dict[str, Tensor]:
        """Views of the parameters under cinch's tensor names."""
        weights = dict(self.state_dict())
        if self.config.tie_embeddings:
            del weights["lm_head.weight"]
        for path, module in self.named_modules():
            if isinstance(module, Branch) and module.fused is not None:
                for kind, _ in module.fused.named_parameters():
                    parts = weights.pop(f"{path}.fused.{kind}").split(list(module.sizes.values()))
                    weights |= {f"{path}.{name}.{kind}": part for name, part in zip(module.sizes, parts, strict=True)}
            if isinstance(module, GroupedExperts):
                both = zip(weights.pop(f"{path}.gate_up"), weights.pop(f"{path}.down"), strict=True)
                for index, (gate_up, down) in enumerate(both):
                    named = zip(("gate", "up", "down"), (*gate_up.chunk(2), down), strict=True)
                    weights |= {f"{path}.{index}.{name}_proj.weight": weight for name, weight in named}
        return weights


class HubModel(nn.Module):
    """A dense model of `transformers`, as the trainer takes one."""

    def __init__(self, config: Model, folder: str) -> None:
        import transformers  # Only here, as it would add to every other run's memory.

        super().__init__()
        self.config = config
        self.hub = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).train()

    def forward(self, tokens: Tensor) -> dict[str, Tensor]:
        return {"loss": cross_entropy(self.hub(tokens[:, :-1], use_cache=False).logits, tokens[:, 1:])}

    def balance_experts(self) -> None:
        """It has none."""
