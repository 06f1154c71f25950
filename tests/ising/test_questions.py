"""Concrete models, by both methods, against a table of states and against closed forms."""

from types import SimpleNamespace

import jax
import numpy as np
import pytest
from scipy import sparse

from benchmarks import harness, solvable
from jrbm import ising
from jrbm.ising import solvers
from tests.ising.oracle import Table, each_method, glass, grid_edges, random_model
from tests.oracle import assert_close

KEY = jax.random.key(0)


def check_every_question(model, beta, options, tolerance=2e-6):
    truth = Table(model, beta)
    options = options | {"beta": beta}
    assert_close(ising.log_partition(model, **options), truth.log_z, tolerance, tolerance)
    assert_close(ising.means(model, **options), truth.means, tolerance)
    assert_close(ising.covariance(model, **options), truth.covariance, tolerance)
    assert_close(ising.entropy(model, **options), truth.entropy, tolerance, tolerance)
    log_p = ising.log_prob(model, truth.states[:256], **options)
    assert_close(log_p, truth.log_p[:256], tolerance, tolerance)


@pytest.mark.parametrize("beta", [0, 0.4, -1, 30, 1e4])
@pytest.mark.parametrize("binary", [False, True])
def test_random_models(beta, binary):
    rng = np.random.default_rng(0)
    for count, density in [(1, 1), (2, 1), (5, 0), (6, 0.2), (9, 1), (13, 0.3), (14, 0.8)]:
        model = random_model(rng, count, density, field=rng.integers(2), binary=binary)
        for options in each_method(model):
            check_every_question(model, beta, options)


def test_float64_is_kept(x64):
    model = random_model(np.random.default_rng(0), 13, 0.5)
    for options in each_method(model):
        check_every_question(model, 0.8, options, 1e-12)
    assert ising.means(ising.Ising(np.float32([[0, 1], [1, 0]]))).dtype == np.float32


def test_a_frustrated_triangle():
    model = ising.Ising(np.eye(3) - 1)
    assert_close(ising.log_partition(model), 2.79784612)
    assert_close(ising.covariance(model)[0, 1], -0.32524245)
    assert ising.degeneracy(model) == 6


def test_a_huge_field_or_offset_rounds_nothing_else():
    model = random_model(np.random.default_rng(0), 8)
    truth = Table(model.replace(fields=[-60, 60, *model.fields[2:]]))
    pinned = model.replace(fields=[-1e20, 1e9, *model.fields[2:]], offset=1e18)
    likeliest = truth.log_p.argmax()
    for options in each_method(model):
        assert_close(ising.means(pinned, **options), truth.means)
        assert_close(ising.entropy(pinned, **options), truth.entropy)
        log_p = ising.log_prob(pinned, truth.states[likeliest], **options)
        assert_close(log_p, truth.log_p[likeliest])


@pytest.mark.parametrize("penalty", [3, 1e7])
def test_a_larger_dense_model_by_either_method(penalty):
    """It is past the size that is always summed in float64, which the large coupling needs."""
    model = random_model(np.random.default_rng(0), 21, 0.45, scale=0.3)
    model = model.replace(couplings=[penalty, *model.couplings[1:]])
    for question in (ising.means, ising.entropy):
        assert_close(question(model), question(model, max_units=20), 2e-5)


@pytest.mark.parametrize("binary", [False, True])
@pytest.mark.parametrize(("beta", "field"), [(0.2, 0), (0.2, 0.5), (4, 0), (4, 0.5), (900, 0.5)])
def test_draws_follow_the_distribution(beta, field, binary):
    model = ising.Ising(
        **vars(glass(np.random.default_rng(1), 4, 4, field=field)) | {"binary": binary}
    )
    truth = Table(model, beta)
    for options in each_method(model):
        draws = np.float64(ising.sample(KEY, model, 4096, beta=beta, **options))
        assert np.isin(draws, model.values).all()
        assert_close(draws.mean(0), truth.means, 0.06)
        assert_close(draws.T @ draws / 4096, truth.states.T * truth.p @ truth.states, 0.07)
        assert ising.sample(KEY, model, 0, **options).shape == (0, 16)


def test_a_torus_matches_the_closed_form():
    model = ising.Ising(solvable.lattice(8, is_periodic=True))
    for beta in (0.2, 0.44, 20):
        assert_close(ising.log_partition(model, beta=beta), solvable.kaufman(8, beta), 0, 2e-7)


def test_a_long_chain_from_a_sparse_matrix():
    couplings = np.random.default_rng(0).normal(size=2999)
    model = ising.Ising(sparse.diags_array([couplings, couplings], offsets=[1, -1]))
    assert_close(
        ising.log_partition(model), np.log(2) + np.log(2 * np.cosh(couplings)).sum(), 0, 1e-7
    )
    assert_close(ising.lowest(model, 3).energies[1], -abs(couplings).sum(), 1e-9)


def test_a_glass_with_no_fields_compiles_nothing():
    model = glass(np.random.default_rng(0), 10, 10)

    def ask():
        assert 0 < float(ising.entropy(model)) < 100 * np.log(2)
        assert_close(ising.means(model), np.zeros(100), 1e-9)
        assert_close(np.diag(ising.covariance(model)), np.ones(100))
        energies = ising.lowest(model, 10).energies
        assert_close(energies[::2], energies[1::2], 1e-12)
        assert ising.energy(model, ising.sample(KEY, model, 50)).min() >= energies[0] - 1e-12

    ising.sample(KEY, ising.Ising([[0]]), 1)  # JAX compiles the reading of a key, once.
    assert not harness.compilations(ask)


def test_refusals_give_the_width_and_the_way_to_an_estimate():
    wide = ising.Ising(1, edges=grid_edges(40, 40))
    for question in (ising.log_partition, ising.lowest, ising.degeneracy):
        with pytest.raises(ValueError, match=r"width of 40.*ising\.(anneal|estimate_lowest)"):
            question(wide)
    with pytest.raises(ValueError, match=r"width of 6, more than max_units=5\. Pass max_units=6"):
        ising.means(ising.Ising(1, edges=grid_edges(6, 20)), max_units=5)
    with pytest.raises(ValueError, match=r"width of 34.*max_units=35"):
        ising.means(ising.Ising(1 - np.eye(35)))
    with pytest.raises(ValueError, match=r"traced matrix.*edges="):
        jax.jit(lambda couplings: ising.means(ising.Ising(couplings)))(solvable.lattice(8))


@pytest.mark.parametrize("question", [ising.log_partition, ising.covariance, ising.lowest])
def test_a_bar_shows_only_when_it_is_wanted(question, capsys):
    model = glass(np.random.default_rng(0), 3, 4)
    for options in each_method(model):
        question(model, **options)
        assert capsys.readouterr().err == ""
        question(model, progress=True, **options)
        assert "100%" in capsys.readouterr().err


@pytest.mark.slow
def test_enumeration_on_a_mesh(cpu_devices):
    model = random_model(np.random.default_rng(0), 15, scale=0.5)
    truth = Table(model)
    mesh = jax.make_mesh((3,), ("tiles",), devices=jax.devices("cpu"))
    assert_close(ising.covariance(model, mesh=mesh), truth.covariance)
    assert_close(ising.sample(KEY, model, 4096, mesh=mesh).mean(0), truth.means, 0.06)
    assert_close(ising.lowest(model, 5, mesh=mesh).energies, np.sort(truth.energies)[:5], 1e-12)


def test_a_beta_that_overflows_is_refused():
    with pytest.raises(ValueError, match="overflow"):
        ising.means(ising.Ising(1e-10, [1e300, 0], edges=[(0, 1)]), beta=1e10)


def test_float64_is_summed_on_the_cpu_beside_a_tpu(monkeypatch):
    """A stand-in takes the place of the default device, and the sum must choose another."""
    model = random_model(np.random.default_rng(0), 8)
    sum_states = solvers.enumeration.log_z
    devices = []

    def record_device(form, options):
        devices.append(jax.default_device.value)
        return sum_states(form, options)

    monkeypatch.setattr(solvers, "default_device", lambda: SimpleNamespace(platform="tpu"))
    monkeypatch.setattr(solvers.enumeration, "log_z", record_device)
    assert_close(ising.log_partition(model), Table(model).log_z)
    assert devices == jax.local_devices(backend="cpu")[:1]
