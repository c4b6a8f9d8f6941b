"""Times a layer's three matmuls in PyTorch, in each precision with oneDNN on and off, and prints the FLOP/s as JSON.

Attention multiplies through the BLAS, which may have no fast bf16, so that is timed too.
"""

import argparse
import itertools
import json
import math
import re
import time
import timeit

import torch
import torch.nn.functional as F

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16}
TOKENS, INPUTS, OUTPUTS = 512, 256, 1024
ROUNDS, ROUND_SECONDS = 3, 0.05
BLAS_NAMES = {"open": "OpenBLAS", "mkl": "MKL"}


def best_throughput(precision: str, onednn: bool) -> float:
    torch.backends.mkldnn.enabled = onednn
    shapes = (TOKENS, INPUTS), (OUTPUTS, INPUTS), (TOKENS, OUTPUTS)
    x, weight, grad = (torch.randn(shape, dtype=DTYPES[precision]) for shape in shapes)
    seconds, deadline = math.inf, time.perf_counter() + ROUND_SECONDS
    while (start := time.perf_counter()) < deadline:
        _ = x @ weight.T, grad @ weight, grad.T @ x
        seconds = min(seconds, time.perf_counter() - start)
    return 6 * TOKENS * INPUTS * OUTPUTS / seconds


def attention_seconds(precision: str) -> float:
    x = torch.randn(1, 4, TOKENS, 32, dtype=DTYPES[precision])
    return min(timeit.repeat(lambda: F.scaled_dot_product_attention(x, x, x, is_causal=True), number=1))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, required=True)
    torch.set_num_threads(parser.parse_args().threads)
    attention = min(DTYPES, key=attention_seconds)
    throughputs = dict.fromkeys(itertools.product(DTYPES, (True, False)), 0.0)
    for _, key in itertools.product(range(ROUNDS), list(throughputs)):
        throughputs[key] = max(throughputs[key], best_throughput(*key))
    built_with = re.search(r"BLAS_INFO=(\w+)", torch.__config__.show())
    blas = BLAS_NAMES.get(built_with[1], built_with[1]) if built_with else "its own BLAS"
    rows = [
        {
            "precision": precision,
            "blas": blas,
            "onednn": onednn,
            "throughput": throughput,
            "fp32_attention": precision == "bf16" and attention == "fp32",
        }
        for (precision, onednn), throughput in throughputs.items()
    ]
    print(json.dumps(rows))


if __name__ == "__main__":
    main()
