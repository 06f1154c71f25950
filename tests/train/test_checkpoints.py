"""A checkpoint resumes its own run and no other, and so does all that a release has saved."""

import hashlib
import os
import pickle
from functools import partial

import chex
import jax
import numpy as np
import optax
import pytest
from safetensors import safe_open
from safetensors.numpy import load_file, save_file

import jrbm
from tests.oracle import assert_close
from tests.released import runs
from tests.train.shared import HELD_OUT, START, fit_few_rows

pytestmark = pytest.mark.slow
SGD = optax.sgd(0.1)
call = partial(fit_few_rows, num_steps=90, method="cd", validation=HELD_OUT, max_units=0)


def test_the_same_call_goes_on_after_a_kill(tmp_path):
    path = tmp_path / "run.safetensors"
    copies = []
    seen = []
    whole = call(checkpoint=path, callback=lambda _: copies.append(path.read_bytes()))
    # A kill leaves the file as it stood at some moment of the run.
    path.write_bytes(copies[0])
    resumed = call(checkpoint=path, callback=lambda result: seen.append(int(result.step)))
    assert seen == [40, 60, 80]
    chex.assert_trees_all_equal(resumed, whole, call(), call(checkpoint=path))
    assert list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"num_steps": 91}, "num_steps"),
        ({"validation": HELD_OUT[::-1]}, "validation"),
        ({"sample_weight": np.arange(12)}, "data"),
        ({"optimizer": optax.sgd(0.2)}, "optimizer"),
    ],
)
def test_another_runs_file_is_refused(change, cause, tmp_path):
    options = {"checkpoint": tmp_path / "run", "optimizer": SGD}
    call(**options)
    before = options["checkpoint"].read_bytes()
    with pytest.raises(ValueError, match=f"another {cause}.*delete"):
        call(**options | change)
    assert options["checkpoint"].read_bytes() == before


def test_a_slight_weight_decay_is_another_optimizer(tmp_path):
    call(checkpoint=tmp_path / "run", optimizer=optax.adam(0.01))
    with pytest.raises(ValueError, match="another optimizer"):
        call(checkpoint=tmp_path / "run", optimizer=optax.adamw(0.01, weight_decay=1e-5))


def test_any_flipped_bit_is_refused_by_name(tmp_path):
    path = tmp_path / "run"
    call(checkpoint=path)
    whole = path.read_bytes()
    keys = [whole.index(word) + 6 for word in (b"jrbm_call", b"jrbm_check", b"jrbm_digest")]
    for place in [*keys, whole.index(b"num_steps"), *range(len(whole) - 1, 0, -997)]:
        damaged = bytearray(whole)
        damaged[place] ^= 1
        path.write_bytes(damaged)
        with pytest.raises(ValueError, match=r"run .*damaged"):
            call(checkpoint=path)
        assert path.read_bytes() == damaged


@pytest.mark.parametrize("is_brief", [True, False])
def test_a_file_that_is_held(is_brief, tmp_path, monkeypatch):
    replace = os.replace
    calls = []

    def held(*paths):
        calls.append(paths)
        if len(calls) == 2 or (len(calls) > 2 and not is_brief):
            raise PermissionError(13, "The file is in use")
        replace(*paths)

    monkeypatch.setattr(os, "replace", held)
    if is_brief:
        assert call(checkpoint=tmp_path / "run").step == 90
    else:
        with pytest.raises(PermissionError) as caught:
            call(checkpoint=tmp_path / "run")
        assert caught.value.result.step > 0
    assert len(calls) > 2
    assert [path.name for path in tmp_path.iterdir()] == ["run"]


def test_files_that_are_no_checkpoint_of_this_release(tmp_path):
    path = tmp_path / "run"
    call(checkpoint=path)
    save_file(load_file(path), path, {"jrbm_checkpoint_version": "2"})
    with pytest.raises(ValueError, match="newer jrbm"):
        call(checkpoint=path)
    jrbm.save(path, START)
    with pytest.raises(ValueError, match="not a checkpoint"):
        call(checkpoint=path)
    path.write_text("notes")
    with pytest.raises(ValueError, match="damaged"):
        call(checkpoint=path)
    with pytest.raises(FileNotFoundError):
        call(checkpoint=tmp_path / "absent" / "run", callback=pytest.fail)


def ring_run(name):
    """The model and the options of a saved run on the ring's rows."""
    if name == "connections":
        return runs.ring_model().replace(connections=runs.RING), {}
    return runs.ring_model(), runs.LATER_RUNS[name]


def copy_of(name, folder):
    path = folder / "run"
    path.write_bytes((runs.FILES / f"checkpoint-1.1-{name}.safetensors").read_bytes())
    return path


@pytest.fixture(scope="module")
def pickled():
    return pickle.loads((runs.FILES / "classes-2.pickle").read_bytes())


@pytest.mark.parametrize("name", ["default", "adam", "connections", "real"])
def test_a_version_1_1_file_resumes(name, tmp_path):
    path = copy_of(name, tmp_path)
    seen = []
    options = {"num_steps": 30, "checkpoint": path, "callback": seen.append}
    if name == "real":
        result = runs.train_real("default", **options)
    else:
        model, own_options = ring_run(name)
        result = runs.train_ring(model, **options, **own_options)
    assert [so_far.step for so_far in seen] == [20, 30]
    assert np.isfinite(result.history.validation).all()
    if name == "connections":
        np.testing.assert_array_equal(result.params.weights != 0, runs.RING)
        np.testing.assert_array_equal(result.best_params.connections, runs.RING)


@pytest.mark.parametrize("connections", [None, runs.RING.T])
def test_a_file_is_refused_for_other_connections(connections, tmp_path):
    model = runs.ring_model().replace(connections=connections)
    with pytest.raises(ValueError, match=r"another .*connections"):
        runs.train_ring(model, num_steps=30, checkpoint=copy_of("connections", tmp_path))


def test_a_version_1_1_file_must_hold_the_whole_probe(tmp_path):
    """Only a version 1 file may match the optimizer in the first part of its probe alone."""
    path = tmp_path / "run"
    call(checkpoint=path, num_steps=0)
    with safe_open(path, "numpy") as file:
        description = file.metadata()["jrbm_call"]
    tensors = load_file(path)
    tensors["optimizer_probe"] = tensors["optimizer_probe"][0]
    digest = hashlib.sha256(description.encode())
    for name, array in sorted(tensors.items()):
        digest.update(f"{name}{array.dtype}{array.shape}".encode() + array.tobytes())
    metadata = {"jrbm_call": description, "jrbm_digest": digest.hexdigest()}

    save_file(tensors, path, metadata | {"jrbm_checkpoint_version": "1.1"})
    with pytest.raises(ValueError, match="another optimizer"):
        call(checkpoint=path, num_steps=0)
    save_file(tensors, path, metadata | {"jrbm_checkpoint_version": "1"})
    assert call(checkpoint=path, num_steps=0).step == 0


@pytest.mark.parametrize("name", ["default", "adam", "connections"])
def test_saved_leaves_and_pickled_runs_resume(name, pickled):
    model, options = ring_run(name)
    blank = runs.train_ring(model, num_steps=0, **options)
    with np.load(runs.FILES / f"run-ring-{name}.npz") as file:
        params, state = jax.tree.structure((blank.params, blank.state)).unflatten(file.values())
    from_leaves = runs.train_ring(params, state=state, num_steps=10, **options)
    assert from_leaves.step == 30

    # The pickle holds the same arrays by name, in models that had no field for connections.
    run = pickled["runs"][name]
    params = run.params.replace(connections=model.connections)
    from_pickle = runs.train_ring(params, state=run.state, num_steps=10, **options)
    chex.assert_trees_all_equal(from_pickle, from_leaves)
    # The best score so far is known again, and so is not lost.
    assert_close(
        from_pickle.state.watch.scores[0],
        max(*run.history.validation, *from_pickle.history.validation),
    )


def test_pickled_histories_keep_their_figures(pickled):
    histories = [run.history for run in pickled["methods"]]
    assert [type(history) for history in histories] == [jrbm.History] * 4
    assert [history.flip_rate is not None for history in histories] == [True, True, True, False]
    assert [history.swap_rate is not None for history in histories] == [False, False, True, False]
    assert [history.log_likelihood is not None for history in histories] == [
        True,
        False,
        False,
        True,
    ]
    assert [len(jax.tree.leaves(history)) for history in histories] == [5, 4, 5, 4]
