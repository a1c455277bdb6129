"""What the pieces of the zoo launch and write, from their plans. No weights are made."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from bench.networks.loading import compiled_by_us
from bench.networks.zoo import piece
from bench.report.results import Model
from bench.report.tables import Table, figure, progress
from lightsched.pytorch import schedules


@torch.no_grad()
def table(pieces: Sequence[Model], target: str) -> Table:
    rows: list[list[object]] = []
    for model in pieces:
        progress(f"zoo: {model.name}")
        torch.compiler.reset()
        network, x = piece(model, "meta")
        launches = [
            each for schedule in schedules(compiled_by_us(network, target, "sim"), x) for each in schedule.report()
        ]
        written = figure(sum(each["written_bytes"] for each in launches) / 1e6, " MB")
        shape, products = " x ".join(map(str, model.input_shape)), sum(bool(each["operations"]) for each in launches)
        rows.append([f"`{model.name}`", model.hub_name, shape, len(launches), products, written])
    return Table("zoo", f"The zoo for {target}", ["Piece", "Like", "Input", "Launches", "Products", "Written"], rows)
