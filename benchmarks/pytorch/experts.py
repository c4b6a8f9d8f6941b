"""The experts as the PyTorch trainer runs them, all in two grouped matmuls, and the router's loss."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tools.convert.pytorch.cinch_layers import Route
from tools.convert.pytorch.cinch_settings import Moe

Z_LOSS_WEIGHT = 0.1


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


class GroupedExperts(nn.Module):
    """Stands in for a list of experts whose projections are fused."""

    def __init__(self, experts: nn.Module) -> None:
        super().__init__()
        self.gate_up = nn.Parameter(torch.stack([expert.fused.weight for expert in experts]))
        self.down = nn.Parameter(torch.stack([expert.down_proj.weight for expert in experts]))

    def forward(self, x: Tensor, counts: Tensor) -> Tensor:
        """Autocast does not reach custom ops, so `x` comes in its type."""
        gate, up = grouped_product(x, self.gate_up.to(x.dtype).mT, counts).chunk(2, -1)
        return grouped_product(F.silu(gate) * up, self.down.to(x.dtype).mT, counts)


def loads_of(route: Route, runs: int) -> Tensor:
    """[runs, experts]: the assignments in each of so many equal runs of the tokens."""
    chosen = route.chosen.view(runs, -1)
    return chosen.new_zeros(runs, route.logits.shape[-1]).scatter_add(1, chosen, torch.ones_like(chosen))


def router_loss(moe: Moe, route: Route) -> Tensor:
    """With one replica, `replicas` balances as `micro_batch` does."""
    runs = len(route.logits) if moe.balance == "sequence" else 1
    means = route.logits.softmax(-1).view(runs, -1, moe.experts).mean(1)
    balance = moe.experts * (means * loads_of(route, runs)).sum() / route.chosen.numel()
    return balance + Z_LOSS_WEIGHT * route.logits.logsumexp(-1).square().mean()
