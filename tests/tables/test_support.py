"""Columns that keep to their own values: a score that adds up to 1, and samples that follow it."""

import jax
import numpy as np
import pandas as pd
import pytest
from safetensors import safe_open

import jrbm
from jrbm import Schema
from tests.oracle import assert_close

KEY, RANDOM = jax.random.key(0), np.random.default_rng(0)


def often(value, share, others):
    return np.where(RANDOM.random(len(others)) < share, value, others)


# The cells, words of the printed schema, its values that have a mass, and the range of the rest.
KINDS = {
    "few": (RANDOM.choice([1, 2, 9.5], 600), "one of 3", [1, 2, 9.5], None),
    "constant": (np.full(600, 0.1), "constant", [0.1], None),
    "count": (RANDOM.poisson(RANDOM.gamma(1.2, 9, 600)), "whole from 0", range(4000), None),
    "signed": (RANDOM.normal(0, 30, 600).round(), "whole", range(-500, 500), None),
    "hurdle": (often(0, 0.6, RANDOM.poisson(60, 600)), "exactly 0", range(500), None),
    "real": (RANDOM.standard_t(4, 600), "gaussian", [], (-np.inf, np.inf)),
    "positive": (RANDOM.exponential(3, 600), "from 0", [], (0, np.inf)),
    "share": (RANDOM.beta(0.7, 0.7, 600), "from 0 to 1", [], (0, 1)),
    "gain": (often(0, 0.9, RANDOM.lognormal(6, 1, 600)), "exactly 0", [0], (0, np.inf)),
    "capped": (RANDOM.normal(70, 25, 600).clip(0, 100), "exactly 100", [0, 100], (0, 100)),
}


def nodes(ends, count=20_001):
    """Points that crowd toward a finite end, and thin out toward an infinite one."""
    t = np.linspace(-30, 30, count) + 1e-3
    if np.isfinite(ends).all():
        return ends[0] + (ends[1] - ends[0]) / (1 + np.exp(-t))
    return np.exp(t) if ends[0] == 0 else np.sinh(t)


@pytest.mark.parametrize("name", KINDS)
@pytest.mark.filterwarnings("ignore:Some cells are not among")
def test_the_score_adds_up_to_one_and_samples_follow_it(name, tmp_path):
    cells, words, atoms, ends = KINDS[name]
    inferred = Schema.infer(cells[:, None])
    assert words in str(inferred)
    v, observed = inferred.encode(cells[:, None])
    params = jrbm.init(KEY, inferred.layer, 2, data=v, observed=observed, scale=0.3)
    jrbm.save(tmp_path / "m", params, schema=inferred)
    with safe_open(tmp_path / "m", "numpy") as file:
        assert file.metadata()["jrbm_format_version"] == "3"
    schema = jrbm.load_schema(tmp_path / "m")
    assert schema == inferred

    def p(x):
        return np.exp(schema.log_marginal(params, np.float64(x)[:, None]))

    points, masses = np.float64(atoms), p(atoms) if len(atoms) else []
    if ends is not None:
        x = nodes(ends)
        density = p(x)
        points = np.append(points, x[1:] / 2 + x[:-1] / 2)
        masses = np.append(masses, np.diff(x) * (density[1:] + density[:-1]) / 2)
    assert_close(masses.sum(), 1, 2e-3)
    draws = schema.decode(jrbm.sample(KEY, params, 20_000))[:, 0]
    is_inside = False if ends is None else (ends[0] < draws) & (draws < ends[1])
    assert (np.isin(draws, atoms) | is_inside).all()
    for cut in np.quantile(draws, [0.02, 0.3, 0.5, 0.7, 0.95], method="lower"):
        assert_close((draws <= cut).mean(), masses[points <= cut].sum(), 0.015)
    odd = schema.log_marginal(params, np.array([[-1234.5], [2209.25], [1e30]]))
    assert ((odd < -3) & (odd > -250)).all()


def test_options_overrule_the_choice():
    frame = pd.DataFrame({"month": np.arange(240) % 12 + 1, "age": np.arange(240) // 4})
    plain = Schema.infer(frame, warp=False, support=False)
    assert repr(plain) == "Schema('month': gaussian, 'age': gaussian)"
    chosen = Schema.infer(frame, warp=False)
    assert repr(chosen) == "Schema('month': one of 12 values, 'age': whole from 0)"
    forced = Schema.infer(frame, real=["month"], categorical=["age"])
    assert repr(forced.layer) == "Mixed(Gaussian(1), Categorical(1, 60))"
