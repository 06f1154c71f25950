"""The sampler that stands in for D-Wave's, by dimod's own checks and by its arguments' meaning."""

import unittest

import numpy as np
import pytest
from scipy import stats

from jrbm import ising
from tests.ising.oracle import Table, assignment

dimod = pytest.importorskip("dimod")
from jrbm.dimod import AnnealingSampler  # noqa: E402

pytestmark = pytest.mark.runs_long
sample = AnnealingSampler().sample
LINEAR = {"z": 0.5, ("t", 1): -0.3, 7: 0.25, "alone": 0.125}
QUADRATIC = {("z", 7): -0.6, (7, ("t", 1)): 0.4, ("z", ("t", 1)): 0.2}
BQM = dimod.BQM(LINEAR, QUADRATIC, 10, "SPIN")
# One spin that a flip from -1 costs 2.
SINGLE = dimod.BQM({0: 1}, {}, 0, "SPIN")


@dimod.testing.load_sampler_bqm_tests(AnnealingSampler)
class TestDimodsOwnChecks(unittest.TestCase):
    def test_the_interface(self):
        dimod.testing.assert_sampler_api(AnnealingSampler())


@pytest.mark.parametrize("vartype", ["SPIN", "BINARY"])
@pytest.mark.parametrize(
    "options", [{}, {"proposal_acceptance_criteria": "Gibbs"}, {"randomize_order": True}]
)
def test_reads_follow_the_last_beta(vartype, options):
    bqm = dimod.BQM(LINEAR, QUADRATIC, 10, vartype)
    reads = sample(bqm, (0.7, 0.7), 4096, 60, seed=1, **options)
    dimod.testing.assert_sampleset_energies(reads, bqm)
    model = ising.from_dimod(bqm)
    table = Table(model, 0.7)
    columns = [reads.variables.index(label) for label in model.labels]
    counts = np.bincount(table.rows_of(reads.record.sample[:, columns]), minlength=16)
    assert stats.chisquare(counts, 4096 * table.p).pvalue > 1e-3


@pytest.mark.parametrize(
    ("options", "betas"),
    [
        ({"beta_range": (0.1, 0.4), "num_sweeps": 3}, [0.1, 0.2, 0.4]),
        ({"beta_range": (0.1, 0.4), "num_sweeps": 1}, [0.4]),
        ({"beta_range": (0, 0.6), "num_sweeps": 3, "beta_schedule_type": "linear"}, [0, 0.3, 0.6]),
        (
            {"beta_range": (0.1, 0.4), "num_sweeps": 4, "num_sweeps_per_beta": 2},
            [0.1, 0.1, 0.4, 0.4],
        ),
        ({"beta_schedule": [0.5, 0, 0.2, 0.1], "beta_schedule_type": "custom"}, [0.5, 0, 0.2, 0.1]),
    ],
)
def test_each_sweep_has_its_own_beta(options, betas):
    # Under Metropolis's rule, a spin that is up always falls.
    chance_of_up = 0
    for beta in betas:
        chance_of_up = (1 - chance_of_up) * np.exp(-2 * beta)
    tiled = {"initial_states": {0: -1}, "initial_states_generator": "tile"}
    reads = sample(SINGLE, num_reads=4096, seed=0, **tiled, **options)
    assert abs((reads.record.sample > 0).mean() - chance_of_up) < 0.025


def test_initial_states_are_read_by_label():
    states = [{7: 1, "alone": -1, "z": -1, ("t", 1): 1}, {"alone": 1, "z": -1, 7: -1, ("t", 1): 1}]
    reads = sample(BQM, initial_states=states, num_sweeps=0)
    assert [dict(read) for read in reads.samples(sorted_by=None)] == states
    assert len(sample(BQM, initial_states=states, num_reads=5)) == 5
    with pytest.raises(ValueError, match="insufficient"):
        sample(BQM, initial_states=states, num_reads=5, initial_states_generator="none")


def test_a_seed_fixes_the_reads():
    first, same, other = (
        sample(BQM, (0.1, 0.1), 64, 10, seed=seed).record.sample for seed in (1, 1, 2)
    )
    np.testing.assert_array_equal(first, same)
    assert (first != other).any()


@pytest.mark.parametrize("scale", [1e-100, 1, 1e100])
@pytest.mark.parametrize("penalty", [10, 1e7])
def test_a_penalty_qubo_needs_no_tuning(penalty, scale):
    model, energies = assignment(np.random.default_rng(0), 7, penalty)
    quadratic = (*model.edges.T, -scale * model.couplings)
    bqm = dimod.BQM.from_numpy_vectors(-scale * model.fields, quadratic, 0, "BINARY")
    reads = sample(bqm, num_reads=20, seed=0)
    assert abs(reads.first.energy / scale - energies.min()) < 1e-6
    assert reads.record.energy.max() / scale < energies.max() + 1e-6


def test_the_default_range_is_dwaves():
    # The strongest spin feels 1.3, and one spin has the weakest term.
    expected = [np.log(2) / 2.6, np.log(100) / 0.25]
    np.testing.assert_allclose(sample(BQM).info["beta_range"], expected)


def test_an_interruption_returns_the_reads_so_far():
    answers = iter([False, True])
    reads = sample(BQM, num_reads=1000, num_sweeps=10, interrupt_function=lambda: next(answers))
    assert len(reads) == 256


def test_a_bar_reaches_its_end(capsys):
    sample(BQM, num_reads=100, progress=True)
    assert "100%" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"num_reads": 0}, "num_reads must be"),
        ({"num_reads": 10**13}, "Ask for fewer"),
        ({"num_sweeps": -1}, "num_sweeps must be"),
        ({"num_sweeps": 10, "num_sweeps_per_beta": 3}, "a multiple"),
        ({"initial_states": {"z": 1}}, "each variable"),
        ({"initial_states": dict.fromkeys(LINEAR, 2)}, "must be -1 and 1"),
        ({"initial_states_generator": "tile"}, "insufficient"),
        ({"seed": -1}, "seed must be"),
        ({"beta_range": (0, 1)}, "linear"),
        ({"beta_range": (1, 2, 3)}, "the first and the last"),
        ({"beta_range": (-1, 1)}, "negative"),
        ({"beta_range": (1, np.inf)}, "not finite"),
        ({"beta_schedule": [1]}, "passed together"),
        ({"beta_schedule": [1], "beta_schedule_type": "custom", "num_sweeps": 2}, "not agree"),
        ({"beta_schedule_type": "cubic"}, "Choose one of"),
        ({"proposal_acceptance_criteria": "Glauber"}, "Choose one of"),
        ({"interrupt_function": 1}, "must be a function"),
    ],
)
def test_bad_input(options, message):
    with pytest.raises(ValueError, match=message):
        sample(BQM, **options)


def test_unknown_keywords_warn():
    with pytest.warns(dimod.exceptions.SamplerUnknownArgWarning):
        sample(BQM, annealing_time=20)
