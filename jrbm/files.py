"""Models on disk. docs/file-format.md describes the format."""

import contextlib
import json
import math
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import safetensors
import safetensors.numpy

from jrbm.layers import standardisation
from jrbm.layers.base import Layer
from jrbm.layers.mixed import describe, from_description
from jrbm.model.checks import check_params, check_shapes
from jrbm.model.rbm import LAYER_FIELDS, PARAMETER_FIELDS, RBM
from jrbm.runtime.compiling import to_device
from jrbm.runtime.writing import write_atomically
from jrbm.tables.columns import Column
from jrbm.tables.schema import Schema, check_schema
from jrbm.tables.support import Support
from jrbm.tables.warps import Warp

_VERSION_KEY, _SCHEMA_KEY, _VERSIONS = "jrbm_format_version", "jrbm_schema", ("1", "2", "3")


def _stored_as(array: Any) -> Any:
    """Narrower types, such as float8, could not be read back. float32 holds them exactly."""
    return (
        array.dtype
        if array.dtype.type.__module__ == "numpy" or array.dtype == jnp.bfloat16
        else np.float32
    )


def _tensor_name(path: Any) -> str:
    return "hidden_" * (path[0].name == "hidden") + path[-1].name


def _schema_to_json(schema: Schema) -> str:
    for column in schema._columns:
        for label in (column.name, *column.labels):
            if not isinstance(label, str | int | float):
                raise ValueError(
                    f"Column {column.name!r} has the name or label {label!r}, which a file cannot "
                    "hold. Convert it to text before Schema.infer."
                )
    columns = []
    for column in schema._columns:
        entry = {name: getattr(column, name) for name in ("name", "kind", "dtype", "labels")}
        if column.support is None:
            columns.append(entry | {"centre": column.warp.centre, "width": column.warp.width})
        else:
            columns.append(entry | column.warp._asdict() | {"support": column.support._asdict()})
    return json.dumps({"library": schema._library, "columns": columns})


def _column_from(entry: dict[str, Any]) -> Column:
    warp, support = Warp(float(entry["centre"]), entry["width"]), entry.get("support")
    if support is not None:
        warp = warp._replace(**{name: entry[name] for name in ("lower", "upper", "softness")})
        support = Support(**support | {"spikes": tuple(map(float, support["spikes"]))})
    column = Column(
        entry["name"], entry["kind"], str(entry["dtype"]), tuple(entry["labels"]), warp, support
    )
    expected = {"binary": 2, "gaussian": 0, "categorical": len(column.codes)}[column.kind]
    is_monotone = (
        math.isfinite(warp.centre) and (warp.width is None or warp.width > 0) and warp.softness > 0
    )
    is_ordered = support is None or (
        support.floor <= support.ceiling and support.nodes in range(1025)
    )
    if len(column.labels) != expected or not is_monotone or not is_ordered:
        raise ValueError(f"column {column.name!r} contradicts itself")
    return column


def _schema_from_json(text: str) -> Schema:
    try:
        stored = json.loads(text)
        # It is imported by this name.
        if stored["library"] not in ("numpy", "pandas", "polars"):
            raise ValueError(f"the library {stored['library']!r} is unknown")
        return Schema(tuple(map(_column_from, stored["columns"])), stored["library"])
    except (KeyError, TypeError, ValueError) as error:
        raise ValueError(
            f"its schema cannot be read ({error!r}). Upgrade jrbm, or write it again with "
            "jrbm.save."
        ) from None


def save(path: str | os.PathLike[str], params: RBM, *, schema: Schema | None = None) -> None:
    """Writes a model as a safetensors file, atomically. Each array keeps its dtype.

    With a `schema`, the file also names its columns and their labels. A model does not hold its
    schema, so `save(path, load(path))` drops it: pass `schema=load_schema(path)` to keep it.

    Example:
        >>> import tempfile, jrbm
        >>> model = jrbm.RBM([[1, -2], [0.5, 3]], [0.5, -1], [-0.5, 0.25])
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     jrbm.save(f"{folder}/model.safetensors", model)
        ...     jrbm.load(f"{folder}/model.safetensors")
        RBM(2 visible × 2 hidden, float32, weights from -2 to 3)
    """
    if isinstance(path, RBM):
        raise ValueError("The path comes first: call save(path, params).")
    check_params(params)
    params = check_shapes(params)
    # safetensors writes an array's memory as it lies, which scrambles a transposed one.
    leaves = jax.tree.leaves_with_path(params)
    tensors = {_tensor_name(path): np.ascontiguousarray(x, _stored_as(x)) for path, x in leaves}
    layers = dict(zip(LAYER_FIELDS, (params.layer, params.hidden_layer), strict=True))
    metadata = {
        f"jrbm_{side}": json.dumps(describe(x))
        for side, x in layers.items()
        if not x.layout.is_binary
    }
    is_third = "jrbm_hidden" in metadata or standardisation.triangle(params.layer) is not None
    # The oldest version that can hold the model, so that older releases open all that they can.
    metadata[_VERSION_KEY] = "2" if metadata else "1"
    if schema is not None:
        metadata[_SCHEMA_KEY] = _schema_to_json(check_schema(schema, params.layer))
        is_third |= any(column.support for column in schema._columns)
    if is_third:
        metadata[_VERSION_KEY] = "3"
    write_atomically(path, safetensors.numpy.save(tensors, metadata))


def _read_layer(
    text: str | None, side: str, size: int, tensor: Callable[[str], np.ndarray], names: Any
) -> Layer:
    try:
        layer = from_description(json.loads(text), size)  # type: ignore[arg-type]
    except (KeyError, TypeError, ValueError) as error:
        raise ValueError(
            f"its jrbm_{side} does not describe a layer ({error!r}). Upgrade jrbm, or write it "
            "again with jrbm.save."
        ) from None
    prefix = "hidden_" * (side == "hidden")
    layer = jax.tree.map_with_path(lambda path, _: tensor(prefix + path[-1].name), layer)
    return (
        standardisation.with_units(layer, shear=tensor(f"{prefix}shear"))
        if f"{prefix}shear" in names
        else layer
    )


def _read(metadata: dict[str, str], tensor: Callable[[str], np.ndarray], names: list[str]) -> RBM:
    if (version := metadata.get(_VERSION_KEY, "1")) not in _VERSIONS:
        raise ValueError(
            f"it has format version {version}, but this jrbm reads versions 1 to 3. Upgrade jrbm."
        )
    params = check_shapes(RBM(**{name: tensor(name) for name in PARAMETER_FIELDS}))  # type: ignore[arg-type]
    sides = {"1": [], "2": ["visible"]}.get(
        version, [x for x in LAYER_FIELDS if f"jrbm_{x}" in metadata]
    )
    sizes, extras = (
        dict(zip(LAYER_FIELDS, params.weights.shape, strict=True)),
        names * (version == "3"),
    )
    layers = {x: _read_layer(metadata.get(f"jrbm_{x}"), x, sizes[x], tensor, extras) for x in sides}
    return params.replace(**layers)


@contextlib.contextmanager
def _opened(path: str | os.PathLike[str]) -> Iterator[tuple[dict[str, str], RBM]]:
    # For the usual OSError, with the file's name, which safetensors does not give.
    Path(path).open("rb").close()
    try:
        with safetensors.safe_open(os.fspath(path), framework="numpy") as file:

            def tensor(name: str) -> np.ndarray:
                if name not in (names := file.keys()):
                    raise ValueError(
                        f"it has no tensor named {name} (it holds {names[:8]}). "
                        "Build a jrbm.RBM from its arrays, and write that with jrbm.save."
                    )
                if (dtype := file.get_slice(name).get_dtype()).startswith(("F8_", "F6_", "F4")):
                    raise ValueError(
                        f"its {name} has the type {dtype}, which NumPy cannot read. "
                        "Convert it to float32 in the framework that wrote it."
                    )
                return file.get_tensor(name)

            metadata = file.metadata() or {}
            yield metadata, _read(metadata, tensor, file.keys())
    except safetensors.SafetensorError as error:
        raise ValueError(
            f"{path} is truncated, or is not a safetensors file ({error}). "
            "Copy it again, or write it with jrbm.save."
        ) from error
    except ValueError as error:
        raise ValueError(f"Cannot load {path}: {error}") from None


def load(path: str | os.PathLike[str]) -> RBM:
    """Reads a model from `save`, or any safetensors file with the three arrays of a binary `RBM`.

    As elsewhere in JAX, float64 arrays become float32 unless 64-bit mode is on.

    Raises:
        OSError: The file cannot be opened.
        ValueError: It is damaged, holds no valid model, or comes from a newer jrbm.
    """
    with _opened(path) as (_, params):
        check_params(params)
    return to_device(params)


def load_schema(path: str | os.PathLike[str]) -> Schema | None:
    """The schema that was saved with a model, or None if there was none. It raises as `load`."""
    with _opened(path) as (metadata, params):
        if _SCHEMA_KEY not in metadata:
            return None
        return check_schema(_schema_from_json(metadata[_SCHEMA_KEY]), params.layer)
