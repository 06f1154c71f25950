"""`RBMDensity` at its defaults, on real tables."""

import numpy as np
import pandas as pd
from sklearn.experimental import enable_iterative_imputer  # noqa: F401
from sklearn.impute import IterativeImputer

from benchmarks import harness
from benchmarks.harness import reference
from jrbm.sklearn import RBMDensity

MEASUREMENTS = ["bill_length_mm", "bill_depth_mm", "flipper_length_mm", "body_mass_g"]


def first_call():
    """From penguins.csv to a filled-in frame, with compilation: under 30 s."""

    def fill():
        frame = pd.read_csv(reference("penguins.csv"))
        return RBMDensity(random_state=0).fit(frame).impute(frame)

    yield {"seconds": harness.seconds(fill)}


def _iterative(frame):
    """It gets every column, standardised, with the labels one-hot."""
    labels = [
        pd.get_dummies(frame[n], dtype=float).mask(frame[n].isna(), axis=0)
        for n in ("species", "island", "sex")
    ]
    table = pd.concat([frame[[*MEASUREMENTS, "year"]], *labels], axis=1).to_numpy(float)
    mean, deviation = np.nanmean(table, 0), np.nanstd(table, 0)
    return (IterativeImputer().fit_transform((table - mean) / deviation) * deviation + mean)[:, :4]


def penguins():
    """A fifth of the cells hidden, 10 splits: RMSE at most 1.05 times IterativeImputer's; 93%."""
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


def wine():
    """Red wine, the mean test log p: the warp must gain a nat."""
    rows = np.load(reference("red_wine.npz"))
    for options in ({"warp": False}, {}, {"n_components": 24, "num_steps": 10_000}):
        model = RBMDensity(random_state=0, **options).fit(rows["train"])
        yield {"options": str(options), "log p": model.score(rows["test"])}


if __name__ == "__main__":
    harness.main(__doc__, first_call, penguins, wine)
