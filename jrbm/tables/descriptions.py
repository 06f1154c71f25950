"""A column as a dictionary of plain values, which is how files and pickles hold it.

docs/file-format.md describes the keys.
"""

import math
from typing import Any

from jrbm.tables.columns import Column
from jrbm.tables.support import Support
from jrbm.tables.transforms import Warp

Description = dict[str, Any]

# Far more than inference ever chooses. Each node is a copy of every row that is scored.
_MOST_NODES = 1024
# Two machines may infer numbers that differ by rounding, as a share of a column's spread.
_TOLERANCE = 1e-9


def describe_column(column: Column) -> Description:
    """Returns the description. Every number of the warp and the support is a Python float."""
    description: Description = {
        "name": column.name,
        "kind": column.kind,
        "dtype": column.dtype,
        "labels": list(column.labels),
        "centre": _as_float(column.warp.centre),
        "width": _as_float(column.warp.width),
    }
    support = column.support
    if support is None:
        return description
    return description | {
        "lower": _as_float(column.warp.lower),
        "upper": _as_float(column.warp.upper),
        "softness": _as_float(column.warp.softness),
        "warped_mean": _as_float(support.warped_mean),
        "warped_deviation": _as_float(support.warped_deviation),
        "support": {
            "low": _as_float(support.low),
            "high": _as_float(support.high),
            "floor": _as_float(support.floor),
            "ceiling": _as_float(support.ceiling),
            "spikes": [_as_float(spike) for spike in support.spikes],
            "nodes": support.nodes,
        },
    }


def column_from(description: Description) -> Column:
    """The inverse of `describe_column`. It may raise KeyError, TypeError or ValueError."""
    warp = Warp(float(description["centre"]), _as_float(description["width"]))
    support = None
    stored = description.get("support")
    if stored is not None:
        warp = warp._replace(
            lower=_as_float(description["lower"]),
            upper=_as_float(description["upper"]),
            softness=float(description["softness"]),
        )
        support = Support(
            low=float(stored["low"]),
            high=float(stored["high"]),
            floor=float(stored["floor"]),
            ceiling=float(stored["ceiling"]),
            spikes=tuple(map(float, stored["spikes"])),
            nodes=stored["nodes"],
            warped_mean=_as_float(description.get("warped_mean")),
            warped_deviation=_as_float(description.get("warped_deviation")),
        )
    column = Column(
        description["name"],
        description["kind"],
        str(description["dtype"]),
        tuple(description["labels"]),
        warp,
        support,
    )
    if not _is_consistent(column):
        raise ValueError(f"column {column.name!r} contradicts itself")
    return column


def encode_alike(first: Column, second: Column) -> bool:
    """Whether two columns give the same states for the same cells, but for rounding.

    Their dtypes may differ, and so may the limits that matter only to odd numbers.
    """
    if _structure(first) != _structure(second):
        return False
    if first.support is None:
        tolerance = _TOLERANCE * (first.warp.width or 0)
    else:
        tolerance = _TOLERANCE * (first.support.high - first.support.low)
    pairs = zip(_numbers(first), _numbers(second), strict=True)
    return all(abs(in_first - in_second) <= tolerance for in_first, in_second in pairs)


def _structure(column: Column) -> tuple[object, ...]:
    """Returns what must be equal in two columns that encode alike."""
    absent = [number is None for number in column.warp]
    return column.name, column.kind, column.labels, column.spikes, column.num_nodes > 0, absent


def _numbers(column: Column) -> list[float]:
    """Returns the parameters that the column's warp has, which need only be close."""
    return [number for number in column.warp if number is not None]


def _as_float(number: float | None) -> float | None:
    # Adding 0 turns -0 into 0, so that equal numbers are spelled alike.
    return None if number is None else float(number) + 0.0


def _is_consistent(column: Column) -> bool:
    num_labels = {"binary": 2, "gaussian": 0, "categorical": len(set(column.labels))}[column.kind]
    warp = column.warp
    is_monotone = warp.softness > 0 and (warp.width is None or warp.width > 0)
    if len(column.labels) != num_labels or not math.isfinite(warp.centre) or not is_monotone:
        return False
    support = column.support
    if support is None:
        return True
    is_ordered = support.low <= support.high and support.floor <= support.ceiling
    has_spread = support.warped_deviation is None or support.warped_deviation > 0
    return is_ordered and has_spread and support.nodes in range(_MOST_NODES + 1)
