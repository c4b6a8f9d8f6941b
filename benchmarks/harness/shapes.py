"""Draws models that nothing was tuned to, as overrides of cpu-bowtie.yaml."""

import random


def draw_shape(seed: int) -> list[str]:
    """A bowtie of 10M to 80M parameters, with about 2,048 tokens to a step."""
    draw = random.Random(seed)
    heads, layers = draw.choice([4, 6, 8, 10, 12]), draw.randint(6, 12)
    quantum = 2 * heads  # RoPE needs heads of even size
    width = quantum * round(draw.randint(256, 512) / quantum)
    sequence = 64 * draw.randint(4, 16)
    micro_batch = draw.choice([1, 2])
    shape = {
        "model.vocab": draw.randint(8192, 32768),  # tokens.npy has ids below 8,192
        "model.width": width,
        "model.layers": layers,
        "model.heads": heads,
        "model.kv_heads": heads // draw.choice([1, 2]),
        "model.widths.bottleneck_layer": draw.randint(layers // 2, layers - 2),
        "model.widths.bottleneck_ratio": draw.randint(30, 60) / 100,
        "model.widths.quantum": quantum,
        "data.sequence": sequence,
        "train.batch": micro_batch * round(2048 / (sequence * micro_batch)),
        "train.micro_batch": micro_batch,
    }
    return [f"{key}={value}" for key, value in shape.items()]
