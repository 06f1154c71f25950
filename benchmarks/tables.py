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


def _iterative(frame):
    """It gets every column, standardised, with the labels one-hot."""
    labels = [
        pd.get_dummies(frame[n], dtype=float).mask(frame[n].isna(), axis=0)
        for n in ("species", "island", "sex")
    ]
    table = pd.concat([frame[[*MEASUREMENTS, "year"]], *labels], axis=1).to_numpy(float)
    mean, deviation = np.nanmean(table, 0), np.nanstd(table, 0)
    with warnings.catch_warnings(action="ignore"):  # It stops at its default limit of rounds.
        filled = IterativeImputer().fit_transform((table - mean) / deviation)
    return (filled * deviation + mean)[:, :4]


def penguins():
    """A fifth of the cells hidden, 10 splits: RMSE at most 0.86 times IterativeImputer's; 93%."""
    whole, runs = pd.read_csv(reference("penguins.csv")), []
    truth = whole[MEASUREMENTS].to_numpy()
    for seed in range(10):
        frame = whole.mask(np.random.default_rng(seed).random(whole.shape) < 0.2)
        hidden, filled = (
            frame.isna() & whole.notna(),
            RBMDensity(random_state=seed).fit(frame).impute(frame),
        )
        errors = (np.array([filled[MEASUREMENTS], _iterative(frame)]) - truth) / np.nanstd(truth, 0)
        rmse = np.sqrt(np.mean(errors[:, hidden[MEASUREMENTS].to_numpy()] ** 2, axis=1))
        runs.append([*rmse, (filled["species"] == whole["species"])[hidden["species"]].mean()])
    ours, theirs, right = np.mean(runs, 0)
    yield {"RMSE": ours, "IterativeImputer": theirs, "ratio": ours / theirs, "species": right}


def _cancer():
    rows = np.unique(load_breast_cancer().data, axis=0)
    rows = np.random.default_rng(0).permutation(rows)
    parts = np.split(rows, [int(0.7 * len(rows)), int(0.8 * len(rows))])
    return [(part - parts[0].mean(0)) / parts[0].std(0) for part in parts]


def _best_mixture(train, valid):
    shapes = itertools.product([1, 2, 3, 4, 6, 8, 12, 16, 24], [1e-6, 1e-4, 1e-3, 1e-2, 0.1])
    fits = (GaussianMixture(n, reg_covar=x, random_state=0).fit(train) for n, x in shapes)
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
    wine = [np.load(reference("red_wine.npz"))[n] for n in ("train", "valid", "test")]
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


def _strays(samples, table):
    """Cells that are negative, or fractions in a whole column, or new in one of a few values."""
    count = 0
    for name, column in table.items():
        known, drawn = column.dropna(), samples[name]
        if known.nunique() <= 12:
            count += (~drawn.isin(known)).sum()
        else:
            count += ((drawn < 0) | ((drawn % 1 != 0) & (known % 1 == 0).all())).sum()
    return count


def samples():
    """Penguins, three seeds: no cell that its column cannot hold, and an AUC under 0.7."""
    table = pd.read_csv(reference("penguins.csv"))
    for seed in range(3):
        real = table.dropna()
        drawn = RBMDensity(random_state=seed).fit(table).sample(len(real))
        row = {"seed": seed, "strays": _strays(drawn, table)}
        both, is_real = pd.get_dummies(pd.concat([real, drawn])), np.repeat([1, 0], len(real))
        folds, trees = (
            StratifiedKFold(shuffle=True, random_state=0),
            HistGradientBoostingClassifier(),
        )
        yield row | {
            "AUC": cross_val_score(trees, both, is_real, cv=folds, scoring="roc_auc").mean()
        }


def small_modes():
    """horse_colic.csv, 20 seeds: each column's mean within half a deviation, and no warning."""
    table = _horses()
    schema = jrbm.Schema.infer(table, support=False)  # Plain ranges are the harder case.
    v, observed = schema.encode(table)

    def by_estimator(seed):
        return RBMDensity(random_state=seed).fit(table).sample(1000)

    def by_fit(seed):
        keys = jax.random.split(jax.random.key(seed), 3)
        start = jrbm.init(keys[0], schema.layer, 16, data=v, observed=observed)
        result = jrbm.fit(keys[1], start, v, observed=observed, num_steps=3000, gibbs_steps=3)
        return schema.decode(jrbm.sample(keys[2], result.params, 1000))

    for train in (by_estimator, by_fit):
        with warnings.catch_warnings(record=True, action="always") as caught:
            runs = [train(seed).astype(float) for seed in range(20)]
        means = [run.clip(table.min(), table.max(), axis=1).mean() for run in runs]
        yield {
            "through": train.__name__,
            "worst gap": max((abs(x - table.mean()) / table.std()).max() for x in means),
            "warnings": len(caught),
            "strays": sum(_strays(run, table) for run in runs) if train is by_estimator else "",
        }


def growth():
    """30 columns with 5% holes, 100,000 rows against 10,000: at most 12, and under 2,000 MB."""
    rng = np.random.default_rng(0)
    rows = rng.normal(size=(100_000, 5)) @ rng.normal(size=(5, 30)) + rng.normal(size=(100_000, 30))
    rows[:, 20:25], rows[:, 25:] = rows[:, 20:25] > 0, np.exp(rows[:, 25:] / 3).round()
    rows[rng.random(rows.shape) < 0.05] = np.nan

    def fill(count):
        return RBMDensity(random_state=0).fit(rows[:count]).impute(rows[:count])

    few, many = (harness.seconds(partial(fill, count)) for count in (10_000, 100_000))
    yield {"seconds": many, "ratio": many / few, "peak MB": harness.peak_megabytes()}


if __name__ == "__main__":
    harness.main(__doc__, growth, scores, penguins, samples, small_modes)
