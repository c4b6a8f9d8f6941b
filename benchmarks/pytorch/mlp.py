"""A layer's MLP in PyTorch, dense or a mixture of experts. Each returns its output and its router loss, if any."""

from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from benchmarks.pytorch.config import Moe

Z_LOSS_WEIGHT = 0.1


@dataclass(frozen=True)
class Normal:
    std: float
    truncate: float | None  # in standard deviations

    def __call__(self, *shape: int) -> nn.Parameter:
        if self.truncate is None:
            return nn.Parameter(torch.empty(shape).normal_(std=self.std))
        return nn.Parameter(self.std * nn.init.trunc_normal_(torch.empty(shape), a=-self.truncate, b=self.truncate))


def swiglu(gate_up: Tensor) -> Tensor:
    gate, up = gate_up.chunk(2, -1)
    return F.silu(gate) * up


def named_projections(gate_up: Tensor, down: Tensor, prefix: str = "") -> dict[str, Tensor]:
    gate, up = gate_up.chunk(2)
    return {f"{prefix}gate_proj": gate, f"{prefix}up_proj": up, f"{prefix}down_proj": down}


class Dense(nn.Module):
    def __init__(self, width: int, inner: int, draw_in: Normal, draw_out: Normal) -> None:
        super().__init__()
        self.gate_up = draw_in(2 * inner, width)
        self.down = draw_out(width, inner)

    def forward(self, x: Tensor) -> tuple[Tensor, None]:
        return F.linear(swiglu(F.linear(x, self.gate_up)), self.down), None

    def named_weights(self) -> dict[str, Tensor]:
        return named_projections(self.gate_up, self.down)


# As custom ops, the grouped matmuls hide the groups' sizes from torch.compile, which so sees one static graph.
@torch.library.custom_op("peer::grouped_product", mutates_args=())
def grouped_product(x: Tensor, matrices: Tensor, counts: Tensor) -> Tensor:
    """Multiplies each run of counts[e] rows by matrices[e], which is [in, out]."""
    sizes = counts.tolist()
    y = x.new_empty(len(x), matrices.shape[2])
    for rows, matrix, result in zip(x.split(sizes), matrices, y.split(sizes), strict=True):
        torch.mm(rows, matrix, out=result)
    return y


@torch.library.custom_op("peer::grouped_outer", mutates_args=())
def grouped_outer(left: Tensor, right: Tensor, counts: Tensor) -> Tensor:
    """left^T right over each run of counts[e] rows; zero for an empty one."""
    sizes = counts.tolist()
    y = left.new_empty(len(sizes), left.shape[1], right.shape[1])
    for columns, rows, result in zip(left.split(sizes), right.split(sizes), y, strict=True):
        torch.mm(columns.T, rows, out=result)
    return y


def save_inputs(ctx: Any, inputs: tuple[Tensor, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs)


def grouped_product_backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None]:
    x, matrices, counts = ctx.saved_tensors
    return grouped_product(grad, matrices.mT, counts), grouped_outer(grad, x, counts).mT, None


grouped_product.register_autograd(grouped_product_backward, setup_context=save_inputs)
grouped_product.register_fake(lambda x, matrices, _: x.new_empty(x.shape[0], matrices.shape[2]))
grouped_outer.register_fake(lambda left, right, counts: left.new_empty(counts.shape[0], left.shape[1], right.shape[1]))


class Experts(nn.Module):
    """Dropless: the assignments are sorted by expert, and each expert multiplies its run of them."""

    def __init__(self, config: Moe, width: int, inner: int, draw_in: Normal, draw_out: Normal) -> None:
        super().__init__()
        self.experts = config.experts
        self.top_k = config.top_k
        self.by_sequence = config.balance == "sequence"
        self.router = draw_in(config.experts, width)
        self.gate_up = draw_in(config.experts, 2 * inner, width)
        self.down = draw_out(config.experts, width, inner)

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        flat = x.flatten(0, 1)
        logits = F.linear(flat, self.router)
        dtype = logits.dtype  # autocast's, which does not reach custom ops
        logits = logits.to(x.dtype)
        best, chosen = logits.topk(self.top_k)
        chosen = chosen.flatten()
        counts = chosen.new_zeros(self.experts).scatter_add(0, chosen, torch.ones_like(chosen))
        order = chosen.argsort(stable=True)
        tokens, gates = order // self.top_k, best.softmax(-1).flatten().index_select(0, order)

        host_counts = counts.cpu()  # the layer's one wait for a GPU
        hidden = swiglu(grouped_product(flat.to(dtype).index_select(0, tokens), self.gate_up.to(dtype).mT, host_counts))
        outputs = grouped_product(hidden, self.down.to(dtype).mT, host_counts)
        mixed = torch.zeros_like(flat).index_add_(0, tokens, outputs * gates[:, None])

        runs = chosen.view(len(x) if self.by_sequence else 1, -1)
        loads = runs.new_zeros(len(runs), self.experts).scatter_add(1, runs, torch.ones_like(runs))
        means = logits.softmax(-1).view(len(runs), -1, self.experts).mean(1)
        balance = self.experts * (means * loads).sum() / len(chosen)
        return mixed.view_as(x), balance + Z_LOSS_WEIGHT * logits.logsumexp(-1).square().mean()

    def named_weights(self) -> dict[str, Tensor]:
        weights = {"gate": self.router}
        for index in range(self.experts):
            weights |= named_projections(self.gate_up[index], self.down[index], f"experts.{index}.")
        return weights
