"""Validation, patience, connections, checkpoints, and the scales of real columns."""

import os
from functools import partial

import chex
import jax
import numpy as np
import optax
import pytest
from safetensors.numpy import load_file, save_file

import jrbm
from tests import oracle
from tests.layers.oracle import Truth, punch
from tests.oracle import assert_close

pytestmark = pytest.mark.slow
KEY = jax.random.key(0)
TRUTH = Truth("b" * 8, 2, 1.5)
FEW, HELD_OUT = TRUTH.draw(12), TRUTH.draw(300, seed=1)
START = oracle.random_model(8, 6, 0.1)
fit = partial(jrbm.fit, KEY, START, FEW, callback_every=20)


def score(params):
    return oracle.log_p(params) @ oracle.frequencies(HELD_OUT)


def test_validation_keeps_the_best_model_and_patience_stops_near_it():
    seen = []
    full = fit(num_steps=1010, validation=HELD_OUT, patience=99, callback=seen.append)
    scores = [score(result.params) for result in [*seen, full]]
    assert_close(full.history.validation, scores)
    assert full.history.validation_metric == "log_likelihood"
    assert score(full.best_params) == max(scores) > scores[-1] + 0.5

    seen.clear()
    stopped = fit(num_steps=1010, validation=HELD_OUT, patience=3, callback=seen.append)
    assert stopped.step == stopped.history.step[-1] < 400
    assert score(stopped.best_params) > max(scores) - 0.05
    moves = abs(np.diff([result.params.weights for result in seen], axis=0)).mean((1, 2))
    assert moves[-1] < moves[len(moves) // 2] / 5

    traced = jax.jit(lambda rows: fit(num_steps=1010, validation=rows, patience=3))(HELD_OUT)
    assert traced.step == stopped.step
    assert_close(traced.best_params.weights, stopped.best_params.weights, atol=1e-3)


def test_a_best_score_does_not_outlive_its_rows():
    first, seen = fit(num_steps=200, validation=FEW, patience=99), []
    again = partial(jrbm.fit, KEY, first.params, FEW, state=first.state, callback_every=20)
    other = again(num_steps=60, validation=HELD_OUT, patience=99, callback=seen.append)
    assert score(other.best_params) == max(score(result.params) for result in seen)
    same = again(num_steps=0, validation=FEW, patience=99)
    chex.assert_trees_all_equal(same.best_params, first.best_params)


def test_an_outlier_among_the_validation_rows_is_warned_of():
    rows = np.random.default_rng(0).normal(size=(20, 1))
    start = jrbm.init(KEY, jrbm.Gaussian(1), 1, data=rows)
    with pytest.warns(RuntimeWarning, match="best_params means nothing.*outlier"):
        jrbm.fit(KEY, start, rows, num_steps=5, method="exact", validation=[[0.1], [1e20]])


def test_weight_decay_shrinks_the_weights_and_none_is_the_default():
    def size(**options):
        return abs(fit(num_steps=200, method="cd", **options).params.weights).mean()

    assert size() == size(weight_decay=1e-4) > 10 * size(weight_decay=0.3)


def test_validation_with_holes():
    rows = punch(HELD_OUT[:20], 0.3)
    result = fit(num_steps=5, method="cd", validation=rows, validation_observed=~np.isnan(rows))
    expected = np.mean([oracle.given(result.params, row, ~np.isnan(row))[0] for row in rows])
    assert_close(result.history.validation, [expected])


def test_a_sum_that_costs_too_much_gives_a_figure_with_its_own_name():
    result = fit(num_steps=20, validation=HELD_OUT, max_units=4)
    assert result.history.validation_metric == "log_pseudolikelihood"
    expected = jrbm.log_pseudolikelihood(result.params, HELD_OUT).mean()
    assert_close(result.history.validation, [expected], atol=0.12)
    without = fit(num_steps=0, max_units=4, state=result.state)
    assert without.history.validation is None
    assert without.best_params is without.params


@pytest.mark.parametrize(
    "options", [{}, {"method": "cd", "optimizer": optax.noisy_sgd(0.1, key=0)}]
)
def test_weights_outside_the_connections_stay_at_zero(options):
    mask = np.random.default_rng(0).random((8, 6)) < 0.5
    params = fit(num_steps=150, connections=mask, **options).params
    np.testing.assert_array_equal(params.weights != 0, mask)
    assert jrbm.log_marginal(params, FEW).mean() > jrbm.log_marginal(START, FEW).mean() + 1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"validation": HELD_OUT[:, :3]}, "validation has shape"),
        ({"validation": 2 * HELD_OUT - 1}, "validation.*spins"),
        ({"validation": HELD_OUT[:0]}, "validation is empty"),
        ({"patience": 3}, "validation="),
        ({"validation": HELD_OUT, "patience": 0}, "patience"),
        ({"connections": np.ones((6, 8))}, r"connections.*\(8, 6\)"),
        ({"connections": START.weights}, "True or False"),
        ({"checkpoint": 3}, "path"),
        ({"weight_decay": -1}, "0 or more"),
        ({"weight_decay": 0.1, "optimizer": optax.sgd(0.1)}, "Leave one out"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(ValueError, match=message):
        fit(num_steps=1, **options)


class TestCheckpoints:
    call = staticmethod(partial(fit, num_steps=90, method="cd", validation=HELD_OUT, max_units=0))

    def test_the_same_call_goes_on_after_a_kill(self, tmp_path):
        path, copies, seen = tmp_path / "run.safetensors", [], []
        whole = self.call(checkpoint=path, callback=lambda _: copies.append(path.read_bytes()))
        # A kill leaves the file as it stood at some moment of the run.
        path.write_bytes(copies[0])
        resumed = self.call(checkpoint=path, callback=lambda result: seen.append(int(result.step)))
        assert seen == [40, 60, 80]
        chex.assert_trees_all_equal(resumed, whole, self.call(), self.call(checkpoint=path))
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
    def test_another_runs_file_is_refused(self, change, cause, tmp_path):
        options = {"checkpoint": tmp_path / "run", "optimizer": SGD}
        self.call(**options)
        before = options["checkpoint"].read_bytes()
        with pytest.raises(ValueError, match=f"another {cause}.*delete"):
            self.call(**options | change)
        assert options["checkpoint"].read_bytes() == before

    def test_a_slight_weight_decay_is_another_optimizer(self, tmp_path):
        self.call(checkpoint=tmp_path / "run", optimizer=optax.adam(0.01))
        with pytest.raises(ValueError, match="another optimizer"):
            self.call(checkpoint=tmp_path / "run", optimizer=optax.adamw(0.01, weight_decay=1e-5))

    def test_any_flipped_bit_is_refused_by_name(self, tmp_path):
        path = tmp_path / "run"
        self.call(checkpoint=path)
        whole = path.read_bytes()
        keys = [whole.index(word) + 6 for word in (b"jrbm_call", b"jrbm_check", b"jrbm_digest")]
        for place in [*keys, whole.index(b"num_steps"), *range(len(whole) - 1, 0, -997)]:
            damaged = bytearray(whole)
            damaged[place] ^= 1
            path.write_bytes(damaged)
            with pytest.raises(ValueError, match=r"run .*damaged"):
                self.call(checkpoint=path)
            assert path.read_bytes() == damaged

    @pytest.mark.parametrize("is_brief", [True, False])
    def test_a_file_that_is_held(self, is_brief, tmp_path, monkeypatch):
        replace, calls = os.replace, []

        def held(*paths):
            calls.append(paths)
            if len(calls) == 2 or (len(calls) > 2 and not is_brief):
                raise PermissionError(13, "The file is in use")
            replace(*paths)

        monkeypatch.setattr(os, "replace", held)
        if is_brief:
            assert self.call(checkpoint=tmp_path / "run").step == 90
        else:
            with pytest.raises(PermissionError) as caught:
                self.call(checkpoint=tmp_path / "run")
            assert caught.value.result.step > 0
        assert len(calls) > 2
        assert [path.name for path in tmp_path.iterdir()] == ["run"]

    def test_files_that_are_no_checkpoint_of_this_release(self, tmp_path):
        path = tmp_path / "run"
        self.call(checkpoint=path)
        save_file(load_file(path), path, {"jrbm_checkpoint_version": "2"})
        with pytest.raises(ValueError, match="newer jrbm"):
            self.call(checkpoint=path)
        jrbm.save(path, START)
        with pytest.raises(ValueError, match="not a checkpoint"):
            self.call(checkpoint=path)
        path.write_text("notes")
        with pytest.raises(ValueError, match="damaged"):
            self.call(checkpoint=path)
        with pytest.raises(FileNotFoundError):
            self.call(checkpoint=tmp_path / "absent" / "run", callback=pytest.fail)


SGD = optax.sgd(0.1)


@pytest.mark.parametrize("holes", [False, True])
def test_scales_do_not_collapse_and_units_do_not_matter(holes):
    rng = np.random.default_rng(0)
    spiky = np.where(rng.random(600) < 0.9, 0, rng.normal(size=600))
    rows = np.transpose([spiky, np.full(600, 3.0), spiky + rng.normal(size=600), np.zeros(600)])
    if holes:
        rows[rng.random(600) < 0.9, 2] = np.nan
    layer, scores = jrbm.Mixed(jrbm.Gaussian(3), jrbm.Categorical(1, 3)), []
    for units in ([1, 1, 1, 1], [2**-12, 2**10, 2**20, 1]):
        train, test = np.split(rows * units, 2)
        known = {"observed": ~np.isnan(train)} if holes else {}
        start = jrbm.init(KEY, layer, 3, data=train, **known)
        params = jrbm.fit(KEY, start, train, num_steps=800, **known).params
        assert (jax.tree.leaves(params.visible)[1] > jax.tree.leaves(start.visible)[1] - 3.1).all()
        test[:, 1] *= 1.01
        scores.append(jrbm.log_marginal(params, np.nan_to_num(test)).mean() + np.log(units).sum())
    assert_close(scores[0], scores[1], atol=0.15)
