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


def table(make):
    """Skewed, far from 0, labelled, flagged and constant columns, with holes."""
    random = np.random.default_rng(0)
    kind = random.integers(3, size=60)
    columns = {
        "mass": np.exp(kind + random.normal(0, 0.5, 60)).round(3).tolist(),
        "clock": (1.7e9 + random.integers(100, size=60)).tolist(),
        "count": random.poisson(3, 60).tolist(),
        "kind": [["elm", "oak", "=A1"][code] for code in kind],
        "wet": (kind == 1).tolist(),
        "year": [2024.0] * 60,
    }
    columns["mass"][1] = columns["kind"][2] = None
    return make(columns)


REAL_ROWS = np.array([[171.3, 0], [np.nan, 1], [160.1, 1], [182.7, np.nan]])
REAL_RUNS = {
    "default": {},
    "adam": {"optimizer": optax.adam(0.01), "sample_weight": [1, 2, 3, 4.5]},
    "prodigy": {"optimizer": optax.contrib.prodigy(), "method": "exact"},
}


def train_real(name, params=None, **options):
    params = mixed_model() if params is None else params
    options |= {"observed": ~np.isnan(REAL_ROWS), "validation": REAL_ROWS[::2], "patience": 5}
    return jrbm.fit(
        jax.random.key(0), params, REAL_ROWS, callback_every=10, **REAL_RUNS[name], **options
    )


def write_third():
    """Run at commit 740d180: a pickle of each public class, and files of real-valued columns."""
    import pandas as pd
    import polars as pl

    from jrbm.sklearn import RBMDensity

    key, model, frame = jax.random.key(0), mixed_model(), table(pd.DataFrame)
    estimators = {
        "pandas": RBMDensity(2, random_state=0, num_steps=200).fit(frame),
        "polars": RBMDensity(2, random_state=0, num_steps=200).fit(table(pl.DataFrame)),
        "estimated": RBMDensity(2, random_state=0, num_steps=20, max_units=1, num_sweeps=20_000),
    }
    estimators["estimated"].fit(DATA)
    fitted = estimators["pandas"]
    jrbm.save(FILES / "model-2-warped.safetensors", fitted.params_, schema=fitted.schema_)
    for name in REAL_RUNS:
        path = FILES / f"checkpoint-1-{name}.safetensors"
        train_real(name, num_steps=30, checkpoint=path, callback=lambda result: True)
    objects = {
        "layers": [jrbm.Binary(2), jrbm.Categorical(2, 3), jrbm.Gaussian(1, loc=[3]), model.layer],
        "model": model,
        "moments": jrbm.moments(model),
        "likeliest": jrbm.most_probable(model, k=2),
        "ais": jrbm.ais(key, model, num_chains=2, betas=[0, 1]),
        "runs": {name: train_real(name, num_steps=20) for name in ("default", "adam")},
        "methods": [train(name, num_steps=2) for name in RUNS],
        "schemas": [jrbm.Schema.infer(frame, warp=warp) for warp in (False, True)],
        "estimators": estimators,
        "scores": {
            name: estimator.score_samples(DATA if name == "estimated" else frame)
            for name, estimator in estimators.items()
        },
        "encoded": fitted.schema_.encode(frame)[0],
    }
    (FILES / "classes.pickle").write_bytes(pickle.dumps(objects))
    names = {name: getattr(jrbm, name) for name in jrbm.__all__ if name != "plot"}
    names |= {f"plot.{name}": getattr(jrbm.plot, name) for name in jrbm.plot.__all__}
    names |= {f"Schema.{n}": getattr(jrbm.Schema, n) for n in SCHEMA_METHODS}
    names |= {f"sklearn.RBMDensity.{n}": getattr(RBMDensity, n) for n in ESTIMATOR_METHODS}
    lines = [f"{json.dumps(n)}: {json.dumps(parameters(f))}" for n, f in names.items()]
    (FILES / "signatures-2.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")


SCHEMA_METHODS = ["infer", "labels", "encode", "decode", "log_jacobian"]
ESTIMATOR_METHODS = ["__init__", "fit", "score", "sample", "impute", "predict_column"]
