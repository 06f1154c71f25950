"""Evidence, against the rows of a table of all states that agree with it."""

import jax
import numpy as np
import pytest

from jrbm import ising
from tests.ising.oracle import Table, random_model


@pytest.mark.parametrize("binary", [False, True])
@pytest.mark.parametrize("seed", range(6))
def test_the_rest_keeps_every_energy(binary, seed):
    rng = np.random.default_rng(seed)
    model = random_model(rng, 7, 0.6, binary=binary)
    fixed = rng.permutation(7)[: seed + 1]
    values = rng.choice(model.values, len(fixed))
    rest = ising.fix_spins(model, dict(zip(fixed, values, strict=True)))
    table = Table(model)
    agrees = (table.states[:, fixed] == values).all(1)
    assert rest.labels == tuple(sorted(set(range(7)) - set(fixed)))
    np.testing.assert_allclose(Table(rest).energies, table.energies[agrees], atol=1e-12)


def test_spins_keep_their_names_through_two_steps():
    model = random_model(np.random.default_rng(0), 5).replace(labels="edcba")
    twice = ising.fix_spins(ising.fix_spins(model, {"d": 1}), {"a": -1})
    assert twice.labels == ("e", "c", "b")
    state = {"b": 1, "c": -1, "e": -1}
    expected = ising.energy(model, state | {"a": -1, "d": 1})
    assert ising.energy(twice, state) == pytest.approx(expected, abs=1e-12)
    assert ising.fix_spins(model, {}).labels == model.labels


def test_a_float32_model_loses_no_digit():
    model = ising.Ising(np.float32([1e8]), np.float32([0, 1]), edges=[(0, 1)])
    assert ising.fix_spins(model, {0: 1}).fields[0] == 1e8 + 1


def test_traced_models_and_values():
    model = random_model(np.random.default_rng(0), 5)
    table = Table(model)

    def log_p(model, value):
        return ising.log_partition(ising.fix_spins(model, {2: value})) - table.log_z

    found = jax.jit(jax.vmap(log_p, (None, 0)))(model, np.float32([-1, 1, 0]))
    chance_of_up = (1 + table.means[2]) / 2
    np.testing.assert_allclose(np.exp(found), [1 - chance_of_up, chance_of_up, np.nan], rtol=1e-4)
    given_up = table.p * (table.states[:, 2] == 1) / chance_of_up
    np.testing.assert_allclose(jax.grad(log_p)(model, 1).fields, given_up @ table.states, atol=1e-5)


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({0: 0}, "gives 0 to spin 0, but this model's values are -1 and 1"),
        ({3: 1}, "names 3, but the spins are numbered from 0 to 2"),
        ({-1: 1}, "names -1"),
        ({0: [1, -1]}, "one number"),
        ({0: np.nan}, "not finite"),
        ([1, -1], "must be a dictionary"),
        ({0: 1, 1: 1, 2: 1}, "fixes every spin"),
    ],
)
def test_bad_evidence(values, message):
    with pytest.raises(ValueError, match=message):
        ising.fix_spins(random_model(np.random.default_rng(0), 3), values)
