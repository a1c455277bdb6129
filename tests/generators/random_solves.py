"""Random triangular systems with whole solutions, which every order of substitution finds exactly.

python -m generators.random_solves 0 200
"""

import random

import numpy as np
from kernel_cases import campaign

import lightsched as ls
from lightsched import ops, te


def system(generator, batch, rows, columns, upper, left, unitriangular):
    """A matrix with NaN wherever it may not be read, a right side, and the solution."""
    matrix = generator.integers(-2, 3, (*batch, rows, rows)).astype(np.float64)
    is_diagonal = np.eye(rows, dtype=bool)
    is_inside = np.triu(np.ones((rows, rows), bool), 1) if upper else np.tril(np.ones((rows, rows), bool), -1)
    diagonal = 1 if unitriangular else generator.choice([-2, -1, 1, 4], (*batch, rows, 1))
    matrix = np.where(is_diagonal, diagonal, matrix * is_inside)
    unknowns = generator.integers(-2, 3, (2, *batch[1:], *((rows, columns) if left else (columns, rows))))
    right_side = matrix @ unknowns if left else unknowns @ matrix
    return np.where(is_inside | (is_diagonal & (not unitriangular)), matrix, np.nan), right_side, unknowns


def check_solve(seed, device):
    draw, generator = random.Random(seed), np.random.default_rng(seed)
    dtype = draw.choice(["float32", "float32", "float64", "float16"])
    options = {name: draw.random() < 0.5 for name in ("upper", "left", "unitriangular")}
    rows, columns = draw.choice([1, 3, 8, 13, 20, 70]), draw.choice([1, 5, 32, 130])
    batch = draw.choice([(), (1,), (2,), (1, 3)])
    matrix, right_side, unknowns = system(generator, batch, rows, columns, **options)
    sizes = [te.var(name) if draw.random() < 0.2 else size for name, size in (("n", rows), ("m", columns))]
    a = te.placeholder((*batch, sizes[0], sizes[0]), dtype, "a")
    b = te.placeholder((*right_side.shape[:-2], *sizes[:: 1 if options["left"] else -1]), dtype, "b")
    before, after = draw.random() < 0.5, draw.random() < 0.5
    x = ops.solve_triangular(a, b - 1 if before else b, **options)
    module = te.function([a, b, ops.relu(x) if after else x])
    inputs = {"a": matrix.astype(dtype), "b": (right_side + before).astype(dtype)}
    schedule = ls.apply_default_schedule(module, "sm_80")
    for results in ls.compile_and_run(schedule, inputs, device=device), ls.reference(module, inputs):
        (got,) = results.values()
        np.testing.assert_array_equal(got, np.maximum(unknowns, 0) if after else unknowns, f"seed {seed}")
    return schedule


if __name__ == "__main__":
    campaign(check_solve)
