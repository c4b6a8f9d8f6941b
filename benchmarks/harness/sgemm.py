"""Multiplies large square matrices for ever, and writes a line of metrics after each batch, as a trainer would."""

import argparse
import ctypes
import ctypes.util
from collections.abc import Callable
from pathlib import Path

SIZE, MATMULS = 2048, 12
FLOPS = 2 * SIZE**3 * MATMULS
LIBRARIES = ("oneDNN", "NumPy's BLAS")


def product_by(library: str) -> Callable[[], object]:
    import numpy as np  # Not at the top: whoever only reads the constants should start no BLAS threads.

    a, b, out = np.random.default_rng(0).standard_normal((3, SIZE, SIZE), dtype=np.float32)
    if library != "oneDNN":
        return lambda: np.matmul(a, b, out=out)
    sgemm = ctypes.CDLL(ctypes.util.find_library("dnnl")).dnnl_sgemm
    size, plain = ctypes.c_int64(SIZE), ctypes.c_char(b"N")
    one, zero = ctypes.c_float(1), ctypes.c_float(0)

    def multiply() -> None:
        if sgemm(plain, plain, size, size, size, one, a.ctypes, size, b.ctypes, size, zero, out.ctypes, size) != 0:
            raise RuntimeError("oneDNN refused the matmul")

    return multiply


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("library", choices=LIBRARIES)
    parser.add_argument("output", type=Path)
    args = parser.parse_args()
    multiply = product_by(args.library)
    args.output.mkdir()
    with (args.output / "metrics.jsonl").open("w") as metrics:
        while True:
            for _ in range(MATMULS):
                multiply()
            print("{}", file=metrics, flush=True)


if __name__ == "__main__":
    main()
