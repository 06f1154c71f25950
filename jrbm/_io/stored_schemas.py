"""A schema as JSON. docs/file-format.md describes it."""

import json
import math
from typing import Any

from jrbm._io.columns import Column
from jrbm._io.schema import Schema
from jrbm._io.warps import Warp


def to_json(schema: Schema) -> str:
    for column in schema._columns:
        for label in (column.name, *column.labels):
            if not isinstance(label, str | int | float):
                raise ValueError(
                    f"Column {column.name!r} has the name or label {label!r}, which a file cannot "
                    "hold. Convert it to text before Schema.infer."
                )
    columns = [
        {"name": x.name, "kind": x.kind, "dtype": x.dtype, "labels": x.labels} | x.warp._asdict()
        for x in schema._columns
    ]
    return json.dumps({"library": schema._library, "columns": columns})


def _column(entry: dict[str, Any]) -> Column:
    warp = Warp(float(entry["centre"]), entry["width"])
    column = Column(entry["name"], entry["kind"], str(entry["dtype"]), tuple(entry["labels"]), warp)
    expected = {"binary": 2, "gaussian": 0, "categorical": len(column.codes)}[column.kind]
    is_monotone = math.isfinite(warp.centre) and (warp.width is None or warp.width > 0)
    if len(column.labels) != expected or not is_monotone:
        raise ValueError(f"column {column.name!r} contradicts itself")
    return column


def from_json(text: str) -> Schema:
    try:
        stored = json.loads(text)
        # It is imported by this name.
        if stored["library"] not in ("numpy", "pandas", "polars"):
            raise ValueError(f"the library {stored['library']!r} is unknown")
        return Schema(tuple(map(_column, stored["columns"])), stored["library"])
    except (KeyError, TypeError, ValueError) as error:
        raise ValueError(
            f"its schema cannot be read ({error!r}). Upgrade jrbm, or write it again with "
            "jrbm.save."
        ) from None
