"""Fits the planner's price of a bf16 matmul on four GPUs, without a device. parallel/plan/machine.cpp has the H100's.

    pip install numpy nvidia-matmul-heuristics==0.1.0.27
    python3 -m benchmarks.drivers.matmul_rates

NVIDIA's timing model estimates the twelve matmuls of a layer, at several widths and counts of tokens. A latency, a time
per FLOP and a time per byte are fitted to those by their relative errors. Only the model's ratios are kept: all times
are scaled so that the largest layer runs at the GPU's sustained throughput.
"""

import argparse
import os
import sys
from typing import Any

import numpy as np
from numpy.typing import NDArray

# NVIDIA's name, the kernels that its model has for it, and the sustained TFLOP/s that the planner assumes.
GPUS = {
    "a100": ("A100_SXM_80GB", "CUTLASS", 260),
    "h100": ("H100_SXM", "CUTLASS3", 720),
    "h200": ("H200_SXM", "CUTLASS3", 740),
    "b200": ("B200", "CUTLASS3", 1500),
}
WIDTHS = (192, 320, 480, 736, 1056, 1600, 2144, 3040)
TOKENS = (1024, 4096, 16384)
CANDIDATES = 8


def estimate(heuristics: Any, model: Any, gpu: str) -> NDArray[np.float64]:
    """[tokens, width, matmul, 4]: calls, FLOPs and bytes as the planner counts them, and seconds."""
    hardware = model.createHardwareDescriptor()
    model.setHardwarePredefinedGpu(hardware, heuristics.NvMatmulHeuristicsNvidiaGpu[gpu])

    def matmul(layout: str, m: int, n: int, k: int, accumulates: bool = False) -> tuple[float, ...]:
        order = heuristics.NvMatmulHeuristicsMatmulLayout[f"{layout}_ROW_MAJOR"]
        model.precision = "TSS" if accumulates else "TST"
        model.loadInternalDiscoverySet(order, hardware)
        seconds = min(kernel["runtime"] for kernel in model.get_with_mnk(m, n, k, order, CANDIDATES, hardware))
        return 1, 2 * m * n * k, 2 * (m + n) * k + (8 if accumulates else 2) * m * n, seconds

    def layer(tokens: int, w: int) -> list[tuple[float, ...]]:
        return [
            one
            for ins, outs in ((w, 3 * w), (w, w), (w, 8 * w), (4 * w, w))
            for one in (
                matmul("NT", tokens, outs, ins),
                matmul("NN", tokens, ins, outs),
                matmul("TN", outs, ins, tokens, accumulates=True),
            )
        ]

    return np.array([[layer(tokens, width) for width in WIDTHS] for tokens in TOKENS], dtype=np.float64)


def report(name: str, samples: NDArray[np.float64], sustained: float) -> None:
    relative = (samples[..., :3] / samples[..., 3:]).reshape(-1, 3)
    sizes = relative.max(axis=0)
    price = np.linalg.lstsq(relative / sizes, np.ones(len(relative)), rcond=None)[0] / sizes
    error = np.sqrt(np.mean((relative @ price - 1) ** 2))
    layers = samples.sum(axis=2)
    price *= layers[-1, -1, 1] / (sustained * 1e12) / (layers[-1, -1, :3] @ price)
    print(
        f"{name}: {price[0] * 1e6:.1f} us, {1e-12 / price[1] / sustained:.2f} of the sustained FLOP/s, "
        f"{1e-9 / price[2]:.0f} GB/s; RMS error {error:.0%}"
    )
    for label, seconds in (("NVIDIA", layers[..., 3]), ("fitted", layers[..., :3] @ price)):
        rates = layers[..., 1] / seconds
        for tokens, row in zip(TOKENS, rates / rates[-1, -1], strict=True):
            print(f"  {label}, {tokens:6} tokens:", *(f"{w}: {rate:.2f}" for w, rate in zip(WIDTHS, row, strict=True)))


def main() -> None:
    argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter).parse_args()
    import nvMatmulHeuristics as heuristics

    # The wheel crashes when it frees a model, so all are kept, and the process ends without Python's clean-up.
    models = []
    for name, (gpu, kernels, sustained) in GPUS.items():
        flags = heuristics.NvMatmulHeuristicsFlags.PERF_MODEL_BASED_AUTO_TUNING
        models.append(heuristics.NvMatmulHeuristicsInterface(heuristics.NvMatmulHeuristicsTarget[kernels], flags=flags))
        report(name, estimate(heuristics, models[-1], gpu), sustained)
    sys.stdout.flush()
    os._exit(0)


if __name__ == "__main__":
    main()
