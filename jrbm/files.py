"""Models on disk, as safetensors files. docs/file-format.md describes the format."""

import contextlib
import json
import os
from collections.abc import Hashable, Iterator
from pathlib import Path
from typing import Any, NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np
import safetensors
import safetensors.numpy

from jrbm.ising.model import Ising, check_ising
from jrbm.layers import standardisation
from jrbm.layers.base import Layer
from jrbm.layers.mixed import describe, from_description
from jrbm.model.checks import check_params, check_shapes
from jrbm.model.rbm import RBM
from jrbm.runtime.arrays import Array
from jrbm.runtime.compiling import to_device
from jrbm.runtime.writing import write_atomically
from jrbm.tables.schema import Schema, check_schema, check_schema_of, describe_schema, schema_from

FilePath = str | os.PathLike[str]

_VERSION_KEY = "jrbm_format_version"
_SCHEMA_KEY = "jrbm_schema"
_ISING_KEY = "jrbm_ising"
_ISING_TENSORS = ("couplings", "fields", "offset", "edges")
_ISING_VERSION = 5
_NEWEST_VERSION = 5
# What stands before the name of a layer's leaf, in the name of its tensor.
_TENSOR_PREFIXES = {"visible": "", "hidden": "hidden_"}


class Contents(NamedTuple):
    """What a safetensors file holds.

    Attributes:
        tensors: The arrays, by name.
        metadata: Texts, by name.
    """

    tensors: dict[str, np.ndarray]
    metadata: dict[str, str]

    def write(self, path: FilePath) -> None:
        """Writes the file whole, or not at all."""
        tensors = {name: _as_stored(tensor) for name, tensor in self.tensors.items()}
        write_atomically(path, safetensors.numpy.save(tensors, self.metadata))


def save(path: FilePath, params: RBM | Ising, *, schema: Schema | None = None) -> None:
    """Writes an RBM or an Ising model as a safetensors file, atomically.

    Each array keeps its dtype. An RBM keeps its connections and its schema, and an Ising model its
    labels, which may be texts, numbers, or tuples of them.

    Args:
        path: The file to write.
        params: The model.
        schema: The schema of an RBM that holds none. If it holds another, that is an error.

    Examples:
        >>> import tempfile, jrbm
        >>> model = jrbm.RBM([[1, -2], [0.5, 3]], [0.5, -1], [-0.5, 0.25])
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     jrbm.save(f"{folder}/model.safetensors", model)
        ...     jrbm.load(f"{folder}/model.safetensors")
        RBM(2 visible × 2 hidden, float32, weights from -2 to 3)
    """
    if isinstance(path, RBM | Ising):
        raise ValueError("The path comes first: call save(path, params).")
    if isinstance(params, Ising):
        if schema is not None:
            raise ValueError("An Ising model has no schema. Leave it out: labels name the spins.")
        _contents_of_ising(params).write(path)
        return
    if schema is not None:
        params = params.replace(schema=check_schema_of(check_shapes(params), schema))
    contents_of(params).write(path)


def load(path: FilePath) -> RBM | Ising:
    """Reads a model from `save`, or any safetensors file with the three arrays of a binary `RBM`.

    An RBM has the file's connections and schema, if there are any. With 64-bit mode off, float64
    arrays stay in NumPy, so they keep their digits although JAX computes in float32.

    Raises:
        OSError: The file cannot be opened.
        ValueError: It is damaged, holds no valid model, or comes from a newer jrbm.
    """
    with open_model_file(path) as file:
        return file.read_ising() if _ISING_KEY in file.metadata else file.read_model()


def load_rbm(path: FilePath) -> RBM:
    """As `load`, for a caller that cannot use an Ising model."""
    with open_model_file(path) as file:
        return file.read_model()


def load_schema(path: FilePath) -> Schema | None:
    """Returns `load(path).schema`, which is None if the model was saved with none."""
    return cast(Schema | None, load_rbm(path).schema)


# Writing.


def contents_of(params: RBM) -> Contents:
    """Returns the tensors and the metadata that stand for a model, after checking it."""
    check_params(params)
    params = check_shapes(params)  # Unlike `check_params`, it keeps each array's dtype.
    tensors = {
        "weights": np.asarray(params.weights),
        "visible_bias": np.asarray(params.visible_bias),
        "hidden_bias": np.asarray(params.hidden_bias),
    }
    metadata = {_VERSION_KEY: str(_oldest_version_for(params))}
    for side, layer in [("visible", params.layer), ("hidden", params.hidden_layer)]:
        if not layer.layout.is_binary:
            metadata[f"jrbm_{side}"] = json.dumps(describe(layer))
        for leaf_path, leaf in jax.tree.leaves_with_path(layer):
            tensors[_TENSOR_PREFIXES[side] + leaf_path[-1].name] = np.asarray(leaf)
    if params.connections is not None:
        tensors["connections"] = params.connections
    if params.schema is not None:
        metadata[_SCHEMA_KEY] = _schema_to_json(check_schema(params.schema, params.layer))
    return Contents(tensors, metadata)


def _contents_of_ising(model: Ising) -> Contents:
    model = check_ising(model)
    labels = None if model.labels is None else _label_to_json(model.labels)
    description = json.dumps({"binary": model.binary, "labels": labels})
    return Contents(
        tensors={name: np.asarray(getattr(model, name)) for name in _ISING_TENSORS},
        metadata={_VERSION_KEY: str(_ISING_VERSION), _ISING_KEY: description},
    )


def _label_to_json(label: Hashable) -> object:
    if isinstance(label, tuple):
        return [_label_to_json(part) for part in label]
    if isinstance(label, np.generic) and label.dtype.kind in "biufU":
        return label.item()
    if not (label is None or isinstance(label, str | int | float)):
        raise ValueError(
            f"A spin has the label {label!r}, which a file cannot hold. Convert the labels to "
            "text, as with model.replace(labels=map(str, model.labels))."
        )
    return label


def _oldest_version_for(params: RBM) -> int:
    """Returns the oldest version of the format that can hold the model.

    Older releases then open every file that they would read rightly, and refuse the others.
    """
    if params.connections is not None:
        return 4
    has_shear = standardisation.triangle(params.layer) is not None
    columns = () if params.schema is None else params.schema.columns
    has_supports = any(column.support is not None for column in columns)
    if has_shear or has_supports or not params.hidden_layer.layout.is_binary:
        return 3
    return 1 if params.layer.layout.is_binary else 2


def _as_stored(array: np.ndarray) -> np.ndarray:
    # NumPy could not read a narrower type, such as float8, back. float32 holds it exactly.
    is_readable = array.dtype.type.__module__ == "numpy" or array.dtype == jnp.bfloat16
    # safetensors writes an array's memory as it lies, which scrambles a transposed one.
    return np.asarray(array, array.dtype if is_readable else np.float32, order="C")


def _schema_to_json(schema: Schema) -> str:
    for column in schema.columns:
        for label in (column.name, *column.labels):
            if not isinstance(label, str | int | float):
                raise ValueError(
                    f"Column {column.name!r} has the name or label {label!r}, which a file cannot "
                    "hold. Convert it to text before Schema.infer."
                )
    return json.dumps(describe_schema(schema))


# Reading.


class ModelFile:
    """An open file. Its tensors are read only when they are asked for.

    Attributes:
        metadata: Its texts, by name.
        tensor_names: The names of its tensors.
    """

    def __init__(self, handle: safetensors.safe_open) -> None:
        self._handle = handle
        self.metadata: dict[str, str] = handle.metadata() or {}
        self.tensor_names: list[str] = handle.keys()

    def read_tensor(self, name: str) -> np.ndarray:
        if name not in self.tensor_names:
            raise ValueError(
                f"it has no tensor named {name} (it holds {self.tensor_names[:8]}). "
                "Build a jrbm.RBM from its arrays, and write that with jrbm.save."
            )
        dtype = self._handle.get_slice(name).get_dtype()
        if dtype.startswith(("F8_", "F6_", "F4")):
            raise ValueError(
                f"its {name} has the type {dtype}, which NumPy cannot read. "
                "Convert it to float32 in the framework that wrote it."
            )
        return self._handle.get_tensor(name)

    def read_model(self) -> RBM:
        """Returns the checked model, on the device as far as JAX can hold its dtypes."""
        version = self._read_version()
        if _ISING_KEY in self.metadata:
            raise ValueError("it holds an Ising model, and no RBM. Open it with jrbm.load.")
        params = RBM(
            weights=self.read_tensor("weights"),
            visible_bias=self.read_tensor("visible_bias"),
            hidden_bias=self.read_tensor("hidden_bias"),
        )
        num_visible, num_hidden = check_shapes(params).weights.shape
        if version == 2 or (version > 2 and "jrbm_visible" in self.metadata):
            params = params.replace(visible=self._read_layer("visible", num_visible, version))
        if version > 2 and "jrbm_hidden" in self.metadata:
            params = params.replace(hidden=self._read_layer("hidden", num_hidden, version))
        if version >= 4 and "connections" in self.tensor_names:
            params = params.replace(connections=self.read_tensor("connections"))
        check_params(params)
        if _SCHEMA_KEY in self.metadata:
            params = params.replace(schema=check_schema(self._read_schema(), params.layer))
        return jax.tree.map(_to_device_unless_rounded, params)

    def read_ising(self) -> Ising:
        self._read_version()
        try:
            description = json.loads(self.metadata[_ISING_KEY])
            labels = _label_from_json(description["labels"])
            arrays = {name: self.read_tensor(name) for name in _ISING_TENSORS}
            return Ising(**arrays, labels=labels, binary=description["binary"])
        except (KeyError, TypeError, json.JSONDecodeError) as error:
            raise ValueError(
                f"its {_ISING_KEY} does not describe an Ising model ({error!r}). Upgrade jrbm, or "
                "write it again with jrbm.save."
            ) from None

    def _read_version(self) -> int:
        version = self.metadata.get(_VERSION_KEY, "1")
        if version not in map(str, range(1, _NEWEST_VERSION + 1)):
            raise ValueError(
                f"it has format version {version}, but this jrbm reads versions 1 to "
                f"{_NEWEST_VERSION}. Upgrade jrbm."
            )
        return int(version)

    def _read_layer(self, side: str, num_features: int, version: int) -> Layer:
        try:
            layer = from_description(json.loads(self.metadata[f"jrbm_{side}"]), num_features)
        except (KeyError, TypeError, ValueError) as error:
            raise ValueError(
                f"its jrbm_{side} does not describe a layer ({error!r}). Upgrade jrbm, or write it "
                "again with jrbm.save."
            ) from None
        prefix = _TENSOR_PREFIXES[side]
        layer = jax.tree.map_with_path(
            lambda leaf_path, _: self.read_tensor(prefix + leaf_path[-1].name), layer
        )
        # A shear is the one leaf that a layer may lack.
        if version > 2 and f"{prefix}shear" in self.tensor_names:
            return standardisation.with_units(layer, shear=self.read_tensor(f"{prefix}shear"))
        return layer

    def _read_schema(self) -> Schema:
        try:
            return schema_from(json.loads(self.metadata[_SCHEMA_KEY]))
        except (KeyError, TypeError, ValueError) as error:
            raise ValueError(
                f"its schema cannot be read ({error!r}). Upgrade jrbm, or write it again with "
                "jrbm.save."
            ) from None


@contextlib.contextmanager
def open_model_file(path: FilePath) -> Iterator[ModelFile]:
    """Opens a file, and adds its path to any ValueError that is raised while it is open."""
    # For the usual OSError with the file's name, which safetensors does not give.
    Path(path).open("rb").close()
    try:
        with safetensors.safe_open(os.fspath(path), framework="numpy") as handle:
            yield ModelFile(handle)
    except safetensors.SafetensorError as error:
        raise ValueError(
            f"{path} is truncated, or is not a safetensors file ({error}). "
            "Copy it again, or write it with jrbm.save."
        ) from error
    except ValueError as error:
        raise ValueError(f"Cannot load {path}: {error}") from None


def _label_from_json(label: Any) -> Any:
    return tuple(map(_label_from_json, label)) if isinstance(label, list) else label


def _to_device_unless_rounded(array: np.ndarray) -> Array:
    """Moves an array to the device, unless JAX would narrow its dtype there."""
    is_held = jax.dtypes.canonicalize_dtype(array.dtype) == array.dtype
    return to_device(array) if is_held else array
