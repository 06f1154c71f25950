"""`RBMDensity` at its defaults, on real tables."""

import itertools
import warnings
from functools import partial

import jax
import numpy as np
import pandas as pd
from sklearn.datasets import load_breast_cancer
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.experimental import enable_iterative_imputer  # noqa: F401
from sklearn.impute import IterativeImputer
from sklearn.mixture import GaussianMixture
from sklearn.model_selection import StratifiedKFold, cross_val_score, train_test_split

import jrbm
from benchmarks import harness
from benchmarks.harness import reference
from jrbm.sklearn import RBMDensity

MEASUREMENTS = ["bill_length_mm", "bill_depth_mm", "flipper_length_mm", "body_mass_g"]


def _fill_iteratively(frame):
    """Returns `IterativeImputer`'s measurements. It gets every column, with the labels one-hot."""
    labels = [
        pd.get_dummies(frame[name], dtype=float).mask(frame[name].isna(), axis=0)
        for name in ("species", "island", "sex")
    ]
    table = pd.concat([frame[[*MEASUREMENTS, "year"]], *labels], axis=1).to_numpy(float)
    mean = np.nanmean(table, axis=0)
    deviation = np.nanstd(table, axis=0)
    with warnings.catch_warnings(action="ignore"):  # It stops at its default limit of rounds.
        filled = IterativeImputer().fit_transform((table - mean) / deviation)
    return (filled * deviation + mean)[:, : len(MEASUREMENTS)]


def _rms_error(filled, truth, is_hidden):
    """Returns the error over the hidden cells, in each column's deviations."""
    errors = (np.asarray(filled) - truth) / np.nanstd(truth, axis=0)
    return np.sqrt(np.mean(errors[is_hidden] ** 2))


def penguins():
    """A fifth of the cells hidden, 10 splits: RMSE at most 0.86 times IterativeImputer's; 93%."""
    whole = pd.read_csv(reference("penguins.csv"))
    truth = whole[MEASUREMENTS].to_numpy()
    runs = []
    for seed in range(10):
        frame = whole.mask(np.random.default_rng(seed).random(whole.shape) < 0.2)
        hidden = frame.isna() & whole.notna()
        is_hidden = hidden[MEASUREMENTS].to_numpy()
        filled = RBMDensity(random_state=seed).fit(frame).impute(frame)
        run = {
            "RMSE": _rms_error(filled[MEASUREMENTS], truth, is_hidden),
            "IterativeImputer": _rms_error(_fill_iteratively(frame), truth, is_hidden),
            "species": (filled["species"] == whole["species"])[hidden["species"]].mean(),
        }
        runs.append(run)
    means = pd.DataFrame(runs).mean().to_dict()
    yield means | {"ratio": means["RMSE"] / means["IterativeImputer"]}


def _cancer():
    """Returns training, validation and test rows, in the standard units of the first."""
    rows = np.unique(load_breast_cancer().data, axis=0)
    rows = np.random.default_rng(0).permutation(rows)
    train, valid, test = np.split(rows, [int(0.7 * len(rows)), int(0.8 * len(rows))])
    return [(split - train.mean(axis=0)) / train.std(axis=0) for split in (train, valid, test)]


def _best_mixture(train, valid):
    """Returns the mixture whose size and regularisation suit the validation rows best."""
    grid = itertools.product([1, 2, 3, 4, 6, 8, 12, 16, 24], [1e-6, 1e-4, 1e-3, 1e-2, 0.1])
    fits = [
        GaussianMixture(size, reg_covar=ridge, random_state=0).fit(train) for size, ridge in grid
    ]
    return max(fits, key=lambda mixture: mixture.score(valid))


def _warped_mixture(train, valid, test):
    """Returns the test score of a mixture on warped columns, in the table's own units."""
    schema = jrbm.Schema.infer(train, support=False)
    mixture = _best_mixture(schema.encode(train)[0], schema.encode(valid)[0])
    # Each column has its own warp, so one central difference gives all of their slopes.
    step = 1e-6
    slopes = (schema.encode(test + step)[0] - schema.encode(test - step)[0]) / (2 * step)
    return mixture.score(schema.encode(test)[0]) + np.log(slopes).sum(axis=1).mean()


def scores():
    """The mean test log p, with every column real, as the worst of three seeds: -10.6, and 2."""
    wine = [np.load(reference("red_wine.npz"))[split] for split in ("train", "valid", "test")]
    for name, (train, valid, test) in {"red wine": wine, "breast cancer": _cancer()}.items():
        row = {"data": name}
        for label, real in [("real=", range(train.shape[1])), ("defaults", ())]:
            models = [RBMDensity(random_state=seed, real=real).fit(train) for seed in range(3)]
            row[label] = min(model.score(test) for model in models)
        row["other columns"] = int((~models[0].schema_.layer.layout.real).sum())
        row["mixture"] = _best_mixture(train, valid).score(test)
        row["warped mixture"] = _warped_mixture(train, valid, test)
        yield row | {"one normal": GaussianMixture().fit(train).score(test)}


def _horses():
    table = pd.read_csv(reference("horse_colic.csv"), na_values="?").drop(columns="hospital")
    return train_test_split(table, test_size=0.25, random_state=0)[0]


def _count_impossible(samples, table):
    """Counts cells that are negative, fractions in a whole column, or new among a few values."""
    count = 0
    for name, column in table.items():
        known = column.dropna()
        drawn = samples[name]
        if known.nunique() <= 12:
            count += (~drawn.isin(known)).sum()
        else:
            count += ((drawn < 0) | ((drawn % 1 != 0) & (known % 1 == 0).all())).sum()
    return count


def samples():
    """Penguins, three seeds: no cell that its column cannot hold, and an AUC under 0.7."""
    table = pd.read_csv(reference("penguins.csv"))
    real = table.dropna()
    is_real = np.repeat([1, 0], len(real))
    folds = StratifiedKFold(shuffle=True, random_state=0)
    for seed in range(3):
        drawn = RBMDensity(random_state=seed).fit(table).sample(len(real))
        both = pd.get_dummies(pd.concat([real, drawn]))
        trees = HistGradientBoostingClassifier()
        auc = cross_val_score(trees, both, is_real, cv=folds, scoring="roc_auc").mean()
        yield {"seed": seed, "impossible cells": _count_impossible(drawn, table), "AUC": auc}


def small_modes():
    """horse_colic.csv, 20 seeds: each column's mean within half a deviation, and no warning."""
    table = _horses()
    schema = jrbm.Schema.infer(table, support=False)  # Plain ranges are the harder case.
    v, observed = schema.encode(table)

    def by_estimator(seed):
        return RBMDensity(random_state=seed).fit(table).sample(1000)

    def by_fit(seed):
        init_key, fit_key, sample_key = jax.random.split(jax.random.key(seed), 3)
        start = jrbm.init(init_key, schema.layer, 16, data=v, observed=observed)
        result = jrbm.fit(fit_key, start, v, observed=observed, num_steps=3000, gibbs_steps=3)
        return schema.decode(jrbm.sample(sample_key, result.params, 1000))

    for train in (by_estimator, by_fit):
        with warnings.catch_warnings(record=True, action="always") as caught:
            runs = [train(seed).astype(float) for seed in range(20)]
        means = [run.clip(table.min(), table.max(), axis=1).mean() for run in runs]
        # A constant column gives NaN, which pandas leaves out.
        gaps = pd.concat([abs(mean - table.mean()) / table.std() for mean in means])
        row = {"through": train.__name__, "worst gap": gaps.max(), "warnings": len(caught)}
        if train is by_estimator:
            yield row | {"impossible cells": sum(_count_impossible(run, table) for run in runs)}
        else:
            yield row | {"impossible cells": ""}


def growth():
    """30 columns with 5% holes, 100,000 rows against 10,000: at most 12, and under 2,000 MB."""
    rng = np.random.default_rng(0)
    rows = rng.normal(size=(100_000, 5)) @ rng.normal(size=(5, 30)) + rng.normal(size=(100_000, 30))
    rows[:, 20:25] = rows[:, 20:25] > 0
    rows[:, 25:] = np.exp(rows[:, 25:] / 3).round()
    rows[rng.random(rows.shape) < 0.05] = np.nan

    def fill(count):
        return RBMDensity(random_state=0).fit(rows[:count]).impute(rows[:count])

    few = harness.seconds(partial(fill, 10_000))
    many = harness.seconds(partial(fill, 100_000))
    yield {"seconds": many, "ratio": many / few, "peak MB": harness.peak_megabytes()}


if __name__ == "__main__":
    harness.main(__doc__, growth, scores, penguins, samples, small_modes)
