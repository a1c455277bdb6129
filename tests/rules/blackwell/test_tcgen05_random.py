"""The generators' functions on Blackwell, each against its own oracle."""

import numpy as np
import pytest
from generators import random_attention, random_attention_forms, random_block_scales, random_combined
from generators.random_convolutions import Layer, check_layer
from generators.random_graphs import check_graph
from kernel_cases import free_launches

from lightsched.kernels.gemm.tcgen05 import Tcgen05Tile
from lightsched.rules import Matmul
from lightsched.rules.attention.tcgen05 import TILES
from lightsched.rules.matmul.tcgen05 import TCGEN05_TILES


def seeds(quick, count):
    cases = [pytest.param(seed, marks=() if seed in quick else pytest.mark.slow) for seed in range(count)]
    return pytest.mark.parametrize("seed", cases)


@seeds([10], 44)
def test_convolutions(seed, device):
    random, tile = np.random.default_rng(seed), TCGEN05_TILES[seed % len(TCGEN05_TILES)]
    groups, is_copied = int(random.choice([1, 1, 2])), seed % 3 == 0 and tile.can_copy and tile.block_n <= 128
    layer = Layer.draw(
        random, int(random.choice([1, 2, 2, 3])), (24 if is_copied else 64) * groups, 24 * groups, groups
    )
    # A symbolic image has no im2col map, and not every tile can copy.
    rules = [Matmul(_tiles=(tile,)), Matmul(_tiles=(Tcgen05Tile(128, 64),))]
    schedule = check_layer(random, device, layer, free_launches("sm_100a", sms=2), random.random() < 0.7, rules)
    assert "tcgen05 tile" in schedule.explain()


@seeds([1], 36)
def test_block_scales(seed, device):
    assert random_block_scales.check(seed, device, ["sm_100a"]).loop == "tcgen05"


@seeds([], 40)
def test_combined_products(seed, device):
    random_combined.check(seed, device, ["sm_100a", "sm_103a"])


@seeds([0, 1], 40)
def test_attentions(seed, device):
    random_attention.check(seed, device, TILES[1 + seed % 2])


@seeds([0], 40)
def test_forms_of_attention(seed, device):
    random_attention_forms.check(seed, device, TILES[1 + seed % 2])


@seeds([], 40)
def test_graphs(seed, device):
    check_graph(seed, device, ["sm_100a", "sm_103a", "sm_120a"])
