"""A run on disk, which the same call picks up again. docs/file-format.md describes the format."""

import hashlib
import json
import os
import time
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import safetensors
import safetensors.numpy

from jrbm._base import write_atomically
from jrbm._train.state import Run

_VERSION_KEY, _CALL_KEY, _OPTIMIZER = "jrbm_checkpoint_version", "jrbm_call", "optimizer_probe"
# Writing takes at most about one part in this many of the run's time.
_RUN_PER_WRITE = 10


def _is_key(leaf: Any) -> bool:
    return jnp.issubdtype(jnp.result_type(leaf), jax.dtypes.prng_key)


def _on_host(leaf: Any) -> np.ndarray:
    return np.asarray(jax.random.key_data(leaf) if _is_key(leaf) else leaf, order="C")


def _digest(tree: Any) -> str:
    total = hashlib.sha256()
    for array in map(_on_host, jax.tree.leaves(tree)):
        total.update(f"{array.dtype}{array.shape}".encode())
        total.update(array.ravel().view(np.uint8).data)
    return total.hexdigest()


class Checkpoint:
    """`arrays` and `options` tell one call from another. An optimizer shows in what it does."""

    def __init__(
        self, path: Any, arrays: dict[str, Any], options: dict[str, Any], probe: jax.Array
    ) -> None:
        if not isinstance(path, str | os.PathLike):
            raise ValueError(f"checkpoint is {path!r}, but must be the path of a file.")
        self._path, self._probe, self._due = Path(path), np.asarray(probe), 0.0
        self._call = options | {name: _digest(tree) for name, tree in arrays.items()}

    def _refuse(self, cause: str) -> ValueError:
        return ValueError(
            f"{self._path} {cause}, and was left as it is. To start anew, name another file, or "
            "delete this one."
        )

    def resume(self, run: Run) -> Run:
        """The saved run, or else `run`, which is saved at once so that a bad path fails early."""
        if not self._path.exists():
            self.save(run, force=True)
            self._due = 0.0
            return run
        self._path.open("rb").close()
        try:
            with safetensors.safe_open(self._path, framework="numpy") as file:
                metadata = file.metadata() or {}
                tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
        except safetensors.SafetensorError as error:
            raise self._refuse(f"is damaged, or is not a checkpoint ({error})") from None
        if (version := metadata.get(_VERSION_KEY)) != "1":
            newer = f"has checkpoint version {version}, which needs a newer jrbm"
            raise self._refuse("is not a checkpoint" if version is None else newer)
        call = json.loads(metadata[_CALL_KEY])
        differing = [name for name, value in self._call.items() if call.get(name) != value]
        if not differing and not np.allclose(tensors[_OPTIMIZER], self._probe, 1e-4, 0, True):
            differing = ["optimizer"]
        leaves, structure = jax.tree.flatten(run)
        saved: list[Any] = [tensors.get(str(index)) for index in range(len(leaves))]
        if not differing and [np.shape(x) for x in saved] != [_on_host(x).shape for x in leaves]:
            differing = ["kind of state"]
        if differing:
            raise self._refuse(f"belongs to a run with another {', '.join(differing)}")
        return jax.tree.unflatten(structure, map(restore, saved, leaves))

    def save(self, run: Run, *, force: bool = False) -> None:
        if not force and time.monotonic() < self._due:
            return
        started = time.monotonic()
        tensors = {str(index): _on_host(leaf) for index, leaf in enumerate(jax.tree.leaves(run))}
        metadata = {_VERSION_KEY: "1", _CALL_KEY: json.dumps(self._call)}
        write_atomically(
            self._path, safetensors.numpy.save(tensors | {_OPTIMIZER: self._probe}, metadata)
        )
        self._due = started + _RUN_PER_WRITE * (time.monotonic() - started)


def restore(saved: Any, like: Any) -> jax.Array:
    """A leaf from a file, with the type that it had. NumPy keeps a bfloat16 as bare bytes."""
    if _is_key(like):
        return saved if _is_key(saved) else jax.random.wrap_key_data(saved, dtype=like.dtype)
    if isinstance(saved, np.ndarray) and saved.dtype == f"V{like.dtype.itemsize}":
        saved = saved.view(like.dtype)
    return jnp.asarray(saved, like.dtype)
