"""The most that a GPU can do, by NVIDIA's data sheets."""

import re
from dataclasses import dataclass

# A pattern for the GPU's name, dense bf16 TFLOP/s, and memory GB/s. The first match counts.
DATA_SHEETS = (
    (r"\bA100\b.*40GB", 312, 1555),
    (r"\bA100\b.*PCIe", 312, 1935),
    (r"\bA100\b", 312, 2039),
    (r"\bH100 PCIe", 756, 2000),
    (r"\bH100 NVL", 835, 3900),
    (r"\bH100\b", 989, 3350),
    (r"\bH200 NVL", 835, 4800),
    (r"\bH200\b", 989, 4800),
    (r"\bB200\b", 2250, 8000),
)


@dataclass(frozen=True)
class Ceilings:
    flops_per_second: float
    bytes_per_second: float


def find_ceilings(gpu: str, tflops: float | None, gigabytes: float | None) -> Ceilings | None:
    """Figures that are given take precedence over the data sheet's."""
    sheet = next((row[1:] for row in DATA_SHEETS if re.search(row[0], gpu)), (None, None))
    tflops, gigabytes = tflops or sheet[0], gigabytes or sheet[1]
    return Ceilings(tflops * 1e12, gigabytes * 1e9) if tflops and gigabytes else None
