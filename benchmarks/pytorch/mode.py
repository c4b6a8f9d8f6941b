"""The switches that choose among PyTorch's CPU kernels."""

import argparse
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

attend = F.scaled_dot_product_attention


def attend_in_fp32(query: Tensor, key: Tensor, value: Tensor, *args: Any, **keywords: Any) -> Tensor:
    with torch.autocast("cpu", enabled=False):
        return attend(query.float(), key.float(), value.float(), *args, **keywords).to(query.dtype)


def add_mode_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--no-onednn", action="store_true", help="leave the CPU's matmuls to the BLAS")
    parser.add_argument("--fp32-attention", action="store_true", help="for a BLAS that is slow in bf16")


def set_mode(args: argparse.Namespace) -> None:
    torch.backends.mkldnn.enabled = not args.no_onednn
    F.scaled_dot_product_attention = attend_in_fp32 if args.fp32_attention else attend
