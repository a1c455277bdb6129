"""Random loop programs: the reader either refuses one, or agrees with running it statement by statement."""

import contextlib
import random
import types

import numpy as np
import pytest

import lightsched as ls

SHAPES = {"a": (4, 4), "b": (4,), "out": (4, 4), "row": (4,), "other": (4,), "temp": (4,), "cell": (1,)}
SCRATCH = ("temp", "cell")


class Memory:
    """An array that, unlike NumPy's, has no negative indices."""

    def __init__(self, array):
        self.array = array

    def __getitem__(self, index):
        return self.array[self.checked(index)]

    def __setitem__(self, index, value):
        self.array[self.checked(index)] = value

    @staticmethod
    def checked(index):
        if np.min(index) < 0:
            raise IndexError
        return index


PYTHON_T = types.SimpleNamespace(
    prim_func=lambda function: function,
    Buffer=lambda *_: None,
    alloc_buffer=lambda shape, dtype: Memory(np.zeros(shape, dtype)),
    max=max,
    min=min,
    int64=np.int64,
    Select=lambda condition, then, otherwise: then if condition else otherwise,
    block=lambda name: contextlib.nullcontext(),
)


class Generator:
    def __init__(self, seed):
        self.random = random.Random(seed)
        self.choose = self.random.choice
        self.lets = 0

    def index(self, loops):
        if not loops:
            return self.choose("0123")
        i, j = self.choose(loops), self.choose(loops)
        odd = ["0", "3", f"3 - {i}", f"{i} // 2", f"{i} % 2", f"{i} + 1", f"{i} - 1", f"2 * {i}", f"2 * {i} + {j}"]
        return i if self.random.random() < 0.7 else self.choose(odd)

    def element(self, names, loops):
        name = self.choose(names)
        return f"{name}[{', '.join(self.index(loops) if size > 1 else '0' for size in SHAPES[name])}]"

    def value(self, loops, known, depth=1):
        if depth and self.random.random() < 0.4:
            return f"({self.value(loops, known, 0)} {self.choose('+-*')} {self.value(loops, known, 0)})"
        if known and self.random.random() < 0.4:
            return self.choose(known)
        number = f"T.int64({self.choose([*loops, '0', '7'])})"
        return self.choose([number, self.element(["a", "b"], loops), self.element(["a", "b", "row", "out"], loops)])

    def condition(self, loops, known):
        if loops and self.random.random() < 0.6:
            return f"{self.choose(loops)} {self.choose(['==', '<', '>=', '% 2 =='])} {self.choose([*loops, *'0012'])}"
        return f"{self.value(loops, known, 0)} {self.choose(['>', '>=', '<'])} {self.value(loops, known, 0)}"

    def store(self, loops, known):
        reuse = [name for name in known if name[:2] not in ("a[", "b[")]
        fresh = self.element(["out", "row", "row", "other", *SCRATCH], loops)
        target = self.choose(reuse) if reuse and self.random.random() < 0.4 else fresh
        value = self.value(loops, known)
        known.append(target)
        forms = ["{v}"] * 4 + ["{t} + {v}", "{t} - {v}", "{v} - {t}", "T.max({v}, {t})", "{t} * 2 + {v}"]
        forms += ["T.Select({t} < {v}, {t}, {v})", f"T.Select({self.condition(loops, known)}, {{v}}, {{t}})"]
        return f"{target} = " + self.choose(forms).format(t=target, v=value)

    def statements(self, loops, known, depth):
        lines, known = [], list(known)
        for _ in range(self.choose([1, 1, 2, 2, 3] if depth < 2 else [1, 1, 2])):
            kind = self.random.random()
            if kind < (0.85, 0.4, 0.15, 0)[min(depth, 3)]:
                name = "ijkl"[len(loops)]
                bounds = self.choose(["4"] * 6 + ["2", "2", "1", "0", "1, 4", "0, 4, 2", "3, -1, -1", *loops])
                lines += [f"for {name} in range({bounds}):", *self.indented([*loops, name], known, depth)]
            elif kind > 0.88 and depth < 3:
                lines += [f"if {self.condition(loops, known)}:", *self.indented(loops, known, depth)]
                lines += ["else:", *self.indented(loops, known, depth)] if self.random.random() < 0.4 else []
            elif kind > 0.8:
                self.lets += 1
                lines.append(f"let{self.lets} = {self.value(loops, known)}")
                known.append(f"let{self.lets}")
            else:
                lines.append(self.store(loops, known))
        return lines

    def indented(self, loops, known, depth):
        return ["    " + line for line in self.statements(loops, known, depth + 1)]

    def program(self):
        signature = ", ".join(f'{n}: T.Buffer({shape}, "int64")' for n, shape in SHAPES.items() if n not in SCRATCH)
        lines = [f'{name} = T.alloc_buffer({SHAPES[name]}, "int64")' for name in SCRATCH] + self.statements([], [], 0)
        return f"@T.prim_func\ndef main({signature}):\n" + "".join(f"    {line}\n" for line in lines)


def agrees(seed):
    """Whether the program was accepted. If so, it has been checked."""
    text = Generator(seed).program()
    numbers = np.random.default_rng(seed)
    arrays = {name: numbers.integers(-3, 4, shape) for name, shape in SHAPES.items() if name not in SCRATCH}
    expected = {name: array.copy() for name, array in arrays.items()}
    names = {"T": PYTHON_T}
    exec(text, names)
    try:
        with np.errstate(over="ignore"):
            names["main"](*map(Memory, expected.values()))
        function = ls.parse(text).function()
    except IndexError:
        return False
    except ls.Error as error:
        assert "out of bounds" not in str(error) or "if " in text, f"{error}\n{text}"
        return False
    outputs = ls.reference(function, {p.name: arrays[p.name] for p in function.parameters if p.input})
    for name, array in (arrays | outputs).items():
        np.testing.assert_array_equal(array, expected[name], f"{name} of seed {seed}\n{text}\n{function}")
    return True


def test_programs_mean_what_they_say():
    assert sum(map(agrees, range(1200))) > 250


@pytest.mark.slow
def test_many_more_programs():
    assert sum(map(agrees, range(1200, 60_000))) > 12_000
