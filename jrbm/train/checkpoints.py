"""A run on disk, which the same call picks up again. docs/file-format.md describes the format.

A file must never resume another call's run. So beside the loop's state it holds a description of
the call: its options, a digest of each of its arrays, and a probe of what its optimizer does.
"""

import dataclasses
import functools
import hashlib
import json
import os
import time
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import safetensors
import safetensors.numpy

from jrbm.model.data import Dataset
from jrbm.model.energies import hidden_means
from jrbm.model.rbm import RBM
from jrbm.runtime.arrays import Array, key_words
from jrbm.runtime.compiling import jit
from jrbm.runtime.writing import write_atomically
from jrbm.train.centring import Centring
from jrbm.train.optimizers import DefaultOptimizer, Optimizer, default_optimizer, update_on_toy_loss
from jrbm.train.state import LoopState, OptimizerState, restore_leaf
from jrbm.train.step import FitConfig, initial_state

_VERSION = "1.2"
# Its files lack the last two fields of `LoopState`.
_SECOND_VERSION = "1.1"
# Its files also have no digest, and a shorter probe.
_FIRST_VERSION = "1"
_VERSION_KEY = "jrbm_checkpoint_version"
_CALL_KEY = "jrbm_call"
_DIGEST_KEY = "jrbm_digest"
_PROBE_KEY = "optimizer_probe"

# Losses of these sizes bring out an optimizer's clip, its epsilon and its weight decay.
_PROBE_SCALES = (1.0, 1e4, 1e-7, 0.0)
_PROBE_STEPS = 3
# Another machine rounds the probe differently, by less than this share.
_PROBE_TOLERANCE = 1e-4
# Writing takes at most about one part in this many of the run's time.
_RUN_TIME_PER_WRITE_TIME = 10


class CallArguments(NamedTuple):
    """The arguments of `fit` that identify a run, but that `FitConfig` does not keep as given.

    Attributes:
        key: The random key.
        method: The name of the method, or None.
        weight_decay: The strength of the default optimizer's penalty, or None.
        has_state: Whether the call goes on from a `state`.
    """

    key: Array
    method: str | None
    weight_decay: float | None
    has_state: bool


class _Contents(NamedTuple):
    """What a file holds: its version, the description of its call, and its arrays by name."""

    version: str
    call: dict[str, object]
    tensors: dict[str, np.ndarray]


class Checkpoint:
    """The file of one call of `fit`, whose loop begins at `start`."""

    def __init__(
        self,
        path: str | os.PathLike[str],
        config: FitConfig,
        start: LoopState,
        arguments: CallArguments,
    ) -> None:
        if not isinstance(path, str | os.PathLike):
            raise ValueError(f"checkpoint is {path!r}, but must be the path of a file.")
        self._path = Path(path)
        self._config = config
        self._start = start
        self._call = _describe_call(config, start, arguments)
        self._probed_optimizer = _optimizer_to_probe(config, start.params, arguments.weight_decay)
        self._probe = self._probe_from(start.state.optimizer)
        self._next_write_time = 0.0

    def is_due(self) -> bool:
        """Returns whether enough time has passed since the last write."""
        return time.monotonic() >= self._next_write_time

    def save(self, loop_state: LoopState) -> None:
        """Replaces the file with that point of the run. A kill leaves the old file or the new."""
        started = time.monotonic()
        leaves = jax.tree.leaves(loop_state)
        tensors = {str(index): _as_saved(leaf) for index, leaf in enumerate(leaves)}
        tensors[_PROBE_KEY] = self._probe
        call_text = json.dumps(self._call)
        metadata = {
            _VERSION_KEY: _VERSION,
            _CALL_KEY: call_text,
            _DIGEST_KEY: _digest_of_file(call_text, tensors),
        }
        write_atomically(self._path, safetensors.numpy.save(tensors, metadata))
        self._next_write_time = started + _RUN_TIME_PER_WRITE_TIME * (time.monotonic() - started)

    def load(self) -> LoopState | None:
        """Returns the saved point of the run, or None if there is no file yet.

        If the file is of an earlier version, its `lag` is 0 and its `verdicts` are None.

        Raises:
            ValueError: The file is damaged, or belongs to another call.
        """
        if not self._path.exists():
            return None
        contents = self._read()
        differing = [name for name, value in self._call.items() if contents.call.get(name) != value]
        if differing:
            raise self._refusal(f"belongs to a run with another {', '.join(differing)}")
        if not self._has_same_optimizer(contents):
            raise self._refusal("belongs to a run with another optimizer")

        if contents.version == _VERSION:
            return self._restore(contents, like=self._start)
        saved = self._restore(contents, like=self._start._replace(lag=None, verdicts=None))
        return saved._replace(lag=jax.tree.map(np.zeros_like, self._start.lag))

    def _restore(self, contents: _Contents, like: LoopState) -> LoopState:
        start_leaves, structure = jax.tree.flatten(like)
        leaves = []
        for index, start_leaf in enumerate(start_leaves):
            saved = contents.tensors.get(str(index))
            if saved is None or saved.shape != np.shape(key_words(start_leaf)):
                raise self._refusal("belongs to a run with another kind of state")
            leaves.append(restore_leaf(saved, start_leaf))
        return jax.tree.unflatten(structure, leaves)

    def _read(self) -> _Contents:
        # This raises the usual error for a folder or a forbidden file, where safetensors would not.
        self._path.open("rb").close()
        try:
            with safetensors.safe_open(self._path, framework="numpy") as file:
                metadata = file.metadata() or {}
                names = file.keys()
                tensors = {name: file.get_tensor(name) for name in names}
        except (safetensors.SafetensorError, TypeError) as error:
            raise self._refusal(f"is damaged, or is not a checkpoint ({error})") from None

        version = metadata.get(_VERSION_KEY)
        if version is None:
            raise self._refusal("is damaged, or is not a checkpoint")
        if version not in (_VERSION, _SECOND_VERSION, _FIRST_VERSION):
            raise self._refusal(
                f"has checkpoint version {version}, so it is damaged or needs a newer jrbm"
            )

        damaged = self._refusal("is damaged: its contents are not those that were written")
        call_text = metadata.get(_CALL_KEY, "")
        has_digest = version != _FIRST_VERSION
        if has_digest and metadata.get(_DIGEST_KEY) != _digest_of_file(call_text, tensors):
            raise damaged
        try:
            call = json.loads(call_text)
        except ValueError:
            raise damaged from None
        if not isinstance(call, dict) or _PROBE_KEY not in tensors:
            raise damaged
        return _Contents(version, call, tensors)

    def _has_same_optimizer(self, contents: _Contents) -> bool:
        saved = contents.tensors[_PROBE_KEY].ravel()
        if contents.version != _FIRST_VERSION:
            return _is_same_probe(saved, self._probe.ravel())

        # The first version probed only the first scale of loss.
        if _is_same_probe(saved, self._probe[0].ravel()):
            return True
        if not self._config.optimizer.holds_model:
            return False
        # It also gave such an optimizer a centred copy of the model to start from.
        params = self._start.params
        state = initial_state(self._config, self._start.state.seed, params)
        state = dataclasses.replace(state, hidden_offset=hidden_means(params, state.visible_offset))
        centred = Centring.of(state, is_on=self._config.center).to_centred(params)
        centred_probe = self._probe_from(self._config.optimizer.init(centred))
        return _is_same_probe(saved, centred_probe[0].ravel())

    def _probe_from(self, state: OptimizerState) -> np.ndarray:
        """Probes the optimizer as it would be at the start, the middle and the end of the call."""
        num_steps = self._config.num_steps
        step_counts = np.array([0, num_steps // 2, num_steps], np.int32)
        norms = _probe(self._probed_optimizer, self._start.params, state, step_counts)
        return np.asarray(norms)

    def _refusal(self, cause: str) -> ValueError:
        return ValueError(
            f"{self._path} {cause}, and was left as it is. To start anew, name another file, or "
            "delete this one."
        )


def _describe_call(
    config: FitConfig, start: LoopState, arguments: CallArguments
) -> dict[str, object]:
    """Returns the call's options and the digests of its arrays. The names are a saved format."""
    params = start.params
    validation = config.validation
    options: dict[str, object] = {
        "method": arguments.method,
        "patience": None if validation is None else validation.patience,
        "weight_decay": arguments.weight_decay,
        "num_steps": config.num_steps,
        "callback_every": config.steps_per_entry,
        "layer": repr(params.layer),
        "hidden": None if params.hidden is None else repr(params.hidden),
        "batch_size": config.batching.size,
        "num_chains": config.method.num_chains,
        "gibbs_steps": config.method.gibbs_steps,
    }
    if not config.optimizer.holds_model:
        options["center"] = config.center

    # Two words that tell this run's random numbers from another's.
    if arguments.has_state:
        randomness = start.state.seed
    else:
        randomness = jax.random.bits(arguments.key, (2,), np.uint32)
    arrays = {
        "key": arguments.key,
        "state": (start.state.step, randomness),
        "params": params,
        "data": _given_arrays(config.data),
        "connections": params.connections,
        "validation": None if validation is None else _given_arrays(validation.data),
    }
    return options | {name: _digest_of_tree(tree) for name, tree in arrays.items()}


def _given_arrays(data: Dataset) -> tuple[object, ...]:
    """Returns the rows, their weights and their mask. All else in a dataset follows from those."""
    return data.rows, data.shares, data.observed


def _as_saved(leaf: Array) -> np.ndarray:
    """Returns a leaf as a C-ordered NumPy array, in the dtype that a device would hold it in."""
    array = np.asarray(key_words(leaf))
    return np.asarray(array, jax.dtypes.canonicalize_dtype(array.dtype), order="C")


def _digest_of_tree(tree: object) -> str:
    digest = hashlib.sha256()
    for leaf in jax.tree.leaves(tree):
        array = _as_saved(leaf)
        digest.update(f"{array.dtype}{array.shape}".encode())
        digest.update(array.ravel().view(np.uint8).data)
    return digest.hexdigest()


def _digest_of_file(call_text: str, tensors: Mapping[str, np.ndarray]) -> str:
    digest = hashlib.sha256(call_text.encode())
    for name, array in sorted(tensors.items()):
        digest.update(f"{name}{array.dtype}{array.shape}".encode())
        digest.update(array.tobytes())
    return digest.hexdigest()


def _optimizer_to_probe(config: FitConfig, params: RBM, weight_decay: float | None) -> Optimizer:
    """Files know the default optimizer by its settings for a small model, at any size."""
    if not isinstance(config.optimizer, DefaultOptimizer):
        return config.optimizer
    return default_optimizer(
        params,
        weight_decay,
        has_chains=config.method.has_chains,
        is_noisy=config.optimizer.is_averaged,
        is_early=False,
    )


@functools.partial(jit, level=0)
def _probe(optimizer: Optimizer, params: RBM, state: OptimizerState, step_counts: Array) -> Array:
    """Measures an optimizer's steps on a made-up loss, by which another process can recognise it.

    It takes a few steps from `state` for each scale of the loss, and with the state's counters
    moved on by each of the `step_counts`, which brings out a schedule. Returns the norm of each
    update, shaped `(scales, step counts, steps)`.
    """
    import optax

    def update_norms(case: tuple[Array, Array]) -> Array:
        scale, step_count = case

        def move_on(leaf: Array) -> Array:
            is_counter = leaf.dtype == step_count.dtype and leaf.ndim == 0
            return leaf + step_count if is_counter else leaf

        def take_step(
            carry: tuple[RBM, OptimizerState], _: None
        ) -> tuple[tuple[RBM, OptimizerState], Array]:
            point, state = carry
            updates, state = update_on_toy_loss(optimizer, point, state, scale)
            updates = optax.tree.cast_like(updates, point)
            return (optax.apply_updates(point, updates), state), optax.tree.norm(updates)

        start = (optax.tree.ones_like(params), jax.tree.map(move_on, state))
        _, norms = jax.lax.scan(take_step, start, length=_PROBE_STEPS)
        return norms

    scales = np.array(_PROBE_SCALES, params.weights.dtype)
    cases = (np.repeat(scales, len(step_counts)), jnp.tile(step_counts, len(scales)))
    return jax.lax.map(update_norms, cases).reshape(len(scales), len(step_counts), _PROBE_STEPS)


def _is_same_probe(saved: np.ndarray, probe: np.ndarray) -> bool:
    if saved.shape != probe.shape:
        return False
    return np.allclose(saved, probe, rtol=_PROBE_TOLERANCE, atol=0, equal_nan=True)
