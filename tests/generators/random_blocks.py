"""Random weights in blocks of bytes, as GGUF's are, against a decoding in NumPy.

python -m generators.random_blocks 0 200
"""

import random

import attrs
import numpy as np
from kernel_cases import campaign, free_launches

import lightsched as ls
from lightsched import ops, te


@attrs.frozen
class Format:
    """Q4_0 by default. `first_code`, `scale` and `minimum` are places in a block of `pitch` bytes."""

    pitch: int = 18
    first_code: int = 2
    scale: int | None = 0  # None if the scales are an array of their own
    minimum: int | None = None
    nibbles: str | None = "halves"  # or "neighbours", or "swapped" halves; None for signed bytes

    def encode(self, generator, n, k):
        """Blocks, scales, and the weights that they stand for."""
        blocks = generator.integers(0, 256, (n, k // 32, self.pitch), np.uint8)
        scales, minima = generator.choice([-1, 0.5, 1], (2, n, k // 32, 1)).astype(np.float16)
        stored = blocks[..., self.first_code : self.first_code + (16 if self.nibbles else 32)]
        low, high = (stored & 15).astype(np.float64) - 8, (stored >> 4).astype(np.float64) - 8
        codes = {
            None: stored.view(np.int8),
            "halves": np.concatenate([low, high], -1),
            "swapped": np.concatenate([high, low], -1),
            "neighbours": np.stack([low, high], -1).reshape(n, k // 32, -1),
        }[self.nibbles]
        for place, values in (self.scale, scales), (self.minimum, minima):
            if place is not None:
                blocks[..., place : place + 2] = values.view(np.uint8)
        weights = codes * scales.astype(np.float64) + (0 if self.minimum is None else minima)
        return blocks, scales[..., 0], weights.reshape(n, k)

    def module(self, m, n, k):
        x = te.placeholder((m, k), "float16", "x")
        blocks = te.placeholder((n, k // 32, self.pitch), "uint8", "blocks")
        scales = te.placeholder((n, k // 32), "float16", "scales")

        def weight(column, depth):
            def byte(place):
                return blocks[column, depth // 32, place]

            def half(place):
                return te.reinterpret(byte(place).astype("uint16") | byte(place + 1).astype("uint16") << 8, "float16")

            j = depth % 32
            if self.nibbles is None:
                code = te.reinterpret(byte(self.first_code + j), "int8")
            else:
                place, is_high = (j // 2, j % 2) if self.nibbles == "neighbours" else (j % 16, j // 16)
                shift = 4 * (1 - is_high if self.nibbles == "swapped" else is_high)
                code = (byte(self.first_code + place).astype("int32") >> shift.astype("int32") & 15) - 8
            value = code.astype("float16") * (scales[column, depth // 32] if self.scale is None else half(self.scale))
            return value if self.minimum is None else value.astype("float16") + half(self.minimum)

        y = ops.dense(x, te.compute((n, k), weight, "w"), out_dtype="float32")
        return te.function([x, blocks, *[scales] * (self.scale is None), y])


FORMATS = {
    "q4_0": Format(),
    "q4_1": Format(20, 4, 0, 2),
    "q8_0": Format(34, nibbles=None),
    "scale last": Format(18, 0, 16, nibbles="neighbours"),
    "odd": Format(19, 3, 1, nibbles="swapped"),
    "scales apart": Format(16, 0, None),
}


def check_blocks(seed, device):
    draw, generator = random.Random(seed), np.random.default_rng(seed)
    form = [*FORMATS.values()][seed % len(FORMATS)]
    m, n, k = map(draw.choice, [(3, 16, 20), (40, 64, 136), (128, 384, 1152)])
    target = free_launches(draw.choice(["sm_80", "sm_90a"]), draw.choice([2, 8]))
    schedule = ls.apply_default_schedule(form.module(m, n, k), target)
    blocks, scales, weights = form.encode(generator, n, k)
    x = generator.integers(-2, 3, (m, k)).astype(np.float16)
    inputs = {"x": x, "blocks": blocks} | ({"scales": scales} if form.scale is None else {})
    (got,) = ls.compile_and_run(schedule, inputs, device=device).values()
    np.testing.assert_array_equal(got, x.astype(np.float64) @ weights.T, f"seed {seed}\n{schedule.explain()}")
    return schedule


if __name__ == "__main__":
    campaign(check_blocks)
