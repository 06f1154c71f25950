"""Models on disk. docs/file-format.md describes the format."""

import os
import secrets
import shutil
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import safetensors
import safetensors.numpy

from jrbm._model import FIELDS, RBM, check_params, check_shapes

FORMAT_VERSION = 1
_VERSION_KEY = "jrbm_format_version"


def write_atomically(path: str | os.PathLike[str], content: bytes) -> None:
    """Replaces the file at `path` in one step, so that a failure leaves the old one whole."""
    target = Path(path).resolve()
    if target.exists() and not (target.is_file() or target.is_dir()):
        raise ValueError(f"{path} is a device or a pipe. Give the path of an ordinary file.")
    temporary = target.with_name(f".jrbm-{secrets.token_hex(8)}.tmp")
    try:
        with temporary.open("xb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        if target.is_file():
            shutil.copymode(target, temporary)
        os.replace(temporary, target)
    except OSError as error:
        # Name the caller's file, not the temporary one.
        raise type(error)(error.errno, error.strerror or str(error), os.fspath(path)) from error
    finally:
        if temporary.exists():
            temporary.unlink()


def save(path: str | os.PathLike[str], params: RBM) -> None:
    """Writes a model as a safetensors file, atomically. Each array keeps its dtype.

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
    tensors = {name: np.ascontiguousarray(getattr(params, name)) for name in FIELDS}
    write_atomically(path, safetensors.numpy.save(tensors, {_VERSION_KEY: str(FORMAT_VERSION)}))


def load(path: str | os.PathLike[str]) -> RBM:
    """Reads a model from `save`, or any safetensors file with the three fields of `RBM`.

    As elsewhere in JAX, float64 arrays become float32 unless 64-bit mode is on.

    Raises:
        OSError: The file cannot be opened.
        ValueError: It is damaged, holds no valid model, or comes from a newer jrbm.
    """
    # For the usual OSError, with the file's name, which safetensors does not give.
    Path(path).open("rb").close()
    try:
        with safetensors.safe_open(os.fspath(path), framework="numpy") as file:
            version = (file.metadata() or {}).get(_VERSION_KEY, str(FORMAT_VERSION))
            if version != str(FORMAT_VERSION):
                raise ValueError(
                    f"it has format version {version}, but this jrbm reads version "
                    f"{FORMAT_VERSION}. Upgrade jrbm."
                )
            if missing := [name for name in FIELDS if name not in file.keys()]:  # noqa: SIM118
                raise ValueError(
                    f"it has no tensor named {' or '.join(missing)} (it holds {file.keys()[:8]}). "
                    "Build a jrbm.RBM from its arrays, and write that with jrbm.save."
                )
            params = RBM(*(file.get_tensor(name) for name in FIELDS))
        check_params(params)
    except safetensors.SafetensorError as error:
        raise ValueError(
            f"{path} is truncated, or is not a safetensors file ({error}). "
            "Copy it again, or write it with jrbm.save."
        ) from error
    except ValueError as error:
        raise ValueError(f"Cannot load {path}: {error}") from None
    return jax.tree.map(jnp.asarray, params)
