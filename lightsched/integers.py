"""Division that rounds up, for sizes that are known. `ir.expr` has it for symbolic ones."""


def ceil_div(value: int, unit: int) -> int:
    return -(-value // unit)


def round_up(value: int, unit: int) -> int:
    return ceil_div(value, unit) * unit
