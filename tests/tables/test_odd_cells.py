"""A number that training never saw is still evidence, and scores lower the further out it lies."""

import jax
import numpy as np
import pandas as pd
import pytest

import jrbm
from jrbm import Schema
from jrbm.sklearn import RBMDensity
from tests.oracle import assert_close

# test_notices.py tests the warning.
pytestmark = pytest.mark.filterwarnings("ignore:Some cells are not among")
KEY = jax.random.key(0)
# Each makes a column from standard normal values.
SHAPES = {
    "normal": lambda z: 5 * z - 1,
    "positive": lambda z: abs(3 + z),
    "lognormal": lambda z: np.exp(z),
    "negative": lambda z: -np.exp(z / 2),
    "heavy": lambda z: np.sinh(1.5 * z),
    "skewed share": lambda z: np.exp(0.4 * z - 1.2).clip(max=0.97),
    "flat share": lambda z: 1 / (1 + np.exp(-1.7 * z)),
    "percentage": lambda z: (80 + 12 * z).clip(0, 100),
    "zero-inflated": lambda z: np.where(z < 0, 0, np.exp(z) - 1),
    "count": lambda z: np.exp(2 + z).round(),
    "signed whole": lambda z: (40 * z).round(),
    "few values": lambda z: z.round().clip(-1, 2) * 2.5,
    "tiny": lambda z: 1e-9 * np.exp(z / 3),
    "far": lambda z: 1e9 + 1e3 * z,
}


def independent_model(schema, table):
    """Its columns are independent, so it expects of each what the column's own values show."""
    v, observed = schema.encode(table)
    return jrbm.init(KEY, schema.layer, 1, data=v, observed=observed, scale=0)


def outward_from(edge, direction, span):
    """Values that leave `edge`, crowd toward each round number on their way, and end far off."""
    values = [edge + direction * span * np.geomspace(1e-3, 1e25, 60)]
    for bound in (0, 1, 100):
        values.append(bound + np.outer([-1, 1], span * np.geomspace(1e-12, 1, 25)).ravel())
    distances = direction * (np.concatenate(values) - edge)
    return edge + direction * np.unique(distances[distances > 0])


@pytest.mark.parametrize("num_rows", [40, 600])
@pytest.mark.parametrize("name", SHAPES)
def test_scores_fall_and_stay_finite_past_the_data(name, num_rows):
    cells = SHAPES[name](np.random.default_rng(num_rows).normal(size=num_rows))
    schema = Schema.infer(cells[:, None])
    params = independent_model(schema, cells[:, None])
    best = schema.log_marginal(params, cells[:, None]).max()
    is_whole = (cells == cells.round()).all()
    for edge, direction in [(cells.min(), -1), (cells.max(), 1)]:
        values = outward_from(edge, direction, np.ptp(cells))
        if is_whole:
            values = values.round()
        values = values[values != edge]
        scores = schema.log_marginal(params, values[:, None])
        assert np.isfinite(scores).all()
        assert scores[-1] < best - 50
        # Where the data crowd a bound, the model rightly expects the values just before it.
        is_crowded = (abs(cells - edge) < 0.03 * np.ptp(cells)).mean() > 0.03
        if is_crowded:
            scores = scores[abs(values - edge) > 0.05 * np.ptp(cells)]
        assert (np.diff(scores) < 1e-4).all()


@pytest.mark.parametrize("name", SHAPES)
def test_any_state_decodes_near_the_range_and_any_number_is_evidence(name):
    cells = SHAPES[name](np.random.default_rng(0).normal(size=300))
    schema = Schema.infer(cells[:, None])
    span = np.ptp(cells)
    odd = np.array([cells.min() - 1e6 * span, cells.max() + 1e6 * span])
    v, observed = schema.encode(odd[:, None])
    assert observed[:, 0].all()
    wild = np.where(schema.layer.layout.real, [[-1e30], [1e30]], 0)
    for found in (schema.decode(v), schema.decode(wild)):
        assert (found >= cells.min() - span / 2).all()
        assert (found <= cells.max() + span / 2).all()
        assert (found >= 0).all() or cells.min() < 0
    low, high = schema.decode(v)[:, 0]
    assert low <= cells.min() + 1e-6 * span
    assert high >= cells.max() - 1e-6 * span


def test_samples_do_not_pile_up_before_a_bound():
    cells = np.random.default_rng(0).random((200, 1))
    schema = Schema.infer(cells, warp=False)
    samples = schema.decode(jrbm.sample(KEY, independent_model(schema, cells), 2000))
    assert 0 < samples.min() < samples.max() < 1
    assert np.unique(samples, return_counts=True)[1].max() < 10


def test_a_number_between_two_values_counts_as_the_nearer():
    table = pd.DataFrame({"doors": [2, 4, 5] * 20, "age": np.arange(60)})
    schema = Schema.infer(table)
    params = independent_model(schema, table)
    odd = pd.DataFrame({"doors": [2.9, 3.1, 2], "age": [7, 7, 7.4]})
    nearest = pd.DataFrame({"doors": [2, 4, 2], "age": [7, 7, 7]})
    np.testing.assert_array_equal(schema.encode(odd)[0], schema.encode(nearest)[0])
    costs = schema.log_marginal(params, nearest) - schema.log_marginal(params, odd)
    assert ((costs > 10) & (costs < 25)).all()


def is_straight(schema, table, name):
    """Whether a column's states are nearly a linear function of its values."""
    states = schema.encode(table)[0][:, schema.names.index(name)]
    known = ~np.isnan(states)
    return np.corrcoef(states[known], table[name][known])[0, 1] > 0.998


def test_a_warp_bends_no_sum_and_squeezes_no_cluster():
    random = np.random.default_rng(0)
    terms = random.gamma(2, size=(3, 400))
    is_rare = random.random(400) < 0.1
    plant = random.integers(3, size=400)
    table = pd.DataFrame(dict(zip("abc", terms, strict=True)))
    table["total"] = terms.sum(0)
    table["clusters"] = random.normal(np.where(is_rare, 22, 9), 0.5)
    table["plant"] = np.array(list("xyz"))[plant]
    table["yield"] = random.normal(np.array([5, 7, 15])[plant], 0.2)
    table["skewed"] = random.lognormal(size=400)
    table["its square"] = table["skewed"] ** 2 * random.lognormal(0, 0.1, 400)
    table = table.mask(random.random(table.shape) < 0.1)
    schema = Schema.infer(table)
    straight = [x for x in table.columns.drop("plant") if is_straight(schema, table, x)]
    assert straight == ["a", "b", "c", "total", "clusters", "yield"]
    assert Schema.infer(table[::-1]) == schema


@pytest.mark.slow
@pytest.mark.runs_long
class TestTrainedModels:
    @pytest.fixture(scope="class")
    @staticmethod
    def model():
        random = np.random.default_rng(0)
        part = random.lognormal(-1.2, 0.4, 600).clip(max=0.97)
        whole = 3 * part * random.lognormal(0, 0.03, 600)
        table = pd.DataFrame(
            {"part": part, "whole": whole, "kind": random.choice(list("abc"), 600)}
        )
        return RBMDensity(4, random_state=0, num_steps=600).fit(table)

    @pytest.mark.parametrize("parts", [[0.3, 0.6, 0.9, 1.5, 1000], [0.3, 0.1, 0.01, -5]])
    def test_a_worse_value_never_scores_better(self, model, parts):
        scores = model.score_samples(pd.DataFrame({"part": parts, "whole": 0.9, "kind": "a"}))
        assert np.isfinite(scores).all()
        assert (np.diff(scores) < 0).all()

    def test_a_value_just_past_a_bound_is_evidence(self, model):
        rows = pd.DataFrame({"part": [0.9, 0.99, 1.005], "whole": np.nan, "kind": "a"})
        assert_close(model.impute(rows)["whole"], [2.7, 3, 3], 0.1)
        samples = model.sample(200, given={"part": 1.005})
        assert (samples["part"] == 1.005).all()
        assert_close(samples["whole"].mean(), 3, 0.1)

    def test_a_small_cluster_keeps_its_spread(self):
        random = np.random.default_rng(0)
        is_diesel = np.arange(150) % 10 == 0
        ratio = np.where(is_diesel, random.normal(22, 0.6, 150), random.normal(9, 0.5, 150))
        table = pd.DataFrame({"fuel": np.where(is_diesel, "diesel", "petrol"), "ratio": ratio})
        samples = RBMDensity(4, random_state=0).fit(table).sample(5000)
        assert samples["ratio"].max() < 35
        assert samples["ratio"][samples["fuel"] == "diesel"].between(18, 26).mean() > 0.9

    def test_a_total_is_filled_from_its_terms(self):
        hours, minutes = np.random.default_rng(0).integers([24, 60], size=(500, 2)).T
        table = pd.DataFrame({"hours": hours, "minutes": minutes, "total": 60 * hours + minutes})
        filled = RBMDensity(4, random_state=0).fit(table).impute(table.assign(total=np.nan))
        assert np.sqrt(np.mean((filled["total"] - table["total"]) ** 2)) < 20
