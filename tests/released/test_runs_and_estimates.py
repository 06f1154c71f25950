"""Files that held training rows keep opening and resuming, and are written again without them."""

import pickle

import chex
import jax
import numpy as np
import pytest
from safetensors.numpy import load_file

from jrbm.sklearn import RBMDensity
from tests.oracle import assert_close
from tests.released import runs

pytestmark = pytest.mark.slow
NAMES = [*runs.HOLE_RUNS, "wide"]
ESTIMATOR_FILE = runs.FILES / "model-3-estimator-with-estimate.safetensors"


@pytest.fixture(scope="module")
def pickled():
    return pickle.loads((runs.FILES / "classes-3.pickle").read_bytes())


def train(name, params=None, **options):
    if name == "wide":
        return runs.train_wide(runs.wide_model() if params is None else params, **options)
    return runs.train_with_holes(name, params, **options)


@pytest.mark.parametrize("name", NAMES)
def test_a_checkpoint_ends_where_its_unbroken_run_did(name, pickled, tmp_path):
    path = tmp_path / "run"
    stem = name if name == "wide" else f"holes-{name}"
    path.write_bytes((runs.FILES / f"checkpoint-1.1-{stem}.safetensors").read_bytes())
    seen = []
    result = train(name, num_steps=30, checkpoint=path, callback=seen.append)
    assert [so_far.step for so_far in seen] == [20, 30]
    # The machine that wrote the file rounded its steps in another way.
    chex.assert_trees_all_close(result.params, train(name, num_steps=30).params, atol=1e-3)
    if name != "wide":
        chex.assert_trees_all_close(result.params, pickled["unbroken"][name], atol=1e-3)
        (guesses,) = (array for array in load_file(path).values() if array.shape == (20, 8))
        assert guesses[~runs.RING_OBSERVED].any()
        assert not guesses[runs.RING_OBSERVED].any()


@pytest.mark.parametrize("name", NAMES)
def test_saved_leaves_and_pickled_runs_resume(name, pickled):
    blank = train(name, num_steps=0)
    with np.load(runs.FILES / f"run-sixth-{name}.npz") as file:
        params, state = jax.tree.structure((blank.params, blank.state)).unflatten(file.values())
    run = pickled["runs"][name]
    chex.assert_trees_all_equal((params, state), (run.params, run.state))
    from_leaves = train(name, params, state=state, num_steps=10)
    assert from_leaves.step == 30

    # A call of no steps takes the known cells out, and changes nothing that the run needs.
    cleaned = train(name, run.params, state=run.state, num_steps=0)
    chex.assert_trees_all_equal(train(name, params, state=cleaned.state, num_steps=10), from_leaves)
    if name != "wide":
        assert run.state.guesses[runs.RING_OBSERVED].any()
        expected = np.asarray(run.state.guesses) & ~runs.RING_OBSERVED
        np.testing.assert_array_equal(cleaned.state.guesses, expected)


@pytest.mark.filterwarnings("ignore:These scores rest on an unreliable estimate")
@pytest.mark.parametrize("source", ["file", "pickle"])
def test_an_estimator_answers_as_it_did_and_sheds_its_chains(source, pickled, tmp_path):
    model = RBMDensity.load(ESTIMATOR_FILE) if source == "file" else pickled["estimator"]
    frame = runs.complete_table()
    assert_close(model.score_samples(frame), pickled["scores"], 1e-4)
    assert np.isfinite(model.score_samples(model.sample(3))).all()

    model.save(tmp_path / "again")
    assert_close(RBMDensity.load(tmp_path / "again").score_samples(frame), pickled["scores"], 1e-4)
    chain = load_file(ESTIMATOR_FILE)["estimator_chains"][0].tobytes()
    assert chain in (runs.FILES / "classes-3.pickle").read_bytes()
    assert chain not in (tmp_path / "again").read_bytes()
    assert chain not in pickle.dumps(model)


def test_an_averaged_run_resumes_from_its_checkpoint_and_its_pickle(tmp_path):
    stored = pickle.loads((runs.FILES / "run-averaged.pickle").read_bytes())
    stopped = stored["stopped"]
    assert stopped.history.validation_steps.tolist() == [10]
    path = tmp_path / "run"
    path.write_bytes((runs.FILES / "checkpoint-1.2-wide.safetensors").read_bytes())
    seen = []
    from_file = train("wide", num_steps=30, checkpoint=path, callback=seen.append)
    from_pickle = train(
        "wide", stopped.params, state=stopped.state, num_steps=20, callback=seen.append
    )
    assert [so_far.step for so_far in seen] == [20, 30, 20, 30]
    chex.assert_trees_all_equal(seen[0].params, seen[2].params)
    for result in (from_file, from_pickle):
        chex.assert_trees_all_close(result.params, stored["unbroken"], atol=1e-3)


def test_an_early_checkpoint_sheds_its_pseudolikelihoods(tmp_path):
    path = tmp_path / "run"
    path.write_bytes((runs.FILES / "checkpoint-1.1-wide.safetensors").read_bytes())
    result = train("wide", num_steps=30, checkpoint=path)
    assert result.history.validation_steps.tolist() == [30]
    assert result.state.watch.best_score == result.history.validation[0]
