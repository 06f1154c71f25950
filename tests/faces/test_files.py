import os
from pathlib import Path

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors
from safetensors.numpy import save_file

import jrbm
from tests import oracle

PARAMS = oracle.random_model(5, 3)
VERSION_4 = {"jrbm_format_version": "4"}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.safetensors"


@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.float16, jnp.bfloat16])
def test_round_trip_of_a_fortran_ordered_model(path, dtype, x64):
    params = jax.tree.map(lambda x: np.asfortranarray(x.astype(dtype)), PARAMS)
    params.visible_bias[0] = -np.inf
    jrbm.save(path, params)
    assert jrbm.load(str(path)).weights.dtype == dtype
    oracle.assert_fields_close(jrbm.load(path), oracle.arrays(params), atol=0)
    with safetensors.safe_open(path, "numpy") as file:
        assert file.metadata() == {"jrbm_format_version": "1"}


@pytest.mark.parametrize("metadata", [None, {"jrbm_format_version": "1"}])
def test_every_released_format_opens(path, metadata):
    save_file(vars(PARAMS), path, metadata)
    oracle.assert_fields_close(jrbm.load(path), oracle.arrays(PARAMS), atol=0)


@pytest.mark.parametrize(
    ("tensors", "metadata", "message"),
    [
        (vars(PARAMS), {"jrbm_format_version": "99"}, "Upgrade"),
        (vars(PARAMS) | {"connections": np.ones((3, 5), bool)}, VERSION_4, "connections has shape"),
        (vars(PARAMS) | {"connections": np.full((5, 3), 2)}, VERSION_4, "True or False"),
        ({"W": PARAMS.weights}, None, "no tensor named weights"),
        (vars(PARAMS) | {"hidden_bias": np.zeros(4)}, None, "shape"),
        (vars(PARAMS) | {"hidden_bias": np.full(3, np.nan)}, None, "NaN"),
    ],
)
def test_bad_contents(path, tensors, metadata, message):
    save_file(tensors, path, metadata)
    with pytest.raises(ValueError, match=f"model.safetensors.*{message}"):
        jrbm.load(path)


def test_missing_and_truncated_files(path):
    with pytest.raises(FileNotFoundError):
        jrbm.load(path)
    jrbm.save(path, PARAMS)
    path.write_bytes(path.read_bytes()[:-5])
    with pytest.raises(ValueError, match="truncated"):
        jrbm.load(path)


def test_a_failed_write_leaves_the_old_file_whole(path, monkeypatch):
    def fail(_):
        raise OSError(28, "No space left on device")

    jrbm.save(path, PARAMS)
    before = path.read_bytes()
    monkeypatch.setattr(os, "fsync", fail)
    with pytest.raises(OSError, match=r"No space.*model\.safetensors"):
        jrbm.save(path, oracle.M)
    assert path.read_bytes() == before
    assert list(path.parent.iterdir()) == [path]


def test_saving_keeps_links_and_permissions(path):
    jrbm.save(path, PARAMS)
    path.chmod(0o640)
    link = path.with_name("latest")
    link.symlink_to(path)
    jrbm.save(link, oracle.M)
    assert jrbm.load(path).weights.shape == (2, 2)
    assert path.stat().st_mode & 0o777 == 0o640


def test_a_model_with_a_layer_takes_version_2(path, truth):
    jrbm.save(path, truth.params)
    chex.assert_trees_all_equal(jrbm.load(path), truth.params)
    with safetensors.safe_open(path, "numpy") as file:
        assert file.metadata()["jrbm_format_version"] == "2"


def test_a_binary_layer_stays_at_version_1(path):
    jrbm.save(path, jrbm.RBM(**vars(PARAMS), visible=jrbm.Mixed(jrbm.Binary(2), jrbm.Binary(3))))
    with safetensors.safe_open(path, "numpy") as file:
        assert file.metadata() == {"jrbm_format_version": "1"}


@pytest.mark.parametrize(
    ("layer", "message"),
    [
        ("{", "does not describe"),
        ("[7]", "does not describe"),
        ('{"kind": "poisson", "num_columns": 5}', "Upgrade"),
        ('{"kind": "gaussian", "num_columns": 1000000000000}', "too large"),
        ('{"kind": "gaussian", "num_columns": 5}', "no tensor named loc"),
        ('{"kind": "categorical", "num_columns": 2, "num_categories": 3}', "6 features"),
    ],
)
def test_bad_layers(path, layer, message):
    save_file(vars(PARAMS), path, {"jrbm_format_version": "2", "jrbm_visible": layer})
    with pytest.raises(ValueError, match=message):
        jrbm.load(path)


def test_a_private_file_is_never_readable_by_others(tmp_path, monkeypatch):
    path, modes, sync = tmp_path / "model.safetensors", [], os.fsync
    path.touch(0o600)
    monkeypatch.setattr(os, "fsync", lambda file: (modes.append(os.fstat(file)), sync(file)))
    jrbm.save(path, oracle.M)
    assert {x.st_mode & 0o777 for x in [modes[0], path.stat()]} == {0o600}


def test_a_float8_model_comes_back(tmp_path):
    narrow = jax.tree.map(lambda leaf: jnp.asarray(leaf, jnp.float8_e4m3fn), oracle.M)
    jrbm.save(tmp_path / "m", narrow)
    assert jrbm.load(tmp_path / "m").weights.tolist() == [[1, -2], [0.5, 3]]


def test_a_file_system_with_no_modes(path, monkeypatch):
    def refuse(*_, **__):
        raise PermissionError(1, "Operation not permitted")

    jrbm.save(path, PARAMS)
    monkeypatch.setattr(Path, "chmod", refuse)
    jrbm.save(path, oracle.M)
    assert jrbm.load(path).weights.shape == (2, 2)


def test_float64_digits_survive_with_64_bit_mode_off(path):
    random = np.random.default_rng(0)
    layer = jrbm.Gaussian(2, loc=random.normal(size=2), log_scale=random.normal(size=2))
    params = jrbm.RBM(random.normal(size=(2, 3)), random.normal(size=2), np.zeros(3), layer)
    jrbm.save(path, params)
    jrbm.save(path, jrbm.load(path))
    chex.assert_trees_all_equal(jrbm.load(path), params, strict=True)
    assert jrbm.log_partition(jrbm.load(path)).dtype == np.float32


def test_connections_are_kept_in_version_4(path, truth):
    connections = np.random.default_rng(0).random(truth.params.weights.shape[::-1]).T < 0.5
    params = truth.params.replace(connections=connections)
    jrbm.save(path, params)
    jrbm.save(path, jrbm.load(path))
    chex.assert_trees_all_equal(jrbm.load(path), params)
    np.testing.assert_array_equal(jrbm.load(path).connections, connections)
    with safetensors.safe_open(path, "numpy") as file:
        assert file.metadata()["jrbm_format_version"] == "4"
