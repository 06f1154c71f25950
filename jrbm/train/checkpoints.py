"""A run on disk, which the same call picks up again. docs/file-format.md describes the format."""

import contextlib
import dataclasses
import hashlib
import json
import os
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np
import safetensors
import safetensors.numpy

from jrbm.runtime import xp
from jrbm.runtime.arrays import Array, is_key, key_words
from jrbm.runtime.writing import write_atomically
from jrbm.train.optimizers import probe
from jrbm.train.state import Run
from jrbm.train.update import Setting, first_state

_VERSION_KEY, _CALL_KEY, _DIGEST_KEY = "jrbm_checkpoint_version", "jrbm_call", "jrbm_digest"
_VERSION, _FIRST_VERSION, _OPTIMIZER = "1.1", "1", "optimizer_probe"
# Writing takes at most about one part in this many of the run's time.
_RUN_PER_WRITE = 10


def _on_host(leaf: Any) -> np.ndarray:
    """As a device would hold it."""
    array = np.asarray(key_words(leaf))
    return np.asarray(array, jax.dtypes.canonicalize_dtype(array.dtype), order="C")


def _digest(tree: Any) -> str:
    total = hashlib.sha256()
    for array in map(_on_host, jax.tree.leaves(tree)):
        total.update(f"{array.dtype}{array.shape}".encode())
        total.update(array.ravel().view(np.uint8).data)
    return total.hexdigest()


def _digest_of_file(tensors: dict[str, np.ndarray], call: str) -> str:
    total = hashlib.sha256(call.encode())
    for name, array in sorted(tensors.items()):
        total.update(f"{name}{array.dtype}{array.shape}".encode() + array.tobytes())
    return total.hexdigest()


class Checkpoint:
    """Arrays and options tell one call from another. An optimizer shows in what it does."""

    def __init__(
        self, path: Any, setting: Setting, run: Run, arrays: dict[str, Any], options: dict[str, Any]
    ) -> None:
        if not isinstance(path, str | os.PathLike):
            raise ValueError(f"checkpoint is {path!r}, but must be the path of a file.")
        recipe, data, connections, validation, every, last_step = setting
        params, count = run.params, int(last_step - run.state.step)
        arrays = arrays | {"params": params, "data": data[:3], "connections": connections}
        arrays["validation"] = validation and validation.data[:3]
        options = options | {
            "num_steps": count,
            "callback_every": every,
            "layer": repr(params.layer),
        }
        options["hidden"] = params.hidden and repr(params.hidden)
        names = ["batch_size", "num_chains", "gibbs_steps"] + ["center"] * (
            not recipe.optimizer.holds_model
        )
        options |= {name: getattr(recipe, name) for name in names}
        self._setting, self._counts = setting, np.array([0, count // 2, count], np.int32)
        self._probe = np.asarray(probe(recipe.optimizer, params, run.state.optimizer, self._counts))
        self._call = options | {name: _digest(tree) for name, tree in arrays.items()}
        self._path, self._due = Path(path), 0.0

    def _refuse(self, cause: str) -> ValueError:
        return ValueError(
            f"{self._path} {cause}, and was left as it is. To start anew, name another file, or "
            "delete this one."
        )

    def _probes(self, run: Run) -> Iterator[np.ndarray]:
        yield self._probe
        recipe, data = self._setting[:2]
        if recipe.optimizer.holds_model:  # In version 1, its copy of the model may be centred.
            own = dataclasses.replace(recipe.optimizer, holds_model=False)
            recipe = dataclasses.replace(recipe, optimizer=own)
            state = first_state(recipe, run.state.seed, run.params, data)
            yield np.asarray(probe(own, run.params, state.optimizer, self._counts))

    def resume(self, run: Run) -> Run:
        """The saved run, or else `run`."""
        if not self._path.exists():
            return run
        tensors, call = self._read()
        differing = [name for name, value in self._call.items() if call.get(name) != value]
        # Version 1 probed one scale of loss.
        found = tensors[_OPTIMIZER].ravel()
        matches = (
            np.allclose(found, x.ravel()[: found.size], 1e-4, 0, True) for x in self._probes(run)
        )
        if not differing and not any(matches):
            differing = ["optimizer"]
        leaves, structure = jax.tree.flatten(run)
        saved: list[Any] = [tensors.get(str(index)) for index in range(len(leaves))]
        if not differing and [np.shape(x) for x in saved] != [_on_host(x).shape for x in leaves]:
            differing = ["kind of state"]
        if differing:
            raise self._refuse(f"belongs to a run with another {', '.join(differing)}")
        return jax.tree.unflatten(structure, map(restore, saved, leaves))

    def _read(self) -> tuple[dict[str, np.ndarray], dict[str, Any]]:
        self._path.open("rb").close()
        try:
            with safetensors.safe_open(self._path, framework="numpy") as file:
                metadata = file.metadata() or {}
                tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
        except (safetensors.SafetensorError, TypeError) as error:
            raise self._refuse(f"is damaged, or is not a checkpoint ({error})") from None
        if (version := metadata.get(_VERSION_KEY)) not in (_VERSION, _FIRST_VERSION):
            newer = f"has checkpoint version {version}, so it is damaged or needs a newer jrbm"
            raise self._refuse("is damaged, or is not a checkpoint" if version is None else newer)
        text, call = metadata.get(_CALL_KEY, ""), None
        with contextlib.suppress(ValueError):
            call = json.loads(text)
        is_whole = version == _FIRST_VERSION or metadata.get(_DIGEST_KEY) == _digest_of_file(
            tensors, text
        )
        if not (is_whole and isinstance(call, dict) and _OPTIMIZER in tensors):
            raise self._refuse("is damaged: its contents are not those that were written")
        return tensors, call

    def is_due(self) -> bool:
        return time.monotonic() >= self._due

    def save(self, run: Run) -> None:
        started = time.monotonic()
        tensors = {str(index): _on_host(leaf) for index, leaf in enumerate(jax.tree.leaves(run))}
        tensors[_OPTIMIZER], call = self._probe, json.dumps(self._call)
        metadata = {
            _VERSION_KEY: _VERSION,
            _CALL_KEY: call,
            _DIGEST_KEY: _digest_of_file(tensors, call),
        }
        write_atomically(self._path, safetensors.numpy.save(tensors, metadata))
        self._due = started + _RUN_PER_WRITE * (time.monotonic() - started)


def restore(saved: Any, like: Any) -> Array:
    """A leaf from a file, with the type that it had. NumPy keeps a bfloat16 as bare bytes."""
    if is_key(like):
        return (
            saved
            if is_key(saved)
            else jax.random.wrap_key_data(saved, impl=jax.random.key_impl(like))
        )
    if isinstance(saved, np.ndarray) and saved.dtype == f"V{like.dtype.itemsize}":
        saved = saved.view(like.dtype)
    return xp.asarray(saved, like.dtype)
