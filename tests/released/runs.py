"""The model and runs that `files/` holds.

Each `write` function is the record of how some files were made, and is spelled as that release took
it. The first was run at commit 1135337. No file may be written again: a later format adds its own.
"""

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


RING = np.subtract.outer(np.arange(8), np.arange(8)) % 8 < 3
RING_ROWS = (np.random.default_rng(0).random((20, 8)) < 0.4).astype(np.uint8)
LATER_RUNS = {
    "default": {},
    "adam": {"optimizer": optax.adam(0.01), "method": "tempered", "num_chains": 4},
}


def rectified_model():
    """Every kind of leaf that version 3 of the model file added."""
    visible = jrbm.Mixed(jrbm.Binary(1), jrbm.Categorical(1, 2))
    hidden = jrbm.DoubleRectified(2, log_curvature=[[0.1, -0.2], [0.3, 0]], threshold=[0.5, -0.25])
    return jrbm.RBM(*FIELDS, visible, hidden)


def sheared_model():
    gaussian = jrbm.Gaussian(2, loc=[170, 60], log_scale=[2, 1], shear=[[0, 0], [-0.5, 0]])
    return jrbm.RBM(*FIELDS, jrbm.Mixed(gaussian, jrbm.Binary(1)))


def ring_model():
    """It has weights outside `RING` too."""
    weights = np.random.default_rng(1).normal(0, 0.3, (8, 8)).astype(np.float32)
    return jrbm.RBM(weights, np.zeros(8, np.float32), np.zeros(8, np.float32))


def bounded_table(make):
    """A column with each kind of support: bounds, whole numbers, a spike and a few values."""
    random = np.random.default_rng(0)
    kind = random.integers(3, size=200)
    part = random.lognormal(-1.2 + 0.1 * kind, 0.4).clip(max=0.97)
    columns = {
        "part": part.tolist(),
        "whole": (3 * part * random.lognormal(0, 0.1, 200)).tolist(),
        "count": random.poisson(20 + 10 * kind).tolist(),
        "rain": np.where(random.random(200) < 0.4, 0, random.exponential(3, 200)).tolist(),
        "doors": (2.0 + kind).tolist(),
        "depth": random.standard_t(2, 200).tolist(),
        "kind": [["elm", "oak", "=A1"][code] for code in kind],
    }
    columns["part"][1] = columns["kind"][2] = None
    return make(columns)


def train_ring(params, **options):
    options |= {"validation": RING_ROWS[:5], "patience": 5, "callback_every": 10}
    return jrbm.fit(jax.random.key(0), params, RING_ROWS, **options)


def write_fourth():
    """Run at commit 11a3fba: model file 3, schemas with supports, checkpoint 1.1 and pickles."""
    import pandas as pd
    import polars as pl

    from jrbm.sklearn import RBMDensity

    key = jax.random.key(0)
    frame = bounded_table(pd.DataFrame)
    jrbm.save(FILES / "model-3-rectified.safetensors", rectified_model())
    jrbm.save(FILES / "model-3-sheared.safetensors", sheared_model())
    estimators = {
        "pandas": RBMDensity(2, random_state=0, num_steps=200).fit(frame),
        "polars": RBMDensity(2, random_state=0, num_steps=200).fit(bounded_table(pl.DataFrame)),
        "array": RBMDensity(2, random_state=0, num_steps=200, handle_unknown="missing"),
    }
    numbers = frame.drop(columns="kind").to_numpy()
    estimators["array"].fit(numbers)
    fitted = estimators["pandas"]
    jrbm.save(FILES / "model-3-supports.safetensors", fitted.params_, schema=fitted.schema_)

    def stop(result):
        return True

    for name, options in LATER_RUNS.items():
        path = FILES / f"checkpoint-1.1-{name}.safetensors"
        train_ring(ring_model(), num_steps=30, checkpoint=path, callback=stop, **options)
    path = FILES / "checkpoint-1.1-connections.safetensors"
    train_ring(ring_model(), num_steps=30, checkpoint=path, callback=stop, connections=RING)
    path = FILES / "checkpoint-1.1-real.safetensors"
    train_real("default", num_steps=30, checkpoint=path, callback=stop)

    runs = {name: train_ring(ring_model(), num_steps=20, **x) for name, x in LATER_RUNS.items()}
    runs["connections"] = train_ring(ring_model(), num_steps=20, connections=RING)
    for name, run in runs.items():
        np.savez(FILES / f"run-ring-{name}.npz", *jax.tree.leaves((run.params, run.state)))
    models = [rectified_model(), sheared_model()]
    objects = {
        "layers": [jrbm.Rectified(2), models[0].hidden, models[1].visible],
        "models": models,
        "moments": jrbm.moments(models[0]),
        "likeliest": jrbm.most_probable(models[1], k=2),
        "ais": jrbm.ais(key, models[0], num_chains=2, betas=[0, 1]),
        "estimate": jrbm.estimate_log_partition(key, ring_model(), num_sweeps=20_000),
        "runs": runs,
        "methods": [train(name, num_steps=2) for name in RUNS],
        "schemas": [jrbm.Schema.infer(frame, warp=x, support=x) for x in (False, True)],
        "estimators": estimators,
        "scores": {
            name: estimator.score_samples(numbers if name == "array" else frame)
            for name, estimator in estimators.items()
        },
    }
    (FILES / "classes-2.pickle").write_bytes(pickle.dumps(objects))


def write_fifth():
    """Model file 4, which has connections, and an estimator's file."""
    import pandas as pd

    from jrbm.sklearn import RBMDensity

    jrbm.save(FILES / "model-4-connections.safetensors", ring_model().replace(connections=RING))
    frame = bounded_table(pd.DataFrame)
    fitted = RBMDensity(2, random_state=0, num_steps=200, handle_unknown="missing").fit(frame)
    fitted.save(FILES / "model-3-estimator.safetensors")
    np.save(FILES / "model-3-estimator-scores.npy", fitted.score_samples(frame).astype(np.float32))


RING_OBSERVED = np.random.default_rng(2).random(RING_ROWS.shape) < 0.8
HOLE_RUNS = {
    "default": {},
    "pcd": {"method": "pcd", "num_chains": 6},
    "tempered": {"method": "tempered", "num_chains": 4, "optimizer": optax.adam(0.01)},
}


def train_with_holes(name, params=None, **options):
    params = ring_model() if params is None else params
    return train_ring(params, observed=RING_OBSERVED, **HOLE_RUNS[name], **options)


def wide_model():
    """Too large to sum during training, so its runs hold chains."""
    weights = np.random.default_rng(3).normal(0, 0.1, (32, 32)).astype(np.float32)
    return jrbm.RBM(weights, np.zeros(32, np.float32), np.zeros(32, np.float32))


WIDE_ROWS = np.tile(RING_ROWS, 4)


def train_wide(params, **options):
    options |= {"validation": WIDE_ROWS[:5], "patience": 5, "callback_every": 10, "num_chains": 8}
    return jrbm.fit(jax.random.key(0), params, WIDE_ROWS, **options)


def ising_models():
    import pandas as pd

    couplings = np.array([[0, 1, -0.5], [1, 0, 0.1], [-0.5, 0.1, 0]])
    names = ["c", "a", "b"]
    return {
        "dense": jrbm.ising.Ising(couplings, [0.1, 0.2, -0.3], offset=1.5),
        "edges": jrbm.ising.Ising([1, -2], [0.5, 0, 0, 0.25], edges=[(0, 1), (1, 3)]),
        "labelled": jrbm.ising.Ising(pd.DataFrame(couplings, names, names)),
    }


def complete_table():
    """It has no hole, and no column with a spike, whose number would be one."""
    import pandas as pd

    return bounded_table(pd.DataFrame).drop(columns="rain").dropna()


def labelled_qubo():
    labels = ["a", 7, ("t", 1), None]
    edges = [(0, 1), (3, 1)]
    return jrbm.ising.Ising([0.1, -2], 1 / 3, edges=edges, offset=1e-9, labels=labels, binary=True)


def write_ising():
    """Run at the commit that added version 5."""
    jrbm.save(FILES / "model-5-ising.safetensors", labelled_qubo())


def write_sixth():
    """Run at commit fbfdff2: an estimator with an estimate, runs with holes, and Ising models."""
    from jrbm.sklearn import RBMDensity

    def stop(result):
        return True

    key = jax.random.key(0)
    frame = complete_table()
    connected = mixed_model().replace(connections=np.array([[1, 0], [1, 1], [1, 1]], bool))
    jrbm.save(FILES / "model-4-mixed.safetensors", connected)
    estimator = RBMDensity(24, random_state=0, num_steps=100, max_units=12, num_sweeps=20_000)
    estimator.fit(frame)
    estimator.save(FILES / "model-3-estimator-with-estimate.safetensors")

    runs = {}
    for name in HOLE_RUNS:
        path = FILES / f"checkpoint-1.1-holes-{name}.safetensors"
        train_with_holes(name, num_steps=30, checkpoint=path, callback=stop)
        runs[name] = train_with_holes(name, num_steps=20)
    path = FILES / "checkpoint-1.1-wide.safetensors"
    train_wide(wide_model(), num_steps=30, checkpoint=path, callback=stop)
    runs["wide"] = train_wide(wide_model(), num_steps=20)
    for name, run in runs.items():
        np.savez(FILES / f"run-sixth-{name}.npz", *jax.tree.leaves((run.params, run.state)))

    models = ising_models()
    objects = {
        "connected": connected,
        "ising": models,
        "lowest": jrbm.ising.lowest(models["dense"], 2),
        "estimate": jrbm.estimate_log_partition(key, ring_model(), num_sweeps=20_000),
        "ais": jrbm.ais(key, ring_model(), num_chains=2, betas=[0, 1]),
        "runs": runs,
        "unbroken": {name: train_with_holes(name, num_steps=30).params for name in HOLE_RUNS},
        "estimator": estimator,
        "scores": estimator.score_samples(frame),
    }
    (FILES / "classes-3.pickle").write_bytes(pickle.dumps(objects))


def write_averaged():
    """Checkpoint 1.2 and a pickle, of a stopped run with an average and an estimated validation."""
    path = FILES / "checkpoint-1.2-wide.safetensors"
    stopped = train_wide(wide_model(), num_steps=30, checkpoint=path, callback=lambda _: True)
    objects = {"stopped": stopped, "unbroken": train_wide(wide_model(), num_steps=30).params}
    (FILES / "run-averaged.pickle").write_bytes(pickle.dumps(objects))
