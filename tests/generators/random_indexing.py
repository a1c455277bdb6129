"""Seeded calls of PyTorch's operators that take indices, with indices from around both ends of the range."""

import math
import random

import torch
from torch.nn import functional


def _put(x, i, d, accumulate):
    return torch.ops.aten.index_put(x, [None] * d + [i], x.sum(d, keepdim=True), accumulate)


def _spread(x, i, d):
    """Indices for a gather or a scatter along `d`."""
    return i.reshape([-1 if e == d else 1 for e in range(2)]).expand([-1 if e == d else x.shape[e] for e in range(2)])


def _slices(x, i, d):
    return _spread(x, torch.arange(len(i), device=x.device), d) + x.mean(d, keepdim=True)


def _rows(x, i, d):
    """Scores with a row for each index, and a class for each place along `d`."""
    return x.sum(1 - d).expand(len(i), -1)


# Each takes a matrix, a vector of indices, and the dimension that they index.
OPERATORS = {
    "embedding": lambda x, i, d: functional.embedding(i, x.transpose(0, d)),
    "gather": lambda x, i, d: x.gather(d, _spread(x, i, d)),
    "index": lambda x, i, d: x[:, i] if d else x[i],
    "index_select": lambda x, i, d: x.index_select(d, i),
    "take": lambda x, i, d: x.sum(1 - d).take(i),
    "take_along_dim": lambda x, i, d: x.take_along_dim(_spread(x, i, d), d),
    "index_put": lambda x, i, d: _put(x, i, d, False),
    "index_put_accumulate": lambda x, i, d: _put(x, i, d, True),
    "index_fill": lambda x, i, d: x.index_fill(d, i, 7.0),
    "index_fill_tensor": lambda x, i, d: x.clone().index_fill_(d, i, x[0, 0]),
    "index_copy": lambda x, i, d: x.index_copy(d, i, _slices(x, i, d)),
    "index_add": lambda x, i, d: x.index_add(d, i, _slices(x, i, d)),
    "index_reduce": lambda x, i, d: x.index_reduce(d, i, _slices(x, i, d), "amax"),
    "scatter": lambda x, i, d: x.scatter(d, _spread(x, i, d), 3.0),
    "scatter_add": lambda x, i, d: x.scatter_add(d, _spread(x, i, d), _slices(x, i, d)),
    "scatter_reduce": lambda x, i, d: x.scatter_reduce(d, _spread(x, i, d), _slices(x, i, d), "mean"),
    "one_hot": lambda x, i, d: functional.one_hot(i, x.shape[d]),
    "cross_entropy": lambda x, i, d: functional.cross_entropy(_rows(x, i, d), i, ignore_index=-2),
    "nll_loss": lambda x, i, d: functional.nll_loss(_rows(x, i, d), i, ignore_index=x.shape[d], reduction="none"),
    "nll_loss2d": lambda x, i, d: functional.nll_loss(_rows(x, i, d).T[None, :, None], i[None, None]),
    "multi_margin_loss": lambda x, i, d: functional.multi_margin_loss(_rows(x, i, d), i),
    "multilabel_margin_loss": lambda x, i, d: functional.multilabel_margin_loss(
        _rows(x, i, d)[:2],
        functional.pad(torch.stack([i, i.flip(0)]), (0, x.shape[d] - len(i)), value=-1),
        reduction="none",
    ),
    "max_unpool2d": lambda x, i, d: torch.ops.aten.max_unpool2d(
        (i * x[0, 0]).expand(2, 1, -1), torch.stack([i, i * 0])[:, None], [1, x.shape[d]]
    ),
}
# Where the indices come from. None changes them.
SOURCES = {
    "an input": lambda i: i,
    "arithmetic": lambda i: (i.flip(0) + 1).flip(0) - 1,
    "an integer reduction": lambda i: torch.stack([i, i - 1]).amax(0),
    "a float reduction": lambda i: torch.stack([i, i - 1]).double().amax(0).long(),
}


class Case(torch.nn.Module):
    def __init__(self, name, seed):
        super().__init__()
        self.random = random.Random(f"{name} {seed}")
        self.shape, self.dim = (self.random.randint(3, 9), self.random.randint(3, 9)), self.random.randrange(2)
        self.operator, self.source = OPERATORS[name], self.random.choice(list(SOURCES.values()))

    def forward(self, x, i):
        return self.operator(x, self.source(i), self.dim)

    def calls(self):
        """The first is valid for every operator. No two indices of a call name one place."""
        size = self.shape[self.dim]
        x = torch.tensor([self.random.gauss(0, 1) for _ in range(math.prod(self.shape))]).reshape(self.shape)
        for odd in (0, size - 1, -1, -2, -size, -size - 1, size, size + 1, 2**32, -(2**32), -100):
            indices = [odd, *self.random.sample([i for i in range(size) if i != odd % size], 2)]
            self.random.shuffle(indices)
            yield x, torch.tensor(indices)
