"""The model and runs that `files/` holds.

`write` was run at commit 1135337. No file may be written again: a later format adds its own.
"""

import inspect
import json
import pickle
from pathlib import Path

import jax
import numpy as np
import optax

import jrbm

FILES = Path(__file__).parent / "files"
FIELDS = [[1, -2], [0.5, 3], [0, 1]], [0.5, -1, 0], [-0.5, 0.25]
DATA = np.array([[1, 1, 0], [0, 0, 1], [1, 1, 1]], np.uint8)
RUNS = {
    "default": {},
    "cd": {"method": "cd", "optimizer": optax.adam(0.01)},
    "tempered": {"method": "tempered", "num_chains": 4, "observed": np.eye(3) == 0},
    "exact": {"method": "exact", "batch_size": None},
}


def train(name, params=None, **options):
    params = jrbm.RBM(*FIELDS) if params is None else params
    return jrbm.fit(jax.random.key(0), params, DATA, **RUNS[name], **options)


def parameters(function):
    """Each parameter's name, kind and default."""
    listed = inspect.signature(function).parameters.values()
    return [[each.name, each.kind.name, repr(each.default)] for each in listed]


def write():
    model, key = jrbm.RBM(*FIELDS), jax.random.key(0)
    jrbm.save(FILES / "model-1.safetensors", model)
    (FILES / "model.pickle").write_bytes(pickle.dumps(model))
    results = {name: train(name, num_steps=20) for name in RUNS}
    for name, result in results.items():
        np.savez(FILES / f"run-{name}.npz", *jax.tree.leaves((result.params, result.state)))
    results |= {
        "exact, resumed": train(
            "exact", results["exact"].params, state=results["exact"].state, num_steps=20
        ),
        "moments": jrbm.moments(model),
        "ais": jrbm.ais(key, model, num_chains=2, betas=[0, 1]),
        "estimate": jrbm.estimate_log_partition(key, model, num_sweeps=20_000),
    }
    (FILES / "results.pickle").write_bytes(pickle.dumps(results))
    names = {name: getattr(jrbm, name) for name in jrbm.__all__ if name != "plot"}
    names |= {f"plot.{name}": getattr(jrbm.plot, name) for name in jrbm.plot.__all__}
    lines = [f"{json.dumps(n)}: {json.dumps(parameters(f))}" for n, f in names.items()]
    (FILES / "signatures.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")


def mixed_model():
    gaussian = jrbm.Gaussian(1, loc=[170], log_scale=[2])
    return jrbm.RBM(*FIELDS, jrbm.Mixed(gaussian, jrbm.Categorical(1, 2)))


def checkpointed(path, **options):
    model = jrbm.RBM(*(np.float32(field) for field in FIELDS))
    options |= {"validation": DATA[:2], "patience": 5, "callback_every": 10, "checkpoint": path}
    return jrbm.fit(jax.random.key(0), model, DATA, num_steps=30, **options)


def write_second():
    """The formats that came with layers and checkpoints."""
    jrbm.save(FILES / "model-2.safetensors", mixed_model())
    checkpointed(FILES / "checkpoint-1.safetensors", callback=lambda result: True)
