"""dimod's models, and the sampler, by dimod's own energies and checks."""

import unittest

import numpy as np
import pytest

from jrbm import ising
from tests.ising.oracle import Table

dimod = pytest.importorskip("dimod")
from jrbm.dimod import ExactSolver  # noqa: E402


@dimod.testing.load_sampler_bqm_tests(ExactSolver)
class TestDimodsOwnChecks(unittest.TestCase):
    def test_the_interface(self):
        dimod.testing.assert_sampler_api(ExactSolver())


@pytest.mark.parametrize("vartype", ["SPIN", "BINARY"])
@pytest.mark.parametrize("dtype", [np.float64, np.float32, object])
def test_a_model_with_labels_and_an_offset(vartype, dtype):
    linear = {"z": 1.5, ("t", 1): -2, 7: 0.25, "alone": 0.125}
    quadratic = {("z", 7): -3, (7, ("t", 1)): 1}
    bqm = dimod.BinaryQuadraticModel(linear, quadratic, 10, vartype, dtype=dtype)
    model = ising.from_dimod(bqm)
    states = Table(model).states
    expected = np.float64(bqm.energies((np.int8(states), list(model.labels))))
    np.testing.assert_array_equal(ising.energy(model, states), expected)

    for num_reads in (1, 5, 100):
        samples = ExactSolver().sample(bqm, num_reads=num_reads)
        dimod.testing.assert_sampleset_energies(samples, bqm)
        np.testing.assert_array_equal(samples.record.energy, np.sort(expected)[:num_reads])
        assert len(samples.aggregate()) == len(samples)


def test_unknown_keywords_warn():
    with pytest.warns(dimod.exceptions.SamplerUnknownArgWarning):
        assert ExactSolver().sample_qubo({(0, 0): -1}, seed=1).first.energy == -1


def test_an_offset_beside_integer_biases():
    bqm = dimod.BQM({"a": 1, "b": 0}, {("a", "b"): 3}, 2.5, "SPIN", dtype=object)
    assert ExactSolver().sample(bqm).first.energy == -1.5


def test_what_is_no_model_is_named():
    with pytest.raises(ValueError, match="bqm is a dict"):
        ExactSolver().sample({"a": 1})
