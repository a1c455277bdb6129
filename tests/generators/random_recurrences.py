"""Random steps of recurrent layers, in several spellings, against NumPy. The state is updated in place.

python -m generators.random_recurrences 0 200
"""

import random

import numpy as np
from kernel_cases import campaign, free_launches, small_integers

import lightsched as ls
from lightsched import ops, te


def step(lib, style, state, q, k, v, decay):
    """The new state and its product with `q`. `lib` is NumPy or our operators."""
    batch, heads, keys, values = style["shape"]

    def by_key(x):
        return x[..., None, :] if style["keys_last"] else x[..., None]

    def by_value(x):
        return x[..., None] if style["keys_last"] else x[..., None, :]

    def times(matrix, vector):
        if not style["matmul"]:
            return lib.sum(matrix * by_key(vector), -1 if style["keys_last"] else -2)
        flat, vector = lib.reshape(matrix, (batch * heads, *matrix.shape[2:])), lib.reshape(vector, (-1, keys))
        result = flat @ vector[..., None] if style["keys_last"] else vector[:, None, :] @ flat
        return lib.reshape(result, (batch, heads, values))

    decayed = state * (by_key(decay) if style["gates_keys"] else decay[..., :1, None])
    new = decayed + by_key(k) * by_value(v - times(decayed, k) if style["delta"] else v)
    return new, times(state if style["reads_old"] else new, q) + v


def random_style(seed):
    draw = random.Random(seed)
    style = {name: draw.random() < 0.5 for name in ("keys_last", "matmul", "gates_keys", "delta")}
    shape = [draw.choice(sizes) for sizes in ((1, 2), (1, 2, 3), (16, 24, 64, 37), (16, 32, 64, 5))]
    return style | {"reads_old": draw.random() < 0.2, "shape": shape}


def module_of(style):
    batch, heads, keys, values = style["shape"]
    state = te.placeholder((batch, heads, *(keys, values)[:: -1 if style["keys_last"] else 1]), name="state")
    sizes = {"q": keys, "k": keys, "v": values, "decay": keys}
    vectors = [te.placeholder((batch, heads, size), name=name) for name, size in sizes.items()]
    new, out = step(ops, style, state, *vectors)
    return te.function([(state, new), *vectors, out])


def check_step(seed, device):
    module = module_of(style := random_style(seed))
    schedule = ls.apply_default_schedule(module, free_launches() if seed % 3 == 0 else "sm_80")
    inputs = small_integers(module, seed=seed)
    wanted = step(np, style, **inputs)
    results = ls.build(schedule, device=device).run(inputs, out={"state": inputs["state"]})
    for got, want in zip(results.values(), wanted, strict=True):
        np.testing.assert_array_equal(got, want, f"seed {seed}: {style}\n{schedule.explain()}")
    return schedule


if __name__ == "__main__":
    campaign(check_step)
