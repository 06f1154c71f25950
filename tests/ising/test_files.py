"""Ising models on disk, and in the hands of functions for RBMs."""

import datetime

import jax
import numpy as np
import pytest
from safetensors import safe_open
from safetensors.numpy import load_file, save_file

import jrbm
from jrbm import ising
from jrbm.__main__ import main
from tests.ising.oracle import random_model

KEY = jax.random.key(0)
MODEL = random_model(np.random.default_rng(0), 4, 0.7)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.safetensors"


def assert_same_model(found, expected):
    assert (found.labels, found.binary) == (expected.labels, expected.binary)
    for name in ("couplings", "fields", "offset", "edges"):
        np.testing.assert_array_equal(getattr(found, name), getattr(expected, name), strict=True)


@pytest.mark.parametrize(
    "model",
    [
        MODEL,
        MODEL.replace(labels=["1", 1, (0, ("a", 2.5)), None], binary=True),
        MODEL.replace(labels=np.arange(4)[::-1]),
        MODEL.replace(labels=[2**70, "β", (), True]),
        jax.tree.map(np.float32, MODEL),
        ising.Ising([], [0.1], edges=[]),
    ],
)
def test_a_model_comes_back_as_it_was(model, path):
    jrbm.save(path, model)
    assert_same_model(jrbm.load(path), model)
    with safe_open(path, "numpy") as file:
        assert file.metadata()["jrbm_format_version"] == "5"


def test_what_cannot_be_saved_leaves_the_old_file(path):
    jrbm.save(path, MODEL)
    with pytest.raises(ValueError, match=r"label datetime.*map\(str"):
        jrbm.save(path, MODEL.replace(labels=[datetime.date(2000, 1, 1), 1, 2, 3]))
    with pytest.raises(ValueError, match="not finite"):
        jrbm.save(path, jax.tree.map(lambda leaf: leaf * np.nan, MODEL))
    with pytest.raises(ValueError, match="path comes first"):
        jrbm.save(MODEL, path)
    assert_same_model(jrbm.load(path), MODEL)


@pytest.mark.parametrize(
    ("tensors", "metadata", "message"),
    [
        ({}, {"jrbm_format_version": "6"}, "Upgrade"),
        ({}, {"jrbm_ising": "{"}, "does not describe an Ising model"),
        ({}, {"jrbm_ising": '{"binary": false, "labels": [1]}'}, "Cannot load"),
        ({"fields": np.zeros(2)}, {}, "out of range"),
    ],
)
def test_a_damaged_file_is_refused(tensors, metadata, message, path):
    jrbm.save(path, MODEL)
    with safe_open(path, "numpy") as file:
        metadata = file.metadata() | metadata
    save_file(load_file(path) | tensors, path, metadata)
    with pytest.raises(ValueError, match=message):
        jrbm.load(path)


def test_the_command_line_says_what_the_file_holds(path, capsys):
    jrbm.save(path, MODEL)
    assert main([str(path)]) != 0
    assert "holds an Ising model" in capsys.readouterr().err


ROWS = np.ones((2, 4))


@pytest.mark.parametrize(
    ("call", "own"),
    [
        (lambda: jrbm.log_partition(MODEL), "log_partition"),
        (lambda: jax.jit(jrbm.log_partition)(MODEL), "log_partition"),
        (lambda: jrbm.log_marginal(MODEL, ROWS), "log_prob"),
        (lambda: jrbm.free_energy(MODEL, ROWS), "energy"),
        (lambda: jrbm.moments(MODEL), "means"),
        (lambda: jrbm.covariance(MODEL), "covariance"),
        (lambda: jrbm.entropy(MODEL), "entropy"),
        (lambda: jrbm.most_probable(MODEL), "lowest"),
        (lambda: jrbm.sample(KEY, MODEL, 2), "sample"),
        (lambda: jrbm.gibbs(KEY, MODEL, ROWS), "anneal"),
        (lambda: jrbm.estimate_log_partition(KEY, MODEL), "anneal"),
        (lambda: jrbm.ais(KEY, MODEL, num_chains=2, betas=[0, 1]), "anneal"),
        (lambda: jrbm.fit(KEY, MODEL, ROWS, num_steps=1), "fit"),
    ],
)
def test_a_function_for_rbms_names_the_models_own(call, own):
    with pytest.raises(ValueError, match=rf"ising\.{own}\b"):
        call()
