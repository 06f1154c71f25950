"""Models on disk. docs/file-format.md describes the format."""

import contextlib
import json
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import safetensors
import safetensors.numpy

from jrbm._base import write_atomically
from jrbm._io import stored_schemas
from jrbm._io.schema import Schema, check_schema
from jrbm._layers import describe, from_description
from jrbm._model import FIELDS, RBM, check_params, check_shapes

_VERSION_KEY, _LAYER_KEY, _SCHEMA_KEY = "jrbm_format_version", "jrbm_visible", "jrbm_schema"


def _stored_as(array: Any) -> Any:
    """Narrower types, such as float8, could not be read back. float32 holds them exactly."""
    return (
        array.dtype
        if array.dtype.type.__module__ == "numpy" or array.dtype == jnp.bfloat16
        else np.float32
    )


def save(path: str | os.PathLike[str], params: RBM, *, schema: Schema | None = None) -> None:
    """Writes a model as a safetensors file, atomically. Each array keeps its dtype.

    With a `schema`, the file also names its columns and their labels.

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
    tensors = {path[-1].name: np.ascontiguousarray(leaf, _stored_as(leaf)) for path, leaf in leaves}
    # The oldest version that can hold the model, so that older releases open all that they can.
    metadata = {_VERSION_KEY: "1"}
    if not params.layer.layout.is_binary:
        metadata = {_VERSION_KEY: "2", _LAYER_KEY: json.dumps(describe(params.layer))}
    if schema is not None:
        metadata[_SCHEMA_KEY] = stored_schemas.to_json(check_schema(schema, params.layer))
    write_atomically(path, safetensors.numpy.save(tensors, metadata))


def _read(metadata: dict[str, str], tensor: Callable[[str], np.ndarray]) -> RBM:
    if (version := metadata.get(_VERSION_KEY, "1")) not in ("1", "2"):
        raise ValueError(
            f"it has format version {version}, but this jrbm reads versions 1 and 2. Upgrade jrbm."
        )
    params = check_shapes(RBM(**{name: tensor(name) for name in FIELDS}))  # type: ignore[arg-type]
    if version == "1":
        return params
    try:
        layer = from_description(json.loads(metadata[_LAYER_KEY]), len(params.weights))
    except (KeyError, TypeError, ValueError) as error:
        raise ValueError(
            f"its {_LAYER_KEY} does not describe a layer ({error!r}). Upgrade jrbm, or write it "
            "again with jrbm.save."
        ) from None
    layer = jax.tree.map_with_path(lambda path, _: tensor(path[-1].name), layer)
    return params.replace(visible=layer)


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
            yield metadata, _read(metadata, tensor)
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
    return jax.tree.map(jnp.asarray, params)


def load_schema(path: str | os.PathLike[str]) -> Schema | None:
    """The schema that was saved with a model, or None if there was none. It raises as `load`."""
    with _opened(path) as (metadata, params):
        if _SCHEMA_KEY not in metadata:
            return None
        return check_schema(stored_schemas.from_json(metadata[_SCHEMA_KEY]), params.layer)
